"""linear_cross_entropy: each row's loss under a vocabulary head, and an op for its gradients.

    scores = scale * linear(x, weight, bias)
    scores = cap * tanh(scores)                 if there is a cap
    results = [losses, statistics]              in fp32; a row with `ignore_index` has no loss

Both ops walk the vocabulary in chunks, so that neither holds rows times vocabulary. The statistics
are each row's largest score and its sum of exponentials, from which backward recomputes a softmax.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.ops import library, linear

_INPUTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, float scale, "
    "float? cap"
)
OP, OUT_OP = library.define(
    "linear_cross_entropy", _INPUTS, ("workspace", "logits"), (), several=True
)
BACKWARD_OP, BACKWARD_OUT_OP = library.define(
    "linear_cross_entropy_backward",
    f"{_INPUTS}, Tensor statistics, Tensor grad, bool[] needed",
    ("workspace", "logits", "sums"),
    (),
    several=True,
)


class Arguments(NamedTuple):
    """The op's arguments, in its order."""

    x: Tensor  # [rows, hidden]
    weight: Tensor
    bias: Tensor | None
    target: Tensor  # [rows]
    ignore_index: int = -100
    scale: float = 1.0
    cap: float | None = None


def reference(*args: Any) -> list[Tensor]:
    a = Arguments(*args)
    scores = F.linear(a.x, a.weight, a.bias) * a.scale
    scores = scores if a.cap is None else a.cap * scores.tanh()
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    largest = scores.detach().amax(1, keepdim=True)
    sums = (scores.detach() - largest).exp().sum(1, keepdim=True)
    losses = F.cross_entropy(scores, a.target, ignore_index=a.ignore_index, reduction="none")
    return [losses, torch.cat([largest, sums], 1)]


def backward_reference(*args: Any) -> list[Tensor]:
    *forward, _, grad, needed = args
    return library.differentiate(reference, forward, needed, [grad])


def check(*args: Any) -> None:
    a = Arguments(*args)
    library.check_operand("x", a.x, a.x, "rows", "hidden")
    linear.check(a.x, a.weight, a.bias)
    library.check_operand("target", a.target, a.x, a.x.shape[0], dtype=torch.int64)
    if a.weight.shape[0] == 0:
        raise ValueError("weight must have at least one row")


def backward_check(*args: Any) -> None:
    *forward, statistics, grad, needed = args
    check(*forward)
    x = forward[0]
    library.check_operand("statistics", statistics, x, x.shape[0], 2, dtype=torch.float32)
    library.check_operand("grad", grad, x, x.shape[0], dtype=torch.float32)
    library.check_needed(needed, forward[:3])


def wanted(args: Sequence[Any]) -> dict[str, Tensor]:
    """Of the backward op's arguments, those whose gradients are its results."""
    named = zip(Arguments._fields, args, args[-1], strict=False)
    return {name: tensor for name, tensor, needed in named if needed}


@torch.library.register_fake(OP, lib=library.LIBRARY)
def _fake(x: Tensor, *rest: Any) -> list[Tensor]:
    check(x, *rest)
    return [x.new_empty((x.shape[0], *last), dtype=torch.float32) for last in ((), (2,))]


@torch.library.register_fake(BACKWARD_OP, lib=library.LIBRARY)
def _backward_fake(*args: Any) -> list[Tensor]:
    backward_check(*args)
    return [tensor.new_empty(tensor.shape) for tensor in wanted(args).values()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.meaning = inputs[4:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    *tensors, statistics = ctx.saved_tensors
    needed = list(ctx.needs_input_grad[:3])
    backward = backward_reference if library.needs_plain_backward(grads[0]) else BACKWARD_OP
    found = backward(*tensors, *ctx.meaning, statistics, grads[0], needed)
    return *library.in_places(found, needed), None, None, None, None


torch.library.register_autograd(OP, _backward, setup_context=_save, lib=library.LIBRARY)
library.forbid_gradient(BACKWARD_OP)
