"""The MMA layer: its values under the interpreter, and its table against emitted instructions."""

import re

import pytest
import torch

from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.proof import cross_compile, triton_private
from tests.proof import mma_cases
from tests.support import ROOT

# How NVIDIA's and AMD's instructions name their operands. tcgen05 has one kind for both halves.
NAMES = {
    "fp16": r"\.f16\.f16|kind::f16|\d_?f16",
    "bf16": r"\.bf16\.bf16|kind::f16|\d_?bf16",
    "tf32": r"tf32|xf32",
    "fp32": r"\d_?f32$",
    "int8": r"\.s8\.s8|kind::i8|_iu?8",
    "fp8": r"e4m3|f8f6f4|fp8_fp8",
}


def _multiply(operands, k, target, sums):
    a, b, out = mma_cases.launch(TARGETS[target], operands, k, sums)
    return out, a.double() @ b.double().t()


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
@pytest.mark.parametrize("k", [16, 32])
@pytest.mark.parametrize(
    ("operands", "sums", "tolerance"),
    [
        ("fp16", torch.float32, 1e-5),
        ("fp16", torch.float16, 2e-2),
        ("bf16", torch.float32, 1e-5),
        ("fp8", torch.float32, 1e-5),
        ("int8", torch.int32, 0),
    ],
)
def test_values(interpreter, operands, sums, tolerance, k, target):
    (plain, transposed), expected = interpreter(_multiply, operands, k, target, sums)
    for found in (plain, transposed.t()):
        torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=0)


def _convert():
    return mma_cases.convert()


def test_fp8_conversions_are_torchs(interpreter):
    values, encoded, decoded = interpreter(_convert)
    assert torch.equal(encoded, values.to(torch.float8_e4m3fn).view(torch.uint8))
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).half()
    torch.testing.assert_close(decoded, every, atol=0, rtol=0, equal_nan=True)


def _emitted(target):
    from fxweld.kernels.gpu.runtime import mma

    found = {}
    with triton_private.compiling_for(TARGETS[target]) as kernels:
        for operands in NAMES:
            for k in (16, 32):
                kernels.clear()
                mma_cases.launch(TARGETS[target], operands, k)
                found[operands, k] = cross_compile.tensor_core_instructions(kernels[-1])
        mma_cases.launch(TARGETS[target], "fp16", 16, torch.float16)
        return mma.NATIVE[target], found, cross_compile.tensor_core_instructions(kernels[-1])


def _native():
    from fxweld.kernels.gpu.runtime import mma

    return mma.NATIVE


def test_the_docs_have_the_table_of_native_operands(compiler):
    columns = [{"fp16", "bf16"}, {"int8"}, {"fp8"}, {"tf32"}, {"fp32"}]
    documented = {}
    for row in re.findall(r"^\| (?:sm_|gfx).*", (ROOT / "docs/proof.md").read_text(), re.M):
        names, *cells = (cell.strip() for cell in row.split("|")[1:-1])
        operands = {name for own, cell in zip(columns, cells, strict=True) if cell for name in own}
        documented |= dict.fromkeys(names.split(", "), operands)
    assert documented == {name: set(operands) for name, operands in compiler(_native).items()}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.sampled(count=4)
def test_the_table_of_native_operands(compiler, target):
    native, emitted, in_halves = compiler(_emitted, target)
    for (operands, k), instructions in emitted.items():
        own = any(re.search(NAMES[operands], each) for each in instructions)
        assert own == (operands in native), (operands, k, instructions)
        if operands in ("int8", "fp8") and not own and native:
            assert any(re.search(NAMES["fp16"], each) for each in instructions)
    for operands, dtype in (("fp16", torch.float16), ("fp32", torch.float32)):
        assert TARGETS[target].has_matrix_cores(dtype) == (operands in native)
    if target in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_120"):
        assert all(".f32" not in each for each in in_halves)
