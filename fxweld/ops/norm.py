"""norm: an RMSNorm or a LayerNorm that is no matmul's prologue.

    y = residual + norm(x) * silu(gate)

The gate and the residual may be absent, and are for inference. Backward saves only x, and its op
norm_backward gives the gradient of x.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.operands import Norm
from fxweld.ops import library, matmul

OP, OUT_OP = library.define(
    "norm",
    "Tensor x, float eps, bool centered, float offset, Tensor? weight, Tensor? bias, "
    "Tensor? gate, Tensor? residual",
    scratch=(),
    settings=(),
)
BACKWARD_OP, BACKWARD_OUT_OP = library.define(
    "norm_backward",
    "Tensor x, float eps, bool centered, float offset, Tensor? weight, Tensor grad",
    scratch=(),
    settings=(),
)


class Arguments(NamedTuple):
    x: Tensor  # [..., K], like the residual
    norm: Norm
    gate: Tensor | None  # the same, and contiguous
    residual: Tensor | None


def read(x: object, *rest: object) -> Arguments:
    return Arguments._make((x, Norm._make(rest[:5]), *rest[5:]))


def reference(*args: object) -> Tensor:
    a = read(*args)
    y = matmul.normalized(a.x, a.norm)
    y = y if a.gate is None else y * F.silu(a.gate)
    return y if a.residual is None else y + a.residual


def check(a: Arguments) -> None:
    check_activation(a.x)
    check_operand("weight", a.norm.weight, a.x, a.x.shape[-1])
    check_operand("bias", a.norm.bias, a.x, a.x.shape[-1])
    check_operand("gate", a.gate, a.x, *a.x.shape)
    check_operand("residual", a.residual, a.x, *a.x.shape)
    if a.gate is not None and not a.gate.is_contiguous():
        raise ValueError("gate must be contiguous")


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.x.new_empty(a.x.shape)


def read_backward(x: object, *rest: object) -> Arguments:
    """The gradient takes the residual's place, whose shape it has."""
    return read(x, *rest[:4], None, None, rest[4])


def backward_reference(*args: object) -> Tensor:
    a = read_backward(*args)
    forward = a.x, *a.norm, None, None
    return library.differentiate(lambda *own: [reference(*own)], forward, [True], [a.residual])[0]  # type: ignore[list-item]


def _save(ctx: library.Context, inputs: tuple[object, ...], output: Tensor) -> None:
    if any(each is not None for each in inputs[-2:]):
        raise RuntimeError("fxweld::norm has no gradient with a gate or a residual")
    library.save_arguments(ctx, inputs)


def _backward(ctx: library.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    args, needed = library.saved_arguments(ctx), ctx.needs_input_grad
    if library.needs_plain_backward(grad):
        found = library.differentiate(lambda *own: [reference(*own)], args, needed, [grad])
        return tuple(library.in_places(found, needed))
    x, norm, *_ = read(*args)
    grads: list[Tensor | None] = [None] * len(args)
    grads[0] = BACKWARD_OP(x, *norm[:4], grad) if needed[0] else None
    if needed[4]:
        unit = OP(x, *norm[:2], 0.0, None, None, None, None)
        grads[4] = unit.mul_(grad).reshape(-1, x.shape[-1]).sum(0)
    if needed[5]:
        grads[5] = grad.reshape(-1, x.shape[-1]).sum(0)
    return tuple(grads)


library.register_fake(OP, read, _fake)
library.register_fake(BACKWARD_OP, read_backward, _fake)
library.register_autograd(OP, _save, _backward)
library.forbid_gradient(BACKWARD_OP)
