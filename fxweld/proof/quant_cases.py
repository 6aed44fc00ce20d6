"""The test cases of the matmuls over quantized weights."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.checks import DTYPES
from fxweld.formats import planes, quantized
from fxweld.formats.encodings import ENCODINGS
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.operands import Matmul, Projection, Quantized
from fxweld.ops import matmul
from fxweld.proof import simulation
from fxweld.proof.matmul_cases import SPLITTING, Mlp, forcing, gating_for, two_linears
from fxweld.proof.op_info import Case, OpInfo, TensorFactory
from fxweld.weights.layers import QuantWeight
from fxweld.weights.rounding import quantize


class Size(NamedTuple):
    rows: int
    out_features: int
    in_features: int
    encoding: str = "uint4"
    group: int = 128
    activations: str | None = None
    # "plain" is symmetric. The others have zero points, a bias, and strided operands.
    # "transposed" has an activation order too, and scales in fp32.
    layout: str = "plain"


EDGE_SIZES: tuple[Size, ...] = (
    Size(1, 35, 144, "uint4", 32, None, "sliced"),
    Size(5, 20, 201, "uint4", 64, "int8", "transposed"),
    Size(17, 17, 130, "int8", 0, None, "sliced"),
    Size(3, 16, 72, "fp8", 32, None, "transposed"),
    Size(33, 19, 75, "uint4", 32, None, "transposed"),
    Size(2, 18, 160, "uint8", 128, "int8", "sliced"),
    Size(32, 16, 64, "uint8", 32),
    Size(4, 16, 100, "int8", 0, "int8"),
    Size(34, 16, 40, "fp8", 0, None, "sliced"),
    Size(7, 19, 640, "uint4", 128, None, "sliced"),
    Size(12, 33, 192, "uint4", 64, None, "transposed"),
    Size(130, 70, 96, "uint4", 32, None, "sliced"),
    Size(0, 16, 8),
    Size(2, 5, 0, "uint8", 0, "int8", "sliced"),
)
# An encoding that has no case above gets one on each side of the small-M threshold.
_OTHERS = [
    (name, quantized.SUPER_BLOCK * (each.block_dtype == torch.int8) if each.block else 64)
    for name, each in ENCODINGS.items()
    if all(size.encoding != name for size in EDGE_SIZES)
]
_OTHER_SIZES = tuple(Size(m, 19, 270, *each, None, "sliced") for each in _OTHERS for m in (3, 33))
# Hopper sums fp8 products in fewer bits than fp32 has, so these are judged in bf16 alone.
IN_FP8 = (Size(2, 17, 144, "fp8", 64, "fp8"), Size(3, 16, 96, "uint4", 32, "fp8", "sliced"))


def _cases(device: torch.device) -> Iterator[Case]:
    for dtype in DTYPES:
        yield from (Case(size, dtype) for size in EDGE_SIZES)
        if not simulation.is_active():
            yield Case(Size(3, 1000, 4096), dtype)
    yield from map(Case, _OTHER_SIZES, itertools.cycle(DTYPES))
    yield from (Case(size, torch.bfloat16) for size in IN_FP8)
    if targets.target_of(device) is not None:
        for index, splits in enumerate((2, 1, 4, 8)):
            size = Size(3 if index % 2 else 20, 80, 528, "uint4", 32, (None, "int8")[index // 2])
            choice = functools.partial(forcing, index, splits)
            yield Case(size, torch.bfloat16, choice)
            yield Case(size._replace(in_features=1056, activations=None), torch.float16, choice)
        # The first has the GEMM's large tile, and the second too many rows for that kernel.
        for size in (Size(1000, 2200, 32), Size(1025, 8, 32)):
            yield Case(size, torch.bfloat16)


_FORMS = (
    (torch.bfloat16, "uint4", 32, None, "sliced"),
    (torch.float16, "uint4", 128, None, "plain"),
    (torch.float32, "uint4", 64, None, "plain"),
    (torch.bfloat16, "uint8", 0, None, "plain"),
    (torch.float32, "int8", 128, None, "plain"),
    (torch.float16, "fp8", 128, None, "plain"),
    (torch.bfloat16, "uint4", 128, "int8", "transposed"),
    (torch.float16, "fp8", 0, "fp8", "plain"),
    *((torch.bfloat16, *each, None, "plain") for each in _OTHERS),
)


def _compile_cases(target: targets.Target) -> Iterator[Case]:
    """Selects each tile with every form at 32 rows, and int4 at fewer. Then the GEMM's tiles."""
    choices = [functools.partial(forcing, i, 2) for i in range(len(tiles.INT4_TILES))]
    heights = [(8, _FORMS[1]), (16, _FORMS[0]), *((32, form) for form in _FORMS)]
    for (rows, (dtype, *form)), choice in itertools.product(heights, choices):
        yield Case(Size._make((rows, 256, 4096, *form)), dtype, choice)
    yield from (Case(size, torch.bfloat16, choices[0]) for size in EDGE_SIZES[:2] + EDGE_SIZES[4:5])
    for (dtype, *form), shape in itertools.product(_FORMS, ((40, 256, 512), (1024, 5120, 256))):
        yield Case(Size._make((*shape, *form)), dtype)


