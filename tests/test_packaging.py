"""Each way to install gives a command that works outside the checkout."""

import shutil
import subprocess
import zipfile

import pytest

from tests.support import ROOT, python

_PIP = "-m", "pip", "--quiet"
_AS_IT_IS = "--no-deps", "--no-build-isolation", "--no-index"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the package, to which tuning has added a tile table."""
    path = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "fxweld", path / "fxweld", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, path)
    (path / "fxweld/kernels/gpu/tables").mkdir(exist_ok=True)
    (path / "fxweld/kernels/gpu/tables/sm_0.json").write_text('{"format": 1, "shapes": {}}')
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Package"]):
        subprocess.run(["git", *command], cwd=path, check=True, capture_output=True)
    return path


@pytest.mark.parametrize("way", ["wheel", "git"])
@pytest.mark.slow
@pytest.mark.sampled(count=1)
def test_install(way, checkout, folder, tmp_path):
    files = (path for path in (checkout / "fxweld").rglob("*") if path.is_file())
    expected = {str(path.relative_to(checkout)) for path in files}
    source, target = f"git+{checkout.as_uri()}", tmp_path / "installed"
    if way == "wheel":
        python(*_PIP, "wheel", *_AS_IT_IS, "--wheel-dir", tmp_path, checkout)
        (source,) = tmp_path.glob("*.whl")
        assert expected <= set(zipfile.ZipFile(source).namelist())
    python(*_PIP, "install", *_AS_IT_IS, "--target", target, source)
    assert all((target / name).exists() for name in expected)

    outside = {"cwd": tmp_path, "PYTHONPATH": str(target)}
    assert str(target) in python("-c", "import fxweld; print(fxweld)", **outside).stdout
    command = target / "bin/fxweld", "generate", folder, "w5 w6", "--max-new-tokens", "3"
    assert python(*command, **outside).stdout.startswith("w")
