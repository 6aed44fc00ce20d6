"""One source for every processor. test_cpu.py runs those instruction sets that this one has."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fxweld.kernels import cpu

pytestmark = pytest.mark.slow

KERNELS = "matmul/dense.cpp", "attention/attention.cpp", "training/training.cpp"
KERNELS += "matmul/quant.cpp", "matmul/quant_panels.cpp", "recurrent/recurrent.cpp"
KERNELS += "glue/pointwise.cpp", "glue/routing.cpp", "glue/add_lora.cpp"
KERNELS += ("attention/attention_backward.cpp",)
# The assembly for each instruction set must have this float multiply-add, and this integer one.
INSTRUCTIONS = {
    "avx512": ("%zmm", "vpmaddubsw"),
    "avx512_bf16": ("vdpbf16ps", "vpdpbusd"),
    "neon": ("fmla", "smull"),
    "neon_bf16": ("bfdot", "sdot"),
}


def tool(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return name


def compiler_for(machine):
    is_native = platform.machine() == machine
    return tool(os.environ.get("CXX", "g++") if is_native else f"{machine}-linux-gnu-g++")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assembled(name, compiler, folder):
    for source in KERNELS:
        path = (folder / Path(source).name).with_suffix(".s")
        run(
            compiler,
            *cpu.compile_flags(name),
            f"-I{cpu.SOURCES}",
            "-S",
            cpu.SOURCES / source,
            "-o",
            path,
        )
        assembly = path.read_text()
        assert "glue" in source or INSTRUCTIONS[name]["panels" in source] in assembly
        # torch declares some of at::vec in one header and defines it in another, and exports none.
        used = set(re.findall(r"\b_ZNK?2at3vec\w+", assembly))
        assert not {symbol for symbol in used if f"\n{symbol}" not in assembly}
        yield path


@pytest.mark.parametrize("name", ["avx512", "avx512_bf16"])
@pytest.mark.sampled(count=1)
def test_avx512_compiles(name, tmp_path):
    if name == cpu.instruction_set():
        pytest.skip("every other test runs this one")
    assert len(list(assembled(name, compiler_for("x86_64"), tmp_path))) == len(KERNELS)


@pytest.mark.parametrize("name", ["neon", "neon_bf16"])
@pytest.mark.sampled(count=1)
def test_neon_runs_under_qemu(name, tmp_path):
    compiler, qemu, program = compiler_for("aarch64"), tool("qemu-aarch64"), tmp_path / "driver"
    sources = Path(__file__).with_name("driver.cpp"), *assembled(name, compiler, tmp_path)
    flags = *cpu.compile_flags(name), "-O0", "-static", f"-I{cpu.SOURCES}"
    run(compiler, *flags, *sources, "-o", program)
    assert run(qemu, "-cpu", "max", program) == "196 cases, 0 failed\n"
