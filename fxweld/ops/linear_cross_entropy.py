"""linear_cross_entropy: each row's loss under a vocabulary head, and an op for its gradients.

    scores = scale * linear(x, weight, bias)
    scores = cap * tanh(scores)                 if there is a cap
    results = [losses, statistics]              in fp32; a row with `ignore_index` has no loss

Both ops walk the vocabulary in chunks, so that neither holds rows times vocabulary. The statistics
are each row's largest score and its sum of exponentials, from which backward recomputes a softmax.
The `Tensor` overloads read the scale and the cap from memory. Neither gets a gradient.

quant_linear_cross_entropy is the same op over a quantized head, which gets no gradient.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import check_numbers, check_operand
from fxweld.formats import dequantize
from fxweld.formats.quantized import select_rows
from fxweld.operands import Dense, Matmul, Projection, Quantized
from fxweld.ops import library, linear, matmul
from fxweld.shapes import Buffer
from fxweld.torch_private import OpOverload


def _define(numbers: str, overload: str = "", tables: str = "") -> tuple[OpOverload, ...]:
    name = "quant_" * bool(tables) + "linear_cross_entropy"
    scratch = "workspace", "logits", *["dense"] * bool(tables)
    inputs = f"Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, {numbers}"
    inputs += tables and f", {tables}"
    backward = f"{inputs}, Tensor statistics, Tensor grad, bool[] needed", (*scratch, "sums")
    return (
        *library.define(name, inputs, scratch, (), several=True, overload=overload),
        *library.define(f"{name}_backward", *backward, (), several=True, overload=overload),
    )


OP, OUT_OP, BACKWARD_OP, BACKWARD_OUT_OP = _define("float scale, float? cap")
_TENSOR_OP, _, _TENSOR_BACKWARD_OP, _ = _define("Tensor scale, Tensor? cap", "Tensor")
QUANT_OP, QUANT_OUT_OP, QUANT_BACKWARD_OP, QUANT_BACKWARD_OUT_OP = _define(
    "float scale, float? cap", tables=matmul.tables_schema("")
)
_BACKWARDS = {OP: BACKWARD_OP, _TENSOR_OP: _TENSOR_BACKWARD_OP, QUANT_OP: QUANT_BACKWARD_OP}


class Arguments(NamedTuple):
    """The op's arguments, in its order."""

    x: Tensor  # [rows, hidden]
    weight: Tensor
    bias: Tensor | None
    target: Tensor  # [rows]
    ignore_index: int = -100
    scale: float | Tensor = 1.0
    cap: float | Tensor | None = None
    tables: Sequence[object] = ()  # where the weight is codes, the rest of it

    @classmethod
    def read(cls, *args: Any) -> "Arguments":
        count = len(cls._fields) - 1
        return cls._make((*args[:count], args[count:]))

    @classmethod
    def of(cls, x: Tensor, head: Projection, *rest: object) -> "Arguments":
        return cls.read(x, head.weight[0], head.bias, *rest, *matmul.tables_of(head))

    @property
    def flat(self) -> tuple[Any, ...]:
        return *self[:-1], *self.tables

    @property
    def op(self) -> OpOverload:
        return QUANT_OP if self.tables else library.overload_for(OP, self.flat)

    @property
    def head(self) -> Matmul:
        return Matmul(self.x, matmul.with_tables([self.weight], [self.bias], self.tables))


class BackwardArguments(NamedTuple):
    forward: Arguments
    statistics: Tensor
    grad: Tensor
    needed: Sequence[bool]  # for x, the weight and the bias

    @classmethod
    def of(cls, *args: Any) -> "BackwardArguments":
        """Groups the op's flat arguments."""
        return cls(Arguments.read(*args[:-3]), *args[-3:])

    @property
    def wanted(self) -> dict[str, Tensor]:
        """The forward's arguments whose gradients are the results."""
        named = zip(self.forward._asdict().items(), self.needed, strict=False)
        return {name: tensor for (name, tensor), needed in named if needed}


