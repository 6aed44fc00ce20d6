"""gated_mlp: down(activation(gate(x)) * up(x)).

Multipliers, offsets and clamps on the gate or the up projection enter as a `Ramp` each.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld import torch_private
from fxweld.ops import library, linear

OP, OUT_OP = library.define(
    "gated_mlp",
    "Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight, "
    "Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, "
    "str activation, float[]? gate_ramp, float[]? up_ramp",
    ("scratch", "hidden", "spare"),
)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class Ramp(NamedTuple):
    """v -> clamp(scale * v + shift, low, high). Any chain of such steps is one ramp."""

    scale: float = 1.0
    shift: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    def affine(self, scale: float, shift: float = 0.0) -> "Ramp":
        low, high = sorted((self.low * scale + shift, self.high * scale + shift))
        return Ramp(self.scale * scale, self.shift * scale + shift, low, high)

    def clamped(self, low: float, high: float) -> "Ramp":
        low, high = (min(max(bound, low), high) for bound in (self.low, self.high))
        return self._replace(low=low, high=high)


class Arguments(NamedTuple):
    """The op's arguments, in its order."""

    x: Tensor
    gate_weight: Tensor
    up_weight: Tensor
    down_weight: Tensor
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: str = "silu"
    gate_ramp: Sequence[float] | None = None
    up_ramp: Sequence[float] | None = None


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, with weights laid out as `torch.nn.Linear`'s.

    The activation is "silu", "gelu" or "gelu_tanh".
    """
    required = {
        "x": x,
        "gate_weight": gate_weight,
        "up_weight": up_weight,
        "down_weight": down_weight,
    }
    biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    library.check_types(required, biases)
    args = (*library.autocast(*required.values(), *biases.values()), activation, None, None)
    check(*args)
    # A custom op would drop tangents, and has no batching rule.
    return reference(*args) if torch_private.in_transform() else OP(*args)


def _ramped(values: Tensor, ramp: Sequence[float] | None) -> Tensor:
    return values if ramp is None else (values * ramp[0] + ramp[1]).clamp(ramp[2], ramp[3])


def _gating(a: Arguments, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[a.activation](_ramped(gate, a.gate_ramp)) * _ramped(up, a.up_ramp)


def _projections(a: Arguments) -> tuple[Tensor, Tensor]:
    return F.linear(a.x, a.gate_weight, a.gate_bias), F.linear(a.x, a.up_weight, a.up_bias)


def reference(*args: Any) -> Tensor:
    a = Arguments(*args)
    return F.linear(_gating(a, *_projections(a)), a.down_weight, a.down_bias)


def check(*args: Any) -> None:
    a = Arguments(*args)
    library.check_activation(a.x)
    library.check_operand("gate_weight", a.gate_weight, a.x, "intermediate", a.x.shape[-1])
    width = a.gate_weight.shape[0]
    library.check_operand("up_weight", a.up_weight, a.x, width, a.x.shape[-1])
    library.check_operand("down_weight", a.down_weight, a.x, "hidden", width)
    library.check_operand("gate_bias", a.gate_bias, a.x, width)
    library.check_operand("up_bias", a.up_bias, a.x, width)
    library.check_operand("down_bias", a.down_bias, a.x, a.down_weight.shape[0])
    if a.activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, not {a.activation!r}")
    for name, ramp in (("gate_ramp", a.gate_ramp), ("up_ramp", a.up_ramp)):
        if ramp is not None and len(ramp) != len(Ramp._fields):
            raise ValueError(f"{name} must be [scale, shift, low, high], not {ramp}")


@torch.library.register_fake(OP, lib=library.LIBRARY)
def _fake(*args: Any) -> Tensor:
    check(*args)
    a = Arguments(*args)
    return a.x.new_empty((*a.x.shape[:-1], a.down_weight.shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.gating = inputs[7:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Recomputes the intermediates in plain torch, so that it can be differentiated in turn."""
    a = Arguments(*ctx.saved_tensors, *ctx.gating)
    x, gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias = ctx.needs_input_grad[:7]
    create_graph = torch.is_grad_enabled()
    with library.without_autocast(grad):
        branches = [t if t.requires_grad else t.requires_grad_() for t in _projections(a)]
        with torch.enable_grad():
            hidden = _gating(a, *branches)
        d_hidden, *d_down = linear.gradients(
            grad, hidden, a.down_weight, (True, down_weight, down_bias)
        )
        d_gate, d_up = torch.autograd.grad(hidden, branches, d_hidden, create_graph=create_graph)
        by_gate = linear.gradients(d_gate, a.x, a.gate_weight, (x, gate_weight, gate_bias))
        by_up = linear.gradients(d_up, a.x, a.up_weight, (x, up_weight, up_bias))
    d_x = None if by_gate[0] is None or by_up[0] is None else by_gate[0] + by_up[0]
    return d_x, by_gate[1], by_up[1], d_down[0], by_gate[2], by_up[2], d_down[1], None, None, None


torch.library.register_autograd(OP, _backward, setup_context=_save, lib=library.LIBRARY)
