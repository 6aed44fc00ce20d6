"""linear_cross_entropy: each row's loss under a vocabulary head, and an op for its gradients.

    scores = scale * linear(x, weight, bias)
    scores = cap * tanh(scores)                 if there is a cap
    results = [losses, statistics]              in fp32; a row with `ignore_index` has no loss

Both ops walk the vocabulary in chunks, so that neither holds rows times vocabulary. The statistics
are each row's largest score and its sum of exponentials, from which backward recomputes a softmax.
The `Tensor` overloads read the scale and the cap from memory. Neither gets a gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import check_numbers, check_operand
from fxweld.operands import Dense, Matmul, Projection
from fxweld.ops import library, matmul
from fxweld.shapes import Buffer
from fxweld.torch_private import OpOverload


def _define(numbers: str, overload: str = "") -> tuple[OpOverload, ...]:
    name, scratch = "linear_cross_entropy", ("workspace", "logits")
    inputs = f"Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, {numbers}"
    backward = f"{inputs}, Tensor statistics, Tensor grad, bool[] needed", (*scratch, "sums")
    return (
        *library.define(name, inputs, scratch, (), several=True, overload=overload),
        *library.define(f"{name}_backward", *backward, (), several=True, overload=overload),
    )


OP, OUT_OP, BACKWARD_OP, BACKWARD_OUT_OP = _define("float scale, float? cap")
_TENSOR_OP, _, _TENSOR_BACKWARD_OP, _ = _define("Tensor scale, Tensor? cap", "Tensor")


class Arguments(NamedTuple):
    """The op's arguments, in its order."""

    x: Tensor  # [rows, hidden]
    weight: Tensor
    bias: Tensor | None
    target: Tensor  # [rows]
    ignore_index: int = -100
    scale: float | Tensor = 1.0
    cap: float | Tensor | None = None


class BackwardArguments(NamedTuple):
    forward: Arguments
    statistics: Tensor
    grad: Tensor
    needed: Sequence[bool]  # for x, the weight and the bias

    @classmethod
    def of(cls, *args: Any) -> "BackwardArguments":
        """Groups the op's flat arguments."""
        return cls(Arguments(*args[:-3]), *args[-3:])

    @property
    def wanted(self) -> dict[str, Tensor]:
        """The forward's arguments whose gradients are the results."""
        named = zip(self.forward._asdict().items(), self.needed, strict=False)
        return {name: tensor for (name, tensor), needed in named if needed}


def reference(*args: Any) -> list[Tensor]:
    a = Arguments(*args)
    scores = F.linear(a.x, a.weight, a.bias) * a.scale
    scores = scores if a.cap is None else a.cap * scores.tanh()
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    largest = scores.detach().amax(1, keepdim=True)
    sums = (scores.detach() - largest).exp().sum(1, keepdim=True)
    losses = F.cross_entropy(scores, a.target, ignore_index=a.ignore_index, reduction="none")
    return [losses, torch.cat([largest, sums], 1)]


def backward_reference(*args: object) -> list[Tensor]:
    b = BackwardArguments.of(*args)
    return library.differentiate(reference, b.forward, b.needed, [b.grad])


def check(a: Arguments) -> None:
    check_operand("x", a.x, a.x, "rows", "hidden")
    matmul.check(Matmul(a.x, [Projection(Dense(a.weight), a.bias)]))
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
        raise ValueError("scale and cap must need no gradient")
    library.save_arguments(ctx, [*inputs, output[1]])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: library.Context, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *args, statistics = library.saved_arguments(ctx)
    needed, is_plain = list(ctx.needs_input_grad[:3]), library.needs_plain_backward(grads[0])
    backward = backward_reference if is_plain else library.overload_for(BACKWARD_OP, args)
    found = backward(*args, statistics, grads[0], needed)
    return *library.in_places(found, needed), None, None, None, None


for _op, _backward_op in ((OP, BACKWARD_OP), (_TENSOR_OP, _TENSOR_BACKWARD_OP)):
    library.register_fake(_op, Arguments, _fake)
    library.register_fake(_backward_op, BackwardArguments.of, _backward_fake)
    library.register_autograd(_op, _save, _backward)
    library.forbid_gradient(_backward_op)
