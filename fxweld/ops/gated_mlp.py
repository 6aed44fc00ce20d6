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

from fxweld.checks import check_activation, check_operand
from fxweld.ops import library

GATING = "str activation, float[]? gate_ramp, float[]? up_ramp"
OP, OUT_OP = library.define(
    "gated_mlp",
    "Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight, "
    f"Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, {GATING}",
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


def _ramped(values: Tensor, ramp: Sequence[float] | None) -> Tensor:
    return values if ramp is None else (values * ramp[0] + ramp[1]).clamp(ramp[2], ramp[3])


def gating(a: Any, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[a.activation](_ramped(gate, a.gate_ramp)) * _ramped(up, a.up_ramp)


def reference(*args: Any) -> Tensor:
    a = Arguments(*args)
    gate, up = F.linear(a.x, a.gate_weight, a.gate_bias), F.linear(a.x, a.up_weight, a.up_bias)
    return F.linear(gating(a, gate, up), a.down_weight, a.down_bias)


def check(*args: Any) -> None:
    a = Arguments(*args)
    check_activation(a.x)
    check_operand("gate_weight", a.gate_weight, a.x, "intermediate", a.x.shape[-1])
    width = a.gate_weight.shape[0]
    check_operand("up_weight", a.up_weight, a.x, width, a.x.shape[-1])
    check_operand("down_weight", a.down_weight, a.x, "hidden", width)
    check_operand("gate_bias", a.gate_bias, a.x, width)
    check_operand("up_bias", a.up_bias, a.x, width)
    check_operand("down_bias", a.down_bias, a.x, a.down_weight.shape[0])
    check_gating(a)


def check_gating(a: Any) -> None:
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
