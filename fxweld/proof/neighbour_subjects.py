"""The cases that prove the ops with neighbours, rotary, and experts."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxweld.checks import DTYPES
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.operands import Epilogue, Gating, Norm, Quantized
from fxweld.ops import experts, matmul, rotary
from fxweld.proof import matmul_subjects, quant_subjects, simulation
from fxweld.proof.matmul_subjects import Mlp, Size, forcing, gating_for
from fxweld.proof.subject import Maker, Subject, Trial


def _each_dtype_in_turn(sizes: Any, device: torch.device) -> Iterator[Trial]:
    """Every pair on a real device. The interpreter is slow, and takes a dtype for each size."""
    pairs: Any = itertools.product(sizes, DTYPES)
    if simulation.is_active():
        pairs = zip(sizes, itertools.cycle(DTYPES))
    return itertools.starmap(Trial, pairs)


def _with_neighbours(base: Subject, size: Any, make: Maker) -> tuple[object, ...]:
    """By the layout: siblings after RMSNorm, a residual after LayerNorm, or a cap."""
    op = matmul.OPS[base.op]
    m = op.read(*base.arguments(size, make))
    features, vector = m.projections[-1].out_features, lambda: make.matrix(size.depth, 2)[:, 0]
    norm, epilogue = Norm(1e-5, offset=1.0, weight=vector()), Epilogue()
    if size.layout == "sliced":
        norm = Norm(0.1, centered=True, weight=vector(), bias=vector())
        epilogue = Epilogue(0.5, residual=make.matrix(size.rows, features))
    elif size.layout == "transposed" or op.is_gated:
        epilogue = Epilogue(-0.25, 3.0, make.matrix(size.rows, features))
    if not op.is_gated and size.layout != "transposed" and size.rows % 2 == 0:
        others = (op.read(*base.arguments(size._replace(features=n), make)) for n in (16, 48))
        siblings = [other.projections[0] for other in others]
        m, epilogue = m._replace(projections=[*m.projections, *siblings]), Epilogue()
    # A normed x would no longer be exact in the type that it is rounded to.
    is_rounded = m.projections[0].activations is not None
    return matmul.FUSED[op].flatten(
        m._replace(norm=None if is_rounded else norm, epilogue=epilogue)
    )


class _Siblings(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm, self.out = nn.RMSNorm(width, eps=1e-6), nn.Linear(inner, width)
        self.first, self.second = nn.Linear(width, inner), nn.Linear(width, inner)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.out(self.first(x) * 0.5 - self.second(x))


def _normed_mlp(width: int, inner: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), Mlp(width, inner))


def _fused(base: Subject) -> Subject:
    form = matmul.FUSED[matmul.OPS[base.op]]
    is_quantized = form.weights is Quantized
    sizes: Any = [*matmul_subjects.AWKWARD, Size(4, 40, 48, "sliced"), Size(34, 20, 24)]
    whole: Any = Size(32, 256, 512)
    choices = tiles.QUANTIZED_TILES if is_quantized else tiles.TILES
    if is_quantized:
        sizes, whole = quant_subjects.AWKWARD, quant_subjects.Size(32, 256, 512)
    short = whole._replace(rows=3, features=32, layout="sliced")
    split_with_residual = Trial(short, torch.bfloat16, functools.partial(forcing, 0, 2))

    def trials(device: torch.device) -> Iterator[Trial]:
        yield from _each_dtype_in_turn(sizes, device)
        yield split_with_residual

    def builds(target: targets.Target) -> Iterator[Trial]:
        """The loops are the base op's. An MLP adds only the tail that the projections have too."""
        for index in range(1 if form.is_gated else len(choices)):
            choice = functools.partial(forcing, index, 2)
            for size in (whole, whole._replace(rows=31, layout="transposed"))[: 2 - form.is_gated]:
                yield Trial(size, torch.bfloat16, choice)
        yield Trial(whole._replace(rows=33, layout="sliced"), torch.float16)
        yield split_with_residual

    return replace(
        base,
        op=form.op,
        reference=form.reference,
        arguments=functools.partial(_with_neighbours, base),
        trials=trials,
        builds=builds,
        layer=_normed_mlp if form.is_gated else _Siblings,
        disable=("sequence",),
        stock_kernels=1 if form.is_gated else 4,
    )


LINEAR_FUSED = _fused(matmul_subjects.LINEAR)
GATED_MLP_FUSED = _fused(matmul_subjects.GATED_MLP)
PACKED_LINEAR_FUSED = _fused(matmul_subjects.PACKED_LINEAR)
QUANT_LINEAR_FUSED = _fused(quant_subjects.QUANT_LINEAR)
QUANT_GATED_MLP_FUSED = _fused(quant_subjects.QUANT_GATED_MLP)


class Heads(NamedTuple):
    tokens: int
    depth: int
    width: int
    interleaved: bool = False
    normed: bool = False
    slots: str | None = None  # "positions" or "length"
    layout: str = "plain"


_HEADS = (
    Heads(1, 64, 64, slots="length"),
    Heads(3, 40, 24, normed=True, slots="positions", layout="sliced"),
    Heads(5, 20, 20, interleaved=True, normed=True, layout="transposed"),
    Heads(2, 70, 36, interleaved=True, slots="length", layout="sliced"),
    Heads(9, 128, 128, normed=True, slots="length"),
    Heads(1, 2, 2),
    Heads(4, 8, 0, slots="positions"),
    Heads(2, 18, 18, layout="transposed"),
    Heads(1, rotary.MOST_DEPTH, 32, normed=True),
    Heads(0, 16, 16, slots="length"),
)