def random_projection(size: Size, make: TensorFactory) -> Projection:
    _, out_features, in_features, encoding, group, activations, layout = size
    e, groups = ENCODINGS[encoding], quantized.group_count(in_features, group)

    def table(values: Tensor) -> Tensor:
        if layout != "sliced":
            return values
        # Rows stay aligned. Around them are NaNs, in fp8 too.
        fill = torch.nan if values.is_floating_point() else 255
        return F.pad(values, (16, 16, 1, 1), value=fill)[1:-1, 16:-16]

    def random_bytes(most: int, columns: int) -> Tensor:
        return torch.randint(most, (out_features, columns), dtype=torch.uint8, device=make.device)

    low, high, blocks, minimums = planes.widths(e, in_features)
    codes = random_bytes(256, low + high)
    if encoding == "fp8":
        codes = codes.where(codes & 127 != 127, 1)
    least, most = (-100, 100) if e.block_dtype == torch.int8 else (8, 100)
    factors = torch.randint(least, most, (out_features, blocks + minimums), device=make.device)
    codes = torch.cat([codes, factors.to(e.block_dtype).view(torch.uint8)], 1)
    largest = (max(e.levels) if e.levels else 2 ** (e.bits - 1)) * (most if e.block else 1)

    def random_scales() -> Tensor:
        scales = (torch.rand(out_features, groups, device=make.device) + 0.5) / largest
        return (scales / max(in_features, 1) ** 0.5).to(
            torch.float32 if layout == "transposed" else make.dtype
        )

    scales, zeros = random_scales(), None
    if e.has_minimums:
        zeros = table(random_scales() * 2 ** (e.bits - 1))
    elif layout != "plain" and e.zero is not None and not e.block:
        zeros = table(random_bytes(2**e.bits, groups))
    order = (
        torch.randperm(in_features, device=make.device).int() if layout == "transposed" else None
    )
    weight = Quantized(table(codes), table(scales), zeros, order, encoding, group)
    return Projection(weight, make.bias(out_features), activations)


def random_x(size: Size, make: TensorFactory, p: Projection) -> Tensor:
    """Makes an x that the layer's activation type holds exactly, in blocks of 4 or more columns."""
    assert isinstance(p.weight, Quantized)
    x, order = make.matrix(size.rows, size.in_features), p.weight.order
    if size.activations is None:
        return x
    if size.activations == "int8":
        values, peak = (x.float() * 40).round().clamp(-127, 127), 127
    else:
        values, peak = (x.float() * 64).clamp(-448, 448).to(torch.float8_e4m3fn).float(), 448
    values[:, ::4] = peak * values[:, ::4].sign().where(values[:, ::4] != 0, 1)
    return x.copy_((values if order is None else values[:, order.argsort()]) / 128)


def _linear(size: Size, make: TensorFactory) -> tuple[object, ...]:
    p = random_projection(size, make)
    return matmul.QUANT_LINEAR.flatten(Matmul(random_x(size, make, p), [p]))


def _gated_mlp(size: Size, make: TensorFactory) -> tuple[object, ...]:
    gate, up = random_projection(size, make), random_projection(size, make)
    if size.layout == "transposed":  # x is exact in the gate's order alone
        up = up._replace(activations=None)
    down_size = size._replace(
        out_features=size.in_features, in_features=size.out_features, activations=None
    )
    x, down = random_x(size, make, gate), random_projection(down_size, make)
    gating = gating_for(size.layout, size.rows)
    return matmul.QUANT_GATED_MLP.flatten(Matmul(x, [gate, up, down], gating))


def with_order(model: nn.Module) -> None:
    """Quantizes with an activation order, so that x too passes through scratch on every device."""
    quantize(model, "int4", group_size=32, activations=None)
    for weight in model.modules():
        if isinstance(weight, QuantWeight):
            weight.order = torch.randperm(weight.shape[1], device=weight.device).int()


_SHARED = _cases, _compile_cases, SPLITTING
QUANT_LINEAR = OpInfo(
    matmul.QUANT_LINEAR.op,
    matmul.QUANT_LINEAR.reference,
    _linear,
    *_SHARED,
    two_linears,
    with_order,
)
QUANT_GATED_MLP = OpInfo(
    matmul.QUANT_GATED_MLP.op,
    matmul.QUANT_GATED_MLP.reference,
    _gated_mlp,
    *_SHARED,
    Mlp,
    with_order,
)
