"""The very kernels that the GPU benchmark launches on an H100, with the real tile rule.

The weights are never written or read, so a model takes address space and no memory.
"""

import pytest
import torch

from fxweld.bench import decode, quant
from fxweld.bench.survey import steps
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.proof import cross_compile, simulation, triton_private
from fxweld.proof.op_db import OP_DB

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
TARGET = TARGETS["sm_90"]


def _built(run):
    with (
        torch.no_grad(),
        simulation.simulating(TARGET.name),
        triton_private.compiling_for(TARGET) as kernels,
    ):
        run()
    for kernel in kernels:
        cross_compile.inspect(kernel, TARGET, needs_tensor_cores=True)
    return {kernel.name for kernel in kernels}


def _built_for_a_step(*settings):
    return _built(steps.hollow(*settings, slots=160))


@pytest.mark.parametrize("name", decode.MODELS["cuda"])
@pytest.mark.parametrize("batch", [1, 8])
def test_a_decode_step(compiler, name, batch):
    kernels = compiler(_built_for_a_step, name, batch, False)
    assert kernels == {"normalize", "gemv", "rotate", "attend"}


def test_a_decode_step_in_int4(compiler):
    assert "quant_gemv" in compiler(_built_for_a_step, quant._MODELS["cuda"], 1, True)


def _split_with_fusions(name):
    info = OP_DB[name]
    size, dtype, choice, _ = list(info.compile_cases(TARGET))[-1]
    with choice():
        return _built(lambda: info.op(*info.sample(size, dtype, simulation.CPU)))


@pytest.mark.parametrize("name", [name for name in OP_DB if name.endswith("_fused")])
def test_split_k_with_a_norm_a_bias_and_a_residual(compiler, name):
    assert compiler(_split_with_fusions, name) >= {"normalize", "add_partials"}