def margins(x: Tensor, head: Projection, target: Tensor) -> Tensor:
    """Each target's logit less the mean of its row's, in fp32.

    Label smoothing adds this to the loss. It is linear in the head, and so needs no logits.
    """
    (weight, bias, _), wide = head, torch.promote_types(x.dtype, torch.float32)
    if isinstance(weight, Quantized):
        rows = dequantize(select_rows(weight, operator.itemgetter(target)), x.shape[1], wide)
        ones = x.new_ones(1, head.out_features)
        mean = linear.quantized_gradient(ones, *weight, x.shape[1]).to(wide) / head.out_features
    else:
        rows, mean = weight.weight[target].to(wide), weight.weight.mean(0, dtype=wide)
    found = (x * (rows - mean)).sum(1)
    return (
        found if bias is None else found + (bias[target] - bias.mean(0, keepdim=True, dtype=wide))
    )


library.LIBRARY.define("margins(Tensor x, Tensor weight, Tensor? bias, Tensor target) -> Tensor")
MARGINS_OP = torch.ops.fxweld.margins.default
library.LIBRARY.impl(
    MARGINS_OP,
    lambda x, weight, bias, target: margins(x, Projection(Dense(weight), bias), target),
    "CompositeImplicitAutograd",
)


def reference(*args: Any) -> list[Tensor]:
    a = Arguments.read(*args)
    scores = matmul.reference(a.head)[0] * a.scale
    scores = scores if a.cap is None else a.cap * scores.tanh()
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    largest = scores.detach().amax(1, keepdim=True)
    sums = (scores.detach() - largest).exp().sum(1, keepdim=True)
    losses = F.cross_entropy(scores, a.target, ignore_index=a.ignore_index, reduction="none")
    return [losses, torch.cat([largest, sums], 1)]


def backward_reference(*args: object) -> list[Tensor]:
    b = BackwardArguments.of(*args)
    return library.differentiate(reference, b.forward.flat, b.needed, [b.grad])


def check(a: Arguments) -> None:
    check_operand("x", a.x, a.x, "rows", "hidden")
    matmul.check(a.head)
    check_operand("target", a.target, a.x, a.x.shape[0], dtype=torch.int64)
    check_numbers(a.x, "x", scale=a.scale, cap=a.cap)
    if a.weight.shape[0] == 0:
        raise ValueError("weight must have at least one row")


def backward_check(b: BackwardArguments) -> None:
    check(b.forward)
    x = b.forward.x
    check_operand("statistics", b.statistics, x, x.shape[0], 2, dtype=torch.float32)
    check_operand("grad", b.grad, x, x.shape[0], dtype=torch.float32)
    library.check_needed(b.needed, b.forward[:3])
    if b.forward.tables and b.needed[1]:
        raise ValueError("needed must have no flag for a quantized weight")


def results(a: Arguments) -> list[Buffer]:
    return [Buffer((a.x.shape[0], *last), torch.float32) for last in ((), (2,))]


def _fake(a: Arguments) -> list[Tensor]:
    check(a)
    return [a.x.new_empty(shape, dtype=dtype) for shape, dtype in results(a)]


def _backward_fake(b: BackwardArguments) -> list[Tensor]:
    backward_check(b)
    return [tensor.new_empty(tensor.shape) for tensor in b.wanted.values()]


def _save(ctx: library.Context, inputs: tuple[object, ...], output: list[Tensor]) -> None:
    if any(ctx.needs_input_grad[3:]):
        raise ValueError("scale, cap and a quantized weight must need no gradient")
    library.save_arguments(ctx, [*inputs, output[1]])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: library.Context, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *args, statistics = library.saved_arguments(ctx)
    needed, is_plain = list(ctx.needs_input_grad[:3]), library.needs_plain_backward(grads[0])
    backward = backward_reference if is_plain else _BACKWARDS[Arguments.read(*args).op]
    found = backward(*args, statistics, grads[0], needed)
    return *library.in_places(found, needed), *[None] * (len(args) - 3)


for _op, _backward_op in _BACKWARDS.items():
    library.register_fake(_op, Arguments.read, _fake)
    library.register_fake(_backward_op, BackwardArguments.of, _backward_fake)
    library.register_autograd(_op, _save, _backward)
    library.forbid_gradient(_backward_op)
