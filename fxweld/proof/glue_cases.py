"""The test cases of pointwise, add_lora and the routing ops."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxweld.ops import add_lora, pointwise, routing
from fxweld.proof.matmul_cases import SPLITTING, across_dtypes
from fxweld.proof.op_info import Case, OpInfo, Sizes, TensorFactory
from fxweld.torch_private import OpOverload


class Elements(NamedTuple):
    shape: tuple[int, ...]
    functions: tuple[str, ...]
    layout: str = "plain"


_SHAPES = (2, 64), (3, 1, 37), (2, 3, 2, 2, 5), (1100,), (5, 300), (1, 1), (4, 17), (2, 2, 130)
_FUNCTIONS = (*pointwise.BINARY, *pointwise.UNARY, *pointwise.ROUNDINGS)
_ELEMENTS = (
    *(
        Elements(shape, _FUNCTIONS[i :: len(_SHAPES)], ("plain", "sliced", "transposed")[i % 3])
        for i, shape in enumerate(_SHAPES)
    ),
    Elements((2, 40), _FUNCTIONS),
    Elements((0, 8), ("neg",)),
)


def _pointwise(size: Elements, make: TensorFactory) -> tuple[object, ...]:
    """The program adds up each function of the operands, so that each shows in the result."""
    *leading, width = size.shape
    x = make.matrix(math.prod(leading), width).unflatten(0, leading or (1,))
    operands = (
        x,
        make.matrix(1, width)[0].float().abs() + 1,
        make.matrix(len(x), 1).view(-1, *[1] * (x.dim() - 1)),
        None,
    )
    steps: list[pointwise.Step] = [(pointwise.CONSTANT, (0,)), ("mul", (2, 4))]
    for name in size.functions:
        # A narrower rounding would hide the errors of the other steps.
        name = name if pointwise.ROUNDINGS.get(name, make.dtype) == make.dtype else "float32"
        last = pointwise.MOST_OPERANDS + len(steps) - 1
        steps += [(name, (0, 1)[: 1 + (name in pointwise.BINARY)]), ("add", (last, last + 1))]
    steps.append(
        (str(make.dtype).removeprefix("torch."), (pointwise.MOST_OPERANDS + len(steps) - 1,))
    )
    return *operands, pointwise.spelled(steps), [0.75]


class Choices(NamedTuple):
    tokens: int
    chosen: int
    experts: int
    width: int
    layout: str = "plain"


_CHOICES = (
    Choices(1, 8, 128, 64),
    Choices(3, 2, 5, 37, "sliced"),
    Choices(4, 4, 4, 16, "transposed"),
    Choices(2, 1, 200, 1100, "sliced"),
    Choices(20, 3, 7, 8),
    Choices(1, 1, 1, 1),
    Choices(5, 2, 130, 20, "transposed"),
    Choices(2, 6, 32, 48),
    Choices(7, 4, 60, 3, "sliced"),
    Choices(520, 2, 3, 2),
    Choices(0, 2, 4, 8),
)


def _logits(size: Choices, make: TensorFactory) -> Tensor:
    """No two of a token's are equal, even in 16 bits."""
    ranks = torch.rand(size.tokens, size.experts, device=make.device).argsort(1)
    return make.matrix(size.tokens, size.experts).copy_((ranks - size.experts // 2) / 32)


def _route(size: Choices, make: TensorFactory) -> tuple[object, ...]:
    return _logits(size, make), size.chosen, size.layout != "sliced", size.layout == "transposed"


def _dispatch(size: Choices, make: TensorFactory) -> tuple[object, ...]:
    ids = torch.randint(-1, size.experts + 1, (size.tokens * size.chosen, 2), device=make.device)
    return make.matrix(size.tokens, size.width), ids[:, 0], size.chosen, size.experts


def _combine(size: Choices, make: TensorFactory) -> tuple[object, ...]:
    rows, weights = size.tokens * size.chosen, make.matrix(size.tokens, size.chosen)[..., None]
    order = torch.randperm(rows, device=make.device)
    return make.matrix(rows, size.width), order, weights.float() if size.chosen % 2 else weights


class Adapters(NamedTuple):
    rows: int
    in_features: int
    widths: tuple[int, ...]
    ranks: tuple[int, ...]
    layout: str = "plain"


_ADAPTERS = (
    Adapters(1, 96, (96, 32, 32), (16, 16, 16)),
    Adapters(3, 37, (21, 150), (5, 1), "sliced"),
    Adapters(2, 64, (40,), (8,), "transposed"),
    Adapters(6, 1100, (17, 1, 33), (3, 20, 2)),
    Adapters(1, 1, (1,), (1,)),
    Adapters(2, 300, (19,), (add_lora.MOST_RANK,), "sliced"),
    Adapters(71, 48, (35, 16), (7, 4), "transposed"),
    Adapters(2, 0, (5, 0), (2, 3)),
    Adapters(32, 40, (24,), (4,), "sliced"),
    Adapters(0, 8, (8,), (2,)),
)


def _add_lora(size: Adapters, make: TensorFactory) -> tuple[object, ...]:
    weights = dataclasses.replace(make, dtype=torch.float32) if len(size.ranks) % 2 else make
    tensors: list[Tensor | None] = []
    for width, rank in zip(size.widths, size.ranks, strict=True):
        y = make.matrix(size.rows, width)
        tensors += [y, weights.weight(rank, size.in_features), weights.weight(width, rank)]
    scales, absent = [2.0, -0.25, 1.0][: len(size.ranks)], [None] * (9 - len(tensors))
    return make.matrix(size.rows, size.in_features), scales, *tensors, *absent


class _Layer(nn.Module):
    """In fp64 it calls the references."""

    order: Tensor

    def __init__(self, op: OpOverload, width: int, inner: int) -> None:
        super().__init__()
        self.name, self.weight = op.name(), nn.Parameter(torch.randn(4, width))
        self.register_buffer("order", torch.tensor([2, 0, 3, 1]))

    def forward(self, x: Tensor) -> Tensor:
        is_exact = x.dtype == torch.float64
        if "route" in self.name:
            route = routing.route if is_exact else routing.ROUTE
            return x * route(self.weight, 3, True, False)[0][0, 0]
        if "dispatch" in self.name:
            dispatch = routing.dispatch if is_exact else routing.DISPATCH
            return x * dispatch(self.weight[:2], self.order, 2, 4)[0][0]
        if "combine" in self.name:
            combine = routing.combine if is_exact else routing.COMBINE
            return x * combine(self.weight, self.order, self.weight[:1, :4, None])
        if "add_lora" in self.name:
            args = x, [0.01], x, self.weight, self.weight.t()
            return (add_lora.reference(*args) if is_exact else add_lora.OP(*args, *[None] * 6))[0]
        run = pointwise.reference if is_exact else pointwise.OP
        return run(x, self.weight[0], None, None, "silu:0,mul:4:1,bfloat16:5", [])


def _info(
    op: OpOverload,
    reference: Callable[..., Tensor | Sequence[Tensor]],
    arguments: Callable[..., tuple[object, ...]],
    sizes: Sequence[Sizes] = _CHOICES,
) -> OpInfo:
    return OpInfo(
        op,
        reference,
        arguments,
        functools.partial(across_dtypes, sizes),
        lambda target: (Case(size, torch.bfloat16) for size in (*sizes[:3], sizes[8])),
        SPLITTING,
        functools.partial(_Layer, op),
        # The routing ops read no x, so Inductor joins the three layers' own work.
        stock_kernels=3 if op in (pointwise.OP, add_lora.OP) else 1,
    )


POINTWISE = _info(pointwise.OP, pointwise.reference, _pointwise, _ELEMENTS)
ROUTE = _info(routing.ROUTE, routing.route, _route)
DISPATCH = _info(routing.DISPATCH, routing.dispatch, _dispatch)
COMBINE = _info(routing.COMBINE, routing.combine, _combine)
ADD_LORA = _info(add_lora.OP, add_lora.reference, _add_lora, _ADAPTERS)
