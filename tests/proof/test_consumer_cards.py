"""The kernels that come nearest to RDNA's 256 registers, which no sample may leave out."""

from dataclasses import replace

import pytest
import torch

from fxweld.proof import attention_subject, cross_compile, matmul_subjects, quant_subjects
from fxweld.proof.subject import Trial
from fxweld.proof.subjects import SUBJECTS

CASES = [
    ("gfx1201", "attention", attention_subject.MASKED_PROMPT),
    ("gfx1100", "attention", attention_subject.Size(1, 64, 128, 128, group=4, kind="by hand")),
    ("gfx1100", "gated_mlp", matmul_subjects.Size(32, 256, 512)),
    ("gfx1100", "quant_linear", quant_subjects.Size(32, 256, 512, "uint4", 32, None, "sliced")),
]


def _build(target, name, size):
    subject = replace(SUBJECTS[name], builds=lambda target: [Trial(size, torch.bfloat16)])
    return cross_compile.check(subject, target)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize(("target", "name", "size"), CASES)
def test_it_keeps_its_matrix_cores_and_does_not_spill(compiler, target, name, size):
    assert compiler(_build, target, name, size) != "0 kernels"
