"""The kernels that come nearest to RDNA's 256 registers, which no sample may leave out."""

from dataclasses import replace

import pytest
import torch

from fxweld.proof import attention_cases, cross_compile, matmul_cases, quant_cases
from fxweld.proof.op_db import OP_DB
from fxweld.proof.op_info import Case

CASES = [
    ("gfx1201", "attention", attention_cases.MASKED_PROMPT),
    ("gfx1100", "attention", attention_cases.Size(1, 64, 128, 128, group=4, kind="by hand")),
    ("gfx1100", "gated_mlp", matmul_cases.Size(32, 256, 512)),
    ("gfx1100", "quant_linear", quant_cases.Size(32, 256, 512, "uint4", 32, None, "sliced")),
]


def _build(target, name, size):
    info = replace(OP_DB[name], compile_cases=lambda target: [Case(size, torch.bfloat16)])
    return cross_compile.check(info, target)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize(("target", "name", "size"), CASES)
def test_it_keeps_its_matrix_cores_and_does_not_spill(compiler, target, name, size):
    assert compiler(_build, target, name, size) != "0 kernels"
