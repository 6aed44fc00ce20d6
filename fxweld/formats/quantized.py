"""The one layout of quantized weights, which every encoding, checkpoint and device shares.

Rows of codes are contiguous, and planes.py says what they hold. Kernels shuffle x or the codes in
registers, so a weight is never repacked when it moves. The fallback dequantizes a chunk of rows at
a time into the buffer `dense`.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import DTYPES, check_operand
from fxweld.formats import planes
from fxweld.formats.dense import linear_out
from fxweld.formats.encodings import ENCODINGS, Encoding
from fxweld.formats.format import (
    ANY_ROW_COUNT,
    Format,
    Route,
    max_rows_on_cpu,
    may_fall_back,
    route_on_gpu,
)
from fxweld.kernels import cpu
from fxweld.kernels.cpu.training import steps as cpu_steps
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.operands import Matmul, Projection, Quantized, Weight
from fxweld.shapes import SMALL_M, Buffer, row_count, sym_max, sym_min
from fxweld.torch_private import known

GROUPS = (32, 64, 128)
# As a group's size, this gives each output channel one scale.
BY_CHANNEL = 0
# The group of llama.cpp's K-quants. Only encodings with blocks take it.
SUPER_BLOCK = 256
# Elements that are widened at once while a weight is quantized.
_PACKED_AT_ONCE = 1 << 20
# Elements of the fallback's chunk. On a CPU it stays in cache, and on a GPU it fills the device.
_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 26}
# On an H100's data sheet, dequantizing a weight costs what cuBLAS takes for some 500 rows. With
# twice as many, a kernel on the codes would have to reach two thirds of cuBLAS's rate to win.
_MOST_ROWS_ON_CODES = 1024


@dataclass(frozen=True)
class QuantizedFormat(Format):
    name: str
    encoding: Encoding

    def pack(self, matrix: Tensor, group: int = BY_CHANNEL) -> Quantized:
        encode, k = self.encoding.encode, matrix.shape[1]
        assert encode, f"{self.name} is only read"
        size, codes, scales, zeros = group or k, [], [], []
        for rows in matrix.split(max(_PACKED_AT_ONCE // k, 1)):
            values = F.pad(rows.float(), (0, -k % size)).contiguous().unflatten(1, (-1, size))
            own, own_scales, own_zeros = encode(values, matrix.dtype)
            own = own.flatten(1)[:, :k]
            codes.append(planes.join(self.encoding, planes.Planes(own)))
            scales.append(own_scales.squeeze(-1).to(matrix.dtype))
            zeros += [] if own_zeros is None else [own_zeros.squeeze(-1)]
        zero_points = torch.cat(zeros) if zeros else None
        return Quantized(torch.cat(codes), torch.cat(scales), zero_points, None, self.name, group)

    def dequantize(self, weight: Weight, in_features: int, dtype: torch.dtype) -> Tensor:
        """Computes in at least fp32, and rounds once at the end."""
        assert isinstance(weight, Quantized)
        e, group, wide = self.encoding, weight.group, torch.promote_types(dtype, torch.float32)
        codes, block_scales, block_minimums = planes.split(e, weight.codes, in_features)
        if e.levels:
            values = torch.tensor(e.levels, device=codes.device, dtype=torch.float32)[codes.int()]
        else:
            values = codes.to(wide)

        def by_column(table: Tensor, size: int = group, blocks: Tensor | None = None) -> Tensor:
            table = table.to(wide)
            table = table.repeat_interleave(size, -1)[..., :in_features] if size else table
            return table if blocks is None else table * by_column(blocks, e.block)

        scales = by_column(weight.scales, blocks=block_scales)
        if weight.zeros is None:
            matrix = ((values - (e.zero or 0)) * scales).to(dtype)
        elif e.has_minimums:
            matrix = (values * scales - by_column(weight.zeros, blocks=block_minimums)).to(dtype)
        else:
            matrix = ((values - by_column(weight.zeros.view(e.dtype))) * scales).to(dtype)
        return matrix if weight.order is None else matrix[..., weight.order.argsort()]

    def matrix(self, target: Target | None, weight: Weight, k: int, space: Tensor) -> Tensor:
        assert isinstance(weight, Quantized)
        out = space[: len(weight.codes) * k].view(len(weight.codes), k)
        if target is None:
            cpu.load(cpu.QUANT)
            cpu_steps.dequantize(*weight, None, None, out)
        else:
            from fxweld.kernels.gpu.matmul import quant_gemv

            quant_gemv.dequantize(weight, out)
        return out

    def check(self, p: Projection, x: Tensor, shape: tuple[int | str, int], prefix: str) -> None:
        weight, (n, k), e = p.weight, shape, self.encoding
        groups = (BY_CHANNEL, SUPER_BLOCK) if e.block else (BY_CHANNEL, *GROUPS)
        assert isinstance(weight, Quantized)
        if weight.group not in groups:
            raise ValueError(f"{prefix}group must be one of {groups}, not {weight.group}")
        check_rounding(p.activations, self.name)
        if e.has_minimums:
            if weight.zeros is None or weight.zeros.dtype != weight.scales.dtype:
                raise ValueError(f"{prefix}zeros must be minimums in the scales' dtype")
        elif (e.zero is None or e.block) and weight.zeros is not None:
            raise ValueError(f"{prefix}zeros must be None with {self.name} codes")

        def check_table(name: str, table: Tensor | None, *sizes: int | str) -> None:
            if table is None:
                return
            floats = name == "scales" or (name == "zeros" and e.has_minimums)
            if table.dtype not in DTYPES if floats else table.dtype.itemsize != 1:
                wanted = "float32, float16 or bfloat16" if floats else "of a one-byte dtype"
                raise ValueError(f"{prefix}{name} must be {wanted}, not {table.dtype}")
            check_operand(prefix + name, table, x, *sizes, dtype=table.dtype)
            if table.stride(1) != 1 and table.shape[1] > 1 and len(table):
                raise ValueError(f"{prefix}{name} must have contiguous rows")

        check_table("codes", weight.codes, n, row_bytes(k, self.name))
        check_table("scales", weight.scales, p.out_features, group_count(k, weight.group))
        check_table("zeros", weight.zeros, p.out_features, group_count(k, weight.group))
        check_operand(f"{prefix}order", weight.order, x, k, dtype=torch.int32)

    def route(self, target: Target | None, x: Tensor, p: Projection, k: int, gated: bool) -> Route:
        assert isinstance(p.weight, Quantized)
        rows = row_count(x)
        if target is None:
            max_rows = ANY_ROW_COUNT if self._beats_aten(x, p) else max_rows_on_cpu(x.dtype)
            route = Route(cpu.staging_size(rows, k, cpu.QUANT_PADDING), max_rows)
        else:
            form = tiles.form_for(target, p, self.encoding.bits, x.dtype, k, gated)
            route = route_on_gpu(target, x, form, p.out_features, k)
            # Gate and up may each need x in an order and a type of their own.
            staged = tiles.prepared_size(
                min(rows, SMALL_M) if isinstance(rows, int) else SMALL_M, k
            )
            floats = route.floats + (1 + gated) * staged
            route = route._replace(floats=floats, gemm_rows=_gemm_rows(target, x, p))
        # No CPU multiplies fp8, and the fallback takes x as it is.
        rounds = self.encoding.is_plain if target else p.activations == "int8"
        activations = p.activations if rounds and not known(rows > route.max_rows) else None
        return route._replace(description=describe(self.name, p.weight.group, activations))

    @staticmethod
    def _beats_aten(x: Tensor, p: Projection) -> bool:
        """Integers are faster than a matmul of the dequantized weight, unless that runs on AMX."""
        return p.activations == "int8" and not cpu.has_matrix_unit(x.dtype)

    def scratch(self, target: Target | None, m: Matmul, route: Route) -> dict[str, Buffer]:
        size = 0
        if may_fall_back(m.x, max(route.max_rows, route.gemm_rows)):
            for p, k in zip(m.projections, m.in_features, strict=True):
                chunk = sym_min(p.out_features * k, _CHUNK["cpu" if m.x.is_cpu else "cuda"])
                size = sym_max(size, sym_max(chunk, k))
        return super().scratch(target, m, route) | {"dense": Buffer((size,), m.x.dtype)}

    def share_a_launch(self, projections: Sequence[Projection]) -> bool:
        weight = projections[0].weight
        assert isinstance(weight, Quantized)
        return weight.order is None and super().share_a_launch(projections)

    def form(self, target: Target, m: Matmul) -> tiles.Form:
        traits = self.encoding.bits, m.x.dtype, m.x.shape[-1], bool(m.gating)
        forms = {tiles.form_for(target, p, *traits) for p in m.projections}
        return forms.pop() if len(forms) == 1 else tiles.quantized_form(traits[0], traits[3])

    def gemv(
        self,
        target: Target,
        m: Matmul,
        scratch: Mapping[str, Tensor],
        outs: Sequence[Tensor],
        tile: tiles.Tile | None = None,
    ) -> None:
        from fxweld.kernels.gpu.matmul import quant_gemv

        def as_taken(p: Projection) -> Projection:
            assert isinstance(p.weight, Quantized)
            return p if ENCODINGS[p.weight.encoding].is_plain else p._replace(activations=None)

        m = m._replace(projections=list(map(as_taken, m.projections)))
        quant_gemv.launch(target, self.form(target, m), m, scratch["scratch"], outs, tile)

    def gemm(self, target: Target, m: Matmul, scratch: Mapping[str, Tensor], out: Tensor) -> None:
        from fxweld.kernels.gpu.matmul import pointwise, quant_gemv

        x, p = m.x, m.projections[0]
        assert isinstance(p.weight, Quantized)
        if len(x) <= _gemm_rows(target, x, p):
            quant_gemv.launch_gemm(target, m, out)
            return
        dense, n, k = scratch["dense"], out.shape[1], x.shape[1]
        if len(dense) < k:
            raise ValueError("dense is too small")
        most = len(dense) // k if k else n
        # Whole multiples keep each chunk's columns of `out` aligned.
        chunk = most // 64 * 64 if 64 < most < n else max(most, 1)
        for first in range(0, n, chunk):
            rows, count = slice(first, first + chunk), min(chunk, n - first)
            matrix = dense[: count * k].view(count, k)
            quant_gemv.dequantize(select_rows(p.weight, operator.itemgetter(rows)), matrix)
            linear_out(x, matrix, None if p.bias is None else p.bias[rows], out[:, rows])
        pointwise.apply_epilogue(out, m.epilogue)


def _gemm_rows(target: Target, x: Tensor, p: Projection) -> int:
    """The most rows that a GPU multiplies on the codes, with no dequantized copy."""
    assert isinstance(p.weight, Quantized)
    has_kernel = target.has_matrix_cores(x.dtype) and p.weight.order is None
    return _MOST_ROWS_ON_CODES if has_kernel else 0


def check_rounding(activations: str | None, encoding: str) -> None:
    if activations not in (None, "int8", "fp8"):
        raise ValueError(f"activations must be None, 'int8' or 'fp8', not {activations!r}")
    if activations is not None and activations not in ENCODINGS[encoding].activations:
        scheme = ENCODINGS[encoding].scheme
        raise ValueError(f"activations={activations!r} does not go with {scheme} weights")


def select_rows(weight: Quantized, select: Callable[[Tensor], Tensor]) -> Quantized:
    zeros = None if weight.zeros is None else select(weight.zeros)
    return Quantized(select(weight.codes), select(weight.scales), zeros, *weight[3:])


def concatenate(weights: Sequence[Quantized]) -> Quantized:
    """Joins the rows of weights that have one encoding and group, and no activation order."""
    if len(weights) == 1:
        return weights[0]
    joined = None
    if any(w.zeros is not None for w in weights):
        default = ENCODINGS[weights[0].encoding].zero or 0
        joined = torch.cat(
            [
                w.codes.new_full(w.scales.shape, default) if w.zeros is None else w.zeros
                for w in weights
            ]
        )
    codes, scales = torch.cat([w.codes for w in weights]), torch.cat([w.scales for w in weights])
    return Quantized(codes, scales, joined, *weights[0][3:])


def group_for(in_features: int, most: int | None) -> int:
    """Returns the largest group that divides K. If none does, the last group is ragged."""
    if most is None:
        return BY_CHANNEL
    return max((g for g in GROUPS if g <= most and in_features % g == 0), default=GROUPS[0])


def group_count(k: int, group: int) -> int:
    return (k + group - 1) // group if group else 1


def row_bytes(k: int, encoding: str) -> int:
    return sum(planes.widths(ENCODINGS[encoding], k))


def describe(encoding: str, group: int, activations: str | None = None) -> str:
    group = ENCODINGS[encoding].block or group
    scales = f"groups of {group}" if group else "by channel"
    rounding = f", {activations} activations" if activations else ""
    return f"{ENCODINGS[encoding].scheme}, {scales}{rounding}"
