"""A dense weight is read where it lies, with any strides."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fxweld.checks import check_operand
from fxweld.formats.format import Format, Route, max_rows_on_cpu, route_on_gpu
from fxweld.kernels import cpu
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.operands import Dense, Matmul, Projection, Quantized, Weight
from fxweld.shapes import has_contiguous_axis, row_count, sym_max
from fxweld.torch_private import known


def matrix_of(weight: Weight) -> Tensor:
    assert not isinstance(weight, Quantized)
    return weight.weight


class DenseFormat(Format):
    def pack(self, matrix: Tensor, group: int = 0) -> Weight:
        return Dense(matrix)

    def dequantize(self, weight: Weight, in_features: int, dtype: torch.dtype) -> Tensor:
        return matrix_of(weight)

    def check(self, p: Projection, x: Tensor, shape: tuple[int | str, int], prefix: str) -> None:
        check_operand(f"{prefix}weight", matrix_of(p.weight), x, *shape)

    def route(self, target: Target | None, x: Tensor, p: Projection, k: int, gated: bool) -> Route:
        if target:
            return route_on_gpu(target, x, "gated" if gated else "plain", p.out_features, k)
        max_rows = max_rows_on_cpu(x.dtype) if has_contiguous_axis(matrix_of(p.weight)) else 0
        floats = cpu.staging_size(row_count(x), k)
        if max_rows >= cpu.GEMM_ROWS and not known(row_count(x) < cpu.GEMM_ROWS):
            floats = sym_max(floats, torch.get_num_threads() * cpu.PRODUCT_WORKSPACE)
        return Route(floats, max_rows)

    def form(self, target: Target, m: Matmul) -> tiles.Form:
        return "gated" if m.gating else "plain"

    def gemv(
        self,
        target: Target,
        m: Matmul,
        scratch: Mapping[str, Tensor],
        outs: Sequence[Tensor],
        tile: tiles.Tile | None = None,
    ) -> None:
        from fxweld.kernels.gpu.matmul import gemv

        weights = [matrix_of(p.weight) for p in m.projections]
        gemv.launch(target, self.form(target, m), m, weights, scratch["scratch"], outs, tile)

    def gemm(self, target: Target, m: Matmul, scratch: Mapping[str, Tensor], out: Tensor) -> None:
        from fxweld.kernels.gpu.matmul import pointwise

        linear_out(m.x, matrix_of(m.projections[0].weight), m.projections[0].bias, out)
        pointwise.apply_epilogue(out, m.epilogue)


def linear_out(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias, x, weight.t(), out=out)
