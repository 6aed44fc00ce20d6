"""Launches the GEMV over quantized weights, and the kernel that dequantizes them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.matmul import gemv, quant_templates, tiles
from fxweld.kernels.gpu.matmul.encodings import CHEAP, ROWS
from fxweld.kernels.gpu.matmul.pointwise import epilogue_argument
from fxweld.kernels.gpu.runtime import mma
from fxweld.kernels.gpu.runtime.launching import compiler_options, strided
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.operands import Matmul, Projection, Quantized

_ROUNDED_DTYPES = {"int8": torch.int8, "fp8": torch.uint8}
_WIDEST_BLOCK = 128
# The fp32 sums of one warp of int4_templates.py, which are 32 registers of each thread.
_MOST_SUMS = 1024
_DEQUANTIZED_TILE = 8, 256


def _weight_argument(weight: Quantized) -> tuple[Tensor | int, ...]:
    codes, scales, zeros = weight.codes.view(torch.uint8), weight.scales, weight.zeros
    fields = codes, codes.stride(0), scales, scales.stride(0), codes.shape[1]
    if zeros is None:
        return fields
    return *fields, zeros.view(torch.uint8) if zeros.itemsize == 1 else zeros, zeros.stride(0)


def _form(weight: Quantized, step: int, instruction: str | None = None) -> tuple[object, ...]:
    return weight.encoding, weight.group, step, instruction, *ROWS[weight.encoding]


def _int4_form(weight: Quantized, k: int, tile: tiles.Tile, block_m: int) -> tuple[object, ...]:
    """Each group of a step has sums of its own, so small groups and many rows shorten it."""
    fitting = _MOST_SUMS * tile.warps // (tile.block_n * block_m)
    slices = max(min(tile.step_bytes // 2 // weight.group, fitting), tile.warps)
    strides = (0 if table is None else table.stride(0) for table in weight[:3])
    return "int4", weight.group, slices, k, *strides


def _prepared(
    x: Tensor, order: Tensor | None, rounding: str | None, block: int, space: Tensor
) -> tuple[Tensor | int | None, ...]:
    """Permutes the columns of x by `order`, and quantizes it to `rounding`, where they are set."""
    if (order is None and rounding is None) or not x.numel():
        return x, *x.stride(), None
    rows, k = x.shape
    values = space.view(_ROUNDED_DTYPES[rounding] if rounding else x.dtype)
    values, blocks = values[: x.numel()].view(x.shape), None
    if rounding:
        blocks = space[x.numel() :][: 2 * rows * cdiv(k, block)].view(-1, rows, 2)
    quant_templates.prepare[cdiv(k, block), rows](
        strided(x), strided(order), values, blocks, k, block, num_warps=1
    )
    return values, *values.stride(), blocks


def _block_k(target: Target, longest: int, weight: Quantized, rounding: str | None) -> int:
    step = min(longest, weight.group or _WIDEST_BLOCK) if rounding else longest
    if rounding == "fp8":
        return step if mma.is_native(target, "fp8") else min(step, _WIDEST_BLOCK // 4)
    return step if weight.encoding in CHEAP else max(step // 2, 32)


def launch(
    target: Target,
    form: tiles.Form,
    m: Matmul,
    scratch: Tensor,
    outs: Sequence[Tensor],
    tile: tiles.Tile | None,
) -> None:
    """Works as `gemv.launch` does. The scratch holds x for gate and for up, then partial sums."""
    rows, k = m.x.shape
    if not outs[0].numel():
        return
    weights = [p.weight for p in m.projections if isinstance(p.weight, Quantized)]
    shape = tiles.shape_of(target, form, m)
    is_int4 = form.endswith("int4")
    # The MMA's narrow side is 8 wide.
    block_m = 8 if is_int4 and rows <= 8 and not target.invariant else shape.block_m
    ends = [(i + 1) * tiles.prepared_size(rows, k) for i in range(shape.weight_count)]
    *spaces, partials = scratch.tensor_split(ends)
    tile, grid = gemv.tiling(target, shape, tile, partials.numel(), outs)
    operands, forms = list[object](), []
    for p, weight, space in zip(m.projections, weights, spaces, strict=False):
        rounding = p.activations if k else None
        step = _block_k(target, tile.step_bytes // m.x.dtype.itemsize, weight, rounding)
        operands += [_prepared(m.x, weight.order, rounding, step, space), _weight_argument(weight)]
        instruction = mma.form(target, rounding or m.x.dtype)
        forms.append(
            _int4_form(weight, k, tile, block_m) if is_int4 else _form(weight, step, instruction)
        )
    addresses = ([t for t in _weight_argument(w) if isinstance(t, Tensor)] for w in weights[1:])
    quant_templates.quant_gemv[grid](
        *(*operands, None, None)[:4],
        partials=partials,
        K=k,
        others=gemv.others_argument(m, outs, *zip(*addresses, strict=False)),
        **gemv.result_arguments(m, outs[0]),
        FORM=forms[0],
        UP_FORM=forms[-1],
        BLOCK_M=block_m,
        BLOCK_N=tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
        # With half the registers, twice as many warps wait for memory.
        **compiler_options(target, 128 if block_m == 8 and tile.block_n < 64 else 255),
    )
    gemv.add_partials(target, m, partials, grid[1], outs[0])


def launch_gemm(target: Target, m: Matmul, out: Tensor) -> None:
    """Multiplies any number of rows by one weight's codes. It takes x as it is."""
    (rows, k), n, (weight, bias, _) = m.x.shape, out.shape[1], m.projections[0]
    assert isinstance(weight, Quantized)
    if not out.numel():
        return
    block_m, tile = tiles.for_gemm(target, rows, n)
    step = _block_k(target, tile.step_bytes // m.x.dtype.itemsize, weight, None)
    quant_templates.quant_gemm[(cdiv(rows, block_m) * cdiv(n, tile.block_n),)](
        *(strided(m.x), _weight_argument(weight), out, rows, n, k),
        *(strided(bias), epilogue_argument(m.epilogue)),
        FORM=_form(weight, step, mma.form(target, m.x.dtype)),
        BLOCK_M=block_m,
        BLOCK_N=tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **compiler_options(target),
    )


def launch_grouped(target: Target, x: Tensor, p: Projection, offsets: Tensor, out: Tensor) -> None:
    """Multiplies each row by its own expert's rows of the weight."""
    (rows, k), n, weight = x.shape, out.shape[1], p.weight
    assert isinstance(weight, Quantized)
    if not out.numel():
        return
    shape = tiles.Shape(tiles.quantized_form(ROWS[weight.encoding].bits, False), x.dtype, 16, n, k)
    tile, count = tiles.choose(target, shape).tile, len(offsets)
    step = _block_k(target, tile.step_bytes // x.dtype.itemsize, weight, None)
    blocks = min(rows, count + 1 + rows // shape.block_m)
    quant_templates.grouped_quant_gemv[blocks, 1, cdiv(n, tile.block_n)](
        *(strided(x), _weight_argument(weight), strided(p.bias), strided(offsets)),
        *(out, rows, count, n, k),
        FORM=_form(weight, step, mma.form(target, x.dtype)),
        BLOCK_E=next_power_of_2(count + 1),
        BLOCK_M=shape.block_m,
        BLOCK_N=tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **compiler_options(target),
    )


def dequantize(weight: Quantized, out: Tensor) -> None:
    n, k = out.shape
    if blocks := cdiv(n, _DEQUANTIZED_TILE[0]) * cdiv(k, _DEQUANTIZED_TILE[1]):
        quant_templates.dequantize[(blocks,)](
            *(_weight_argument(weight), strided(weight.order), out, n, k),
            *(_form(weight, _DEQUANTIZED_TILE[1]), _DEQUANTIZED_TILE[0]),
        )
