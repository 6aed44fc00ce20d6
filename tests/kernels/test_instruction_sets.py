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

# The assembly of each kernel must have this kind of multiply-add.
KERNELS = {
    "matmul/dense.cpp": "bf16",
    "matmul/quant.cpp": "codes",
    "matmul/quant_panels.cpp": "int8",
    "attention/attention.cpp": "bf16",
    "attention/attention_backward.cpp": "bf16",
    "training/training.cpp": "bf16",
    "recurrent/recurrent.cpp": "fp32",
    "glue/add_lora.cpp": "fp32",
    "glue/pointwise.cpp": None,
    "glue/routing.cpp": None,
}
AVX512, NEON = r"vfmadd\w+\s.*%zmm", "fmla"
INSTRUCTIONS = {
    "avx512": {"fp32": AVX512, "bf16": AVX512, "codes": AVX512, "int8": "vpmaddubsw"},
    "avx512_bf16": {"fp32": AVX512, "bf16": "vdpbf16ps", "codes": "vdpbf16ps", "int8": "vpdpbusd"},
    "neon": {"fp32": NEON, "bf16": NEON, "codes": NEON, "int8": "smull"},
    "neon_bf16": {"fp32": NEON, "bf16": "bfdot", "codes": NEON, "int8": "sdot"},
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
    for source, kind in KERNELS.items():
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
        assert kind is None or re.search(INSTRUCTIONS[name][kind], assembly), source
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
