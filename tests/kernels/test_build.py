import ctypes
import multiprocessing
import os
import platform
import shlex
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from fxweld.errors import BuildError
from fxweld.kernels import cpu


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "fxweld"


def test_missing_compiler_gets_one_sentence(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"^[^\n]*'no-such-compiler' was not found[^\n]*$"):
        cpu.build("generic")


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Stand-ins that build at once."""
    folder = tmp_path / "sources"
    folder.mkdir()
    (folder / "a.cpp").write_text('#include "a.h"\n')
    (folder / "a.h").write_text("int a;\n")
    monkeypatch.setattr(cpu, "SOURCES", folder)
    return folder


def test_library_is_cached_until_a_source_changes(empty_cache, sources, monkeypatch):
    first = cpu.build("generic")
    with monkeypatch.context() as without_compiler:
        without_compiler.setenv("CXX", "no-such-compiler")
        assert cpu.build("generic") == first
    (sources / "a.h").write_text("int b;\n")
    second = cpu.build("generic")
    assert second != first

    (sources / "a.h").write_text("not C++\n")
    with pytest.raises(BuildError, match="could not build"):
        cpu.build("generic")
    assert set(empty_cache.iterdir()) - set(empty_cache.glob("*.lock")) == {first, second}


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[: len(b) // 2],
        lambda b: b[:-1],
        lambda b: b[:999] + bytes(len(b) - 999),
    ],
    ids=["empty", "half", "a byte short", "zeros"],
)
def test_a_damaged_library_is_built_again(empty_cache, sources, damage):
    library = cpu.build("generic")
    whole = library.read_bytes()
    library.write_bytes(damage(whole))
    assert cpu.build("generic").read_bytes() == whole
    ctypes.CDLL(library)


def test_instruction_sets_share_a_cache(empty_cache, sources):
    names = ("generic", "neon") if platform.machine() == "aarch64" else ("generic", "avx2")
    libraries = [cpu.build(name) for name in names]
    assert len(set(libraries)) == 2
    assert [cpu.build(name) for name in names] == libraries


@pytest.fixture
def slow_compiler(tmp_path, monkeypatch):
    """Notes each of its runs in a file, and waits while another file exists."""
    runs, gate = tmp_path / "runs", tmp_path / "gate"
    gate.touch()
    script = f'echo run >> "{runs}"; while [ -e "{gate}" ]; do sleep 0.05; done; exec g++ "$@"'
    monkeypatch.setenv("CXX", shlex.join(["sh", "-c", script, "sh"]))
    yield runs, gate
    gate.unlink(missing_ok=True)


def start_building():
    def build():
        os.setsid()  # so that its compiler can be killed with it
        ctypes.CDLL(cpu.build("generic"))

    process = multiprocessing.get_context("fork").Process(target=build)
    process.start()
    return process


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_four_processes_build_once(empty_cache, sources, slow_compiler):
    runs, gate = slow_compiler
    processes = [start_building() for _ in range(4)]
    wait_for(runs)
    gate.unlink()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(runs.read_text().split()) == 2  # one source, and the link


def test_a_build_that_is_killed_leaves_nothing_in_the_way(empty_cache, sources, slow_compiler):
    runs, gate = slow_compiler
    process = start_building()
    wait_for(runs)
    os.killpg(process.pid, signal.SIGKILL)
    process.join()
    assert not list(empty_cache.glob("*.so"))
    gate.unlink()
    ctypes.CDLL(cpu.build("generic"))
    assert not [path for path in empty_cache.iterdir() if path.is_dir()]


def test_a_read_only_cache_serves_what_it_has_and_says_what_it_cannot(sources, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", folder)
        monkeypatch.setattr(cpu, "SOURCES", shutil.copytree(sources, Path(folder) / "sources"))
        library, user = cpu.build("generic"), os.geteuid()
        for each in (folder, library.parent):
            os.chmod(each, 0o555)
        os.seteuid(user or 65534)  # root could write anyway
        try:
            assert cpu.build("generic") == library
            with pytest.raises(BuildError, match="a writable folder in TORCHINDUCTOR_CACHE_DIR"):
                cpu.build("avx2")
        finally:
            os.seteuid(user)
