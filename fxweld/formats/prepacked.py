"""A prepacked weight is a dense one, with a copy in the order in which the GEMV reads it.

The GEMV first shuffles x into the same order. The fallback reads the dense weight.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fxweld.formats.dense import DenseFormat, matrix_of
from fxweld.formats.format import Route, max_rows_on_cpu, route_on_gpu
from fxweld.formats.layouts import PACKED_DTYPE, layout_for
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.operands import Matmul, Prepacked, Projection, Weight
from fxweld.shapes import SMALL_M, Buffer


class PrepackedFormat(DenseFormat):
    has_gated_gemv = False

    def pack(self, matrix: Tensor, group: int = 0) -> Weight:
        return Prepacked(layout_for(matrix).pack(matrix), matrix)

    def check(self, p: Projection, x: Tensor, shape: tuple[int | str, int], prefix: str) -> None:
        super().check(p, x, shape, prefix)
        assert isinstance(p.weight, Prepacked)
        packed, matrix = p.weight
        layout = layout_for(matrix)
        expected = PACKED_DTYPE, layout.packed_shape(matrix), x.device, True
        if (packed.dtype, packed.shape, packed.device, packed.is_contiguous()) != expected:
            raise ValueError(f"{prefix}packed must be the weight in the {layout.name} layout")

    def route(self, target: Target | None, x: Tensor, p: Projection, k: int, gated: bool) -> Route:
        # The CPU never splits K.
        route = Route(0, max_rows_on_cpu(x.dtype))
        if target:
            route = route_on_gpu(target, x, "packed", p.out_features, k)
        return route._replace(description="prepacked")

    def scratch(self, target: Target | None, m: Matmul, route: Route) -> dict[str, Buffer]:
        matrices = [matrix_of(p.weight) for p in m.projections]
        shape = SMALL_M, max(layout_for(each).padded(*each.shape)[1] for each in matrices)
        # The CPU widens x as it shuffles it.
        shuffled = Buffer(shape, m.x.dtype if target else torch.float32)
        return {"shuffled": shuffled, "partials": Buffer((route.floats,), torch.float32)}

    def share_a_launch(self, projections: Sequence[Projection]) -> bool:
        return False

    def form(self, target: Target, m: Matmul) -> tiles.Form:
        return "packed"

    def gemv(
        self,
        target: Target,
        m: Matmul,
        scratch: Mapping[str, Tensor],
        outs: Sequence[Tensor],
        tile: tiles.Tile | None = None,
    ) -> None:
        from fxweld.kernels.gpu.matmul import gemv

        weight = m.projections[0].weight
        assert isinstance(weight, Prepacked)
        layout = layout_for(weight.weight)
        # An MLP's buffer is as wide as its larger K.
        padded = layout.padded(*weight.weight.shape)[1]
        shuffled = scratch["shuffled"].view(-1)[: SMALL_M * padded].view(SMALL_M, padded)
        fragments = gemv.Fragments(layout.name, shuffled)
        packed = weight.packed.view(m.x.dtype)
        gemv.launch(
            target, self.form(target, m), m, [packed], scratch["partials"], outs, tile, fragments
        )
