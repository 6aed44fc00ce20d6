"""The very kernels that the GPU benchmark launches on an H100, with the real tile rule.

The weights are never written or read, so a model takes address space and no memory.
"""

import pytest
import torch
from torch import nn

from fxweld.backend import Backend
from fxweld.bench import decode, quant
from fxweld.formats import FORMATS
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.proof import cross_compile, simulation, triton_private
from fxweld.proof.op_db import OP_DB
from fxweld.weights import layers

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
TARGET, META = TARGETS["sm_90"], torch.device("meta")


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


def _to_int4(model):
    weights = {}
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            (out_features, in_features), dtype = layer.weight.shape, layer.weight.dtype
            row = FORMATS["uint4"].pack(torch.zeros(1, in_features, dtype=dtype), 128)
            parts = {
                name: part.new_empty(out_features, part.shape[1])
                for name, part in row._asdict().items()
                if isinstance(part, torch.Tensor)
            }
            weights[layer] = layers.QuantWeight(row._replace(**parts), in_features, dtype)
    layers.install(model, weights, None)


def _decode_step(name, batch, in_int4):
    from transformers import StaticCache

    # Every layer launches the same kernels, so one stands for all.
    model = decode.build(name, META, num_hidden_layers=1).to_empty(device="cpu")
    if in_int4:
        _to_int4(model)
    config = model.config
    cache = StaticCache(config, max_cache_len=decode.PROMPT_TOKENS + decode.NEW_TOKENS)
    cache.early_initialization(
        batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device
    )
    torch.compiler.reset()
    forward = decode.compiled(model, Backend("eager", strict=True))
    token = torch.zeros(batch, 1, dtype=torch.long)
    return _built(lambda: forward(token, **{decode.cache_keyword(model): cache}))


@pytest.mark.parametrize("name", decode.MODELS["cuda"])
@pytest.mark.parametrize("batch", [1, 8])
def test_a_decode_step(compiler, name, batch):
    kernels = compiler(_decode_step, name, batch, False)
    assert kernels >= {"normalize", "gemv", "rotate", "schedule", "attend"}
    # Its narrow projections split K, and add their residual to the partial sums.
    assert "add_partials" in kernels or name != "Llama-3 1B"


def test_a_decode_step_in_int4(compiler):
    kernels = compiler(_decode_step, quant._MODELS["cuda"], 1, True)
    assert kernels >= {"quant_gemv", "add_partials"}


def _split_with_fusions(name):
    info = OP_DB[name]
    size, dtype, choice, _ = list(info.compile_cases(TARGET))[-1]
    with choice():
        return _built(lambda: info.op(*info.sample(size, dtype, simulation.CPU)))


@pytest.mark.parametrize("name", [name for name in OP_DB if name.endswith("_fused")])
def test_split_k_with_a_norm_a_bias_and_a_residual(compiler, name):
    assert compiler(_split_with_fusions, name) >= {"normalize", "add_partials"}
