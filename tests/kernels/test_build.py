import os
import platform
import re
import shutil
import subprocess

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


def test_library_is_cached_until_a_source_changes(empty_cache, tmp_path, monkeypatch):
    sources = tmp_path / "sources"
    sources.mkdir()
    (sources / "a.cpp").write_text('#include "a.h"\n')
    (sources / "a.h").write_text("int a;\n")
    monkeypatch.setattr(cpu, "SOURCES", sources)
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
    assert set(empty_cache.iterdir()) == {first, second}


# Of each instruction set: its machine, its float multiply-add, and its integer one.
INSTRUCTIONS = {
    "avx512": ("x86_64", "%zmm", "vpmaddubsw"),
    "avx512_bf16": ("x86_64", "vdpbf16ps", "vpdpbusd"),
    "neon": ("aarch64", "fmla", "smull"),
    "neon_bf16": ("aarch64", "bfdot", "sdot"),
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
@pytest.mark.parametrize("source", ["kernels.cpp", "attention.cpp", "training.cpp", "quant.cpp"])
def test_one_source_compiles_for_every_instruction_set(name, source):
    machine, instruction = INSTRUCTIONS[name][0], INSTRUCTIONS[name][1 + (source == "quant.cpp")]
    native = platform.machine() == machine
    compiler = os.environ.get("CXX", "g++") if native else f"{machine}-linux-gnu-g++"
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    command = [compiler, *cpu.compile_flags(name), "-S", cpu.SOURCES / source, "-o", "-"]
    assembly = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert instruction in assembly
    # torch declares some of at::vec in one header and defines it in another, and exports none.
    used = set(re.findall(r"\b_ZNK?2at3vec\w+", assembly))
    assert not {symbol for symbol in used if f"\n{symbol}" not in assembly}
