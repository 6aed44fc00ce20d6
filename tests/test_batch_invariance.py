"""With a small M, a row's result is bit-equal whichever rows come with it."""

import os
import tempfile
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxweld
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.proof import simulation
from fxweld.proof.matmul_cases import Mlp
from tests.support import DTYPES, profiled, reasons


class Layers(nn.Module):
    def __init__(self, width, layout):
        super().__init__()
        self.norm, self.mlp, self.head = nn.LayerNorm(width), Mlp(width, 88), nn.Linear(width, 37)
        stored = self.head.weight.detach()
        if layout == "transposed":
            self.head.weight.data = stored.t().contiguous().t()
        elif layout == "strided":
            self.head.weight.data = stored.repeat_interleave(2, 1)[:, ::2]
        elif layout == "prepacked":
            fxweld.prepack(nn.Sequential(self.head))

    def forward(self, x):
        return self.head(x + self.mlp(self.norm(x)))


@torch.no_grad()
def assert_invariant(model, x, counts=(1, 2, 3, 5, 8, 13, 17, 31), moved=True):
    backend = fxweld.Backend("eager", strict=True, batch_invariant=True)
    compiled = torch.compile(model, backend=backend)
    whole = compiled(x)
    for rows in counts:
        some = slice(-rows, None) if moved else slice(rows)
        assert torch.equal(compiled(x[some].clone()), whole[some]), rows
    ran = profiled(compiled, x)[1]
    assert not ran["aten::linear"] + ran["aten::mm"] + ran["aten::addmm"]
    assert {report.count("batch_invariant") for report in backend.reports} == {2}
    return whole


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["plain", "transposed", "strided", "prepacked"])
@pytest.mark.sampled
def test_dense(layout, dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        model, x = Layers(330, layout), torch.randn(32, 330)
    finally:
        torch.set_default_dtype(previous)
    torch.testing.assert_close(assert_invariant(model, x), model(x), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("scheme", "activations"),
    [("int4", None), ("int4", "int8"), ("int8", None), ("int8", "int8"), ("fp8", None)],
)
@pytest.mark.sampled
def test_quantized(scheme, activations, dtype):
    model = Layers(704, "plain").to(dtype)
    fxweld.quantize(model, scheme, group_size=32, activations=activations)
    assert_invariant(model, torch.randn(32, 704).to(dtype))


def _with_a_table_that_favours_each_height():
    """Short batches would split K, and tall ones would go to the cuBLAS fallback."""
    target, model, x = targets.TARGETS["sm_90"], Layers(96, "plain"), torch.randn(32, 96)
    with tempfile.TemporaryDirectory() as folder, simulation.simulating("sm_90"):
        with mock.patch.dict(os.environ, FXWELD_CACHE_DIR=folder):
            for height, splits in ((16, 2), (32, 1)):
                entry = tiles.Entry(tiles.Tile(16, 64, 4, 2, splits), fallback_wins=height == 32)
                tiles.record(target, tiles.Shape("plain", torch.float32, height, 37, 96), entry)
            # The interpreter's matmul is NumPy's, whose rounding depends on a row's place.
            whole = assert_invariant(model, x, counts=(1, 17), moved=False)
            with torch.no_grad():
                plain = torch.compile(model, backend=fxweld.Backend("eager"))
                assert not torch.equal(plain(x[:1]), plain(x)[:1])
        tiles.table.cache_clear()
        tiles.choose.cache_clear()
    torch.testing.assert_close(whole, model(x))


@pytest.mark.slow
def test_the_templates():
    with simulation.processes(interpret=True) as process:
        process.submit(_with_a_table_that_favours_each_height).result()


def test_what_cannot_be_promised_is_declined():
    backend = fxweld.Backend("eager", batch_invariant=True)
    x, w = torch.randn(2, 8), torch.randn(5, 8, requires_grad=True)
    torch.compile(lambda x, w: F.linear(x, w), backend=backend)(x, w)
    assert "needs gradients" in reasons(backend.reports[0], "batch_invariant")[0]


@pytest.mark.parametrize(
    "product", [lambda x, w: (w @ x.T).T, lambda x, w: torch.tensordot(x, w.T, 1), torch.inner]
)
def test_a_product_that_is_no_candidate_is_declined(product):
    backend = fxweld.Backend("eager", batch_invariant=True)
    torch.compile(lambda x, w: product(x + 1, w), backend=backend)(*torch.randn(2, 5, 8))
    assert "write it as `F.linear`" in reasons(backend.reports[0], "batch_invariant")[0]
