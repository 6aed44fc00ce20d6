"""quant_grouped_linear: a projection of each group of x's rows, by that group's quantized expert.

The experts' weights are stacked as one, of experts * N rows, and so are their biases. Expert e has
x's rows from offsets[e - 1] to offsets[e]. Rows past the last offset give zeros.
"""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.checks import check_operand
from fxweld.formats import dequantize
from fxweld.formats.quantized import select_rows
from fxweld.operands import Matmul, Projection, Quantized
from fxweld.ops import library, matmul

_WEIGHT = "Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, str encoding, int group"
OP, OUT_OP = library.define(
    "quant_grouped_linear",
    f"Tensor x, {_WEIGHT}, Tensor? bias, str? activations, Tensor offsets",
    ("scratch", "dense"),
)


class Arguments(NamedTuple):
    x: Tensor  # [rows, K]
    weight: Quantized
    bias: Tensor | None
    activations: str | None
    offsets: Tensor  # [experts], int32

    @property
    def projection(self) -> Projection:
        return Projection(self.weight, self.bias, self.activations)

    @property
    def out_features(self) -> int:
        return self.weight.codes.shape[0] // self.offsets.shape[0]


def read(x: object, *rest: object) -> Arguments:
    return Arguments._make((x, Quantized._make(rest[:6]), *rest[6:]))


def _experts(weight: Quantized, offsets: Tensor) -> Iterator[tuple[slice, slice, Quantized]]:
    """Yields each expert that has rows: those of x, those of the stack, and its weight."""
    ends, n = offsets.tolist(), len(weight.codes) // len(offsets)
    for expert, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if first < end:
            own = slice(expert * n, (expert + 1) * n)
            yield slice(first, end), own, select_rows(weight, operator.itemgetter(own))


def reference(*args: object) -> Tensor:
    a = read(*args)
    out = a.x.new_zeros(len(a.x), a.out_features)
    for rows, own, weight in _experts(a.weight, a.offsets):
        projection = Projection(weight, None if a.bias is None else a.bias[own])
        out[rows] = matmul.reference(Matmul(a.x[rows], [projection]))[0]
    return out


def check(a: Arguments) -> None:
    matmul.check(Matmul(a.x, [a.projection]))
    check_operand("x", a.x, a.x, "rows", "K")
    check_operand("offsets", a.offsets, a.x, "experts", dtype=torch.int32)
    if not a.offsets.shape[0] or a.weight.codes.shape[0] % a.offsets.shape[0]:
        raise ValueError("codes must have as many rows for each expert")
    if a.weight.order is not None:
        raise ValueError("order must be None with experts")


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.x.new_empty((a.x.shape[0], a.out_features))


# It is an op so that a compiler does not trace its loop over the offsets' values.
@torch.library.custom_op(
    "fxweld::quant_grouped_linear_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_WEIGHT}, Tensor offsets, SymInt in_features) -> Tensor",
)
def _input_gradient(
    grad: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    encoding: str,
    group: int,
    offsets: Tensor,
    in_features: int,
) -> Tensor:
    result = grad.new_zeros(len(grad), in_features)
    with library.without_autocast(grad):
        for rows, _, own in _experts(
            Quantized(codes, scales, zeros, order, encoding, group), offsets
        ):
            result[rows] = grad[rows] @ dequantize(own, in_features, grad.dtype)
    return result


def _save(ctx: library.Context, inputs: tuple[object, ...], output: Tensor) -> None:
    a = read(*inputs)
    if any(each is not None and each.requires_grad for each in a.weight[:3]):
        raise RuntimeError(f"{OP.name()} has no gradient for its codes or scales")
    ctx.save_for_backward(*a.weight[:4], a.offsets)
    ctx.constants = a.weight.encoding, a.weight.group, a.x.shape[1]


def _backward(ctx: library.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    (*tables, offsets), (*settings, in_features) = ctx.saved_tensors, ctx.constants
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = _input_gradient(grad, *tables, *settings, offsets, in_features)
    if ctx.needs_input_grad[7]:
        rows = torch.arange(grad.shape[0], dtype=torch.int32, device=grad.device)
        experts = (rows[:, None] >= offsets).sum(1)
        sums = grad.new_zeros((offsets.shape[0] + 1, grad.shape[1]), dtype=torch.float32)
        of_bias = sums.index_add(0, experts, grad.float())[:-1].flatten().to(grad.dtype)
    return of_x, *[None] * 6, of_bias, None, None


_input_gradient.register_fake(lambda grad, *rest: grad.new_empty((grad.shape[0], rest[-1])))
library.register_fake(OP, read, _fake)
library.register_autograd(OP, _save, _backward)