def _rotary(size: Heads, make: Maker) -> tuple[Any, ...]:
    def heads(count: int, tokens: int = size.tokens, depth: int = size.depth) -> Tensor:
        return (
            make.matrix(2 * tokens * count, depth).unflatten(0, (2, tokens, count)).transpose(1, 2)
        )

    angles = 3 * torch.randn(2, 1, size.tokens, size.width, device=make.device)
    angles = angles if size.layout == "transposed" else angles.to(make.dtype)
    a = rotary.Arguments(heads(3), heads(2), angles.cos(), angles.sin(), size.interleaved)
    a = a._replace(tokens_first=size.layout != "sliced")
    if size.normed:
        first, second = make.matrix(size.depth, 2).unbind(1)
        a = a._replace(query_norm=first, key_norm=second, eps=0.01, offset=float(size.interleaved))
    if size.slots:
        wider = size.depth + 30
        a = a._replace(value=heads(2, depth=wider), keys=heads(2, 12), values=heads(2, 12, wider))
        slots = torch.randperm(12)[: size.tokens] if size.slots == "positions" else torch.tensor(3)
        field: Any = {size.slots: slots.to(make.device)}
        a = a._replace(**field)
    return tuple(a)


class _Rotating(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.heads = width // 16
        self.cos, self.sin = (nn.Parameter(torch.rand(1, 1, 1, 16)) for _ in range(2))
        self.norms = nn.ModuleList(nn.RMSNorm(16, eps=1e-6) for _ in range(2))
        nn.init.normal_(self.norms[1].weight)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        def turned(v: Tensor) -> Tensor:
            return v * self.cos + torch.cat((-v[..., 8:], v[..., :8]), -1) * self.sin

        query, key = (turned(norm(x.view(1, len(x), self.heads, 16))) for norm in self.norms)
        return (query + key).view(len(x), -1)


def _in_bf16(sizes: Any) -> Callable[[targets.Target], Iterator[Trial]]:
    return lambda target: (Trial(size, torch.bfloat16) for size in sizes)


_SPLITTING = functools.partial(forcing, 1, splits=2)
ROTARY = Subject(
    rotary.OP,
    rotary.reference,
    _rotary,
    functools.partial(_each_dtype_in_turn, _HEADS),
    _in_bf16((*_HEADS[:3], _HEADS[8])),
    _SPLITTING,
    _Rotating,
    disable=("sequence",),
)


class Routing(NamedTuple):
    counts: tuple[int, ...]  # each expert's rows
    features: int
    depth: int
    layout: str = "plain"
    unrouted: int = 0


_ROUTINGS = (
    Routing((1, 0, 1, 0, 0), 35, 72, "sliced"),
    Routing((0, 3, 17), 20, 40, "transposed"),
    Routing((2, 2), 16, 64, unrouted=3),
    Routing((34, 1), 16, 24),
    Routing((0, 0, 1), 19, 130),
    Routing((5,), 17, 8, "sliced", unrouted=18),
    Routing((0, 0), 8, 8, unrouted=1),
    Routing((0, 0), 8, 8),
    Routing((1, 1), 0, 8),
    Routing((1,) * 9, 8, 16, "transposed"),
)


def _experts(size: Routing, make: Maker) -> tuple[Any, ...]:
    def stacked(features: int, depth: int) -> Tensor:
        count = len(size.counts)
        weights = make.weight(count * features, depth).unflatten(0, (count, features))
        weights[[rows == 0 for rows in size.counts]] = torch.nan  # never read
        return weights

    x = make.matrix(sum(size.counts) + size.unrouted, size.depth)
    offsets = torch.tensor(size.counts, device=make.device).cumsum(0, dtype=torch.int32)
    shapes = size[1:3], size[1:3], size[2:0:-1]
    return x, *(stacked(*shape) for shape in shapes), offsets, *gating_for(size.layout, len(x))


def _expert_builds(target: targets.Target) -> Iterator[Trial]:
    choices = [functools.partial(forcing, index, 1) for index in range(len(tiles.TILES))]
    for dtype, choice in itertools.product((torch.bfloat16, torch.float32), choices):
        yield Trial(Routing((1,) * 16, 256, 512), dtype, choice)


class _Routed(nn.Module):
    """The first row goes to the second of three experts. It calls the op, to have an fp64 form."""

    offsets: Tensor

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        shapes = (inner, width), (inner, width), (width, inner)
        self.weights = nn.ParameterList(
            torch.randn(3, *shape) / shape[1] ** 0.5 for shape in shapes
        )
        self.register_buffer("offsets", torch.tensor([[0], [1], [1]], dtype=torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        run = experts.reference if x.dtype == torch.float64 else experts.OP
        return run(x, *self.weights, self.offsets[:, 0], *Gating())


EXPERTS = Subject(
    experts.OP,
    experts.reference,
    _experts,
    functools.partial(_each_dtype_in_turn, _ROUTINGS),
    _expert_builds,
    _SPLITTING,
    _Routed,
)
