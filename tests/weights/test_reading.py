"""A model's own code may read a quantized weight as a tensor. A write is never lost."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import fxweld

READS = {
    "linear": lambda w, x: F.linear(x, w),
    "keyword": lambda w, x: F.linear(x, weight=w),
    "matmul": lambda w, x: (w @ x.T).T + x @ w.T + x @ w.t(),
    "reflected": lambda w, x: x[:, :32] @ w,
    "einsum": lambda w, x: torch.einsum("mk,nk->mn", x, w),
    "list": lambda w, x: torch.cat([w, x]),
    "index": lambda w, x: w[3] + w[:, 1:2] + w.data[0],
    "gather": lambda w, x: w[x[0, :3].argsort()],
    "operands": lambda w, x: (w - x[0]) * (w / x[1]) + (w > x[2]) + (x[0] - w) * (x[1] <= w),
    "cast": lambda w, x: w.double() + w.to(torch.bfloat16) + w.half().float() + w.type_as(x),
    "arithmetic": lambda w, x: 1 - w * 2 + (-w) ** 2 / 3 + (w > 0) + (w != 0),
    "view": lambda w, x: w.view(2, -1, w.size(1))[0].detach().norm(dim=-1),
    "metadata": lambda w, x: x.new_ones(len(w), w.ndim, w.numel() // w.shape[0]),
}


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return {name: read(self.layer.weight, x) for name, read in READS.items()}


@pytest.mark.parametrize("build", [lambda: nn.Linear(64, 32), lambda: Conv1D(64, 32)])
def test_reads_give_the_dense_values(build):
    model, x = Reader(build()), torch.randn(3, 64, requires_grad=True)
    dense = copy.deepcopy(model)
    fxweld.quantize(model, "int8")
    matrix = model.layer.weight.dequantize()
    dense.layer.weight.data.copy_(matrix.t() if isinstance(dense.layer, Conv1D) else matrix)
    compiled = torch.compile(model, backend=fxweld.Backend("eager"), fullgraph=True)
    for forward in (model, compiled):
        results = forward(x), dense(x)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(r["matmul"].sum(), x) for r in results))
    assert model.layer.weight.dtype == model.layer.weight.scales.dtype == torch.float32


def test_a_compiled_product_of_square_matrices_keeps_its_order():
    fxweld.quantize(layer := nn.Linear(32, 32), "int8")
    x, dense = torch.randn(32, 32), layer.weight.dequantize()
    found = torch.compile(lambda: (layer.weight @ x, x @ layer.weight), backend="eager")()
    torch.testing.assert_close(found, (dense @ x, x @ dense))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.zero_(),
        lambda w: w.data.copy_(torch.ones(8, 32)),
        lambda w: w.data[0].zero_(),
        lambda w: w.detach().T[1:].data.add_(1),
        lambda w: w.float().mul_(2),
        lambda w: w.chunk(2)[0].fill_(1),
        lambda w: w.__setitem__(0, 1),
        lambda w: w[0].__setitem__(0, 1),
        lambda w: w.mul_(torch.ones(32)),
        lambda w: torch.add(torch.ones(8, 32), 1, out=w),
        lambda w: F.relu(w, inplace=True),
        nn.init.normal_,
        nn.init.xavier_uniform_,
    ],
)
def test_a_write_raises(write, mode):
    fxweld.quantize(layer := nn.Linear(32, 8), "int8")
    before = layer.weight.dequantize()
    with mode(), pytest.raises(AttributeError, match="read-only"):
        write(layer.weight)
    assert torch.equal(layer.weight.clone().add_(0), before)


def test_scaling_by_a_number_is_exact():
    fxweld.quantize(layer := nn.Linear(32, 8).half(), "int8")
    before = layer.weight.dequantize(torch.float32)
    layer.weight.div_(1024)
    assert torch.equal(layer.weight.dequantize(torch.float32), before / 1024)


def test_a_layer_that_is_given_a_dense_weight_becomes_dense():
    fxweld.quantize(layer := nn.Linear(32, 8, bias=False), "int8")
    layer.weight = nn.Parameter(torch.ones(8, 32))
    assert type(layer) is nn.Linear
    assert layer(torch.ones(32)).tolist() == [32] * 8


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_torchs_own_encoder_layer(training):
    model = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True).train(training)
    expected = model(x := torch.randn(2, 3, 32))
    with pytest.warns(UserWarning, match=r"(?s)self_attn\.in_proj_weight.*self_attn\.out_proj"):
        assert list(fxweld.quantize(model, "int8")) == ["linear1", "linear2"]
    torch.testing.assert_close(model(x), expected, atol=0.02, rtol=0)
