"""linear: x [..., K] times a weight [N, K], plus a bias [N]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld import torch_private
from fxweld.checks import check_activation, check_operand, check_types
from fxweld.ops import library
from fxweld.shapes import row_count

OP, OUT_OP = library.define("linear", "Tensor x, Tensor weight, Tensor? bias", ("scratch",))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, streaming the weight once where x has at most 32 rows."""
    check_types({"x": x, "weight": weight}, {"bias": bias})
    args = library.autocast(x, weight, bias)
    check(*args)
    # A custom op would drop tangents, and has no batching rule.
    return reference(*args) if torch_private.in_transform() else OP(*args)


def reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_activation(x)
    check_operand("weight", weight, x, "N", x.shape[-1])
    check_operand("bias", bias, x, weight.shape[0])


@torch.library.register_fake(OP, lib=library.LIBRARY)
def _fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check(x, weight, bias)
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    (x, weight, _), needed = inputs, ctx.needs_input_grad
    ctx.save_for_backward(x if needed[1] else None, weight if needed[0] else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    rows = row_count(grad)
    flat = grad.reshape(rows, grad.shape[-1])
    with library.without_autocast(grad):
        return (
            None if weight is None else grad @ weight,
            None if x is None else flat.t() @ x.reshape(rows, x.shape[-1]),
            flat.sum(0) if ctx.needs_input_grad[2] else None,
        )


torch.library.register_autograd(OP, _backward, setup_context=_save, lib=library.LIBRARY)
