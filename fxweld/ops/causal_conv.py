"""causal_conv: one token of a short depthwise convolution, whose earlier tokens are in a state.

    window = cat(state, x * x_gate)          the state becomes the window without its first column
    y = activation(window's last columns . weight + bias) * gate

It is for inference.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.ops import library

OP, OUT_OP = library.define(
    "causal_conv",
    "Tensor x, Tensor? x_gate, Tensor(s!) state, Tensor weight, Tensor? bias, bool silu, "
    "Tensor? gate",
    scratch=(),
    settings=(),
)
# The GPU's kernel unrolls its loop over the slots.
MOST_SLOTS = 16


class Arguments(NamedTuple):
    """The op's arguments, in its order."""

    x: Tensor  # [batch, channels, 1], like the gates and the result
    x_gate: Tensor | None
    state: Tensor  # [batch, channels, slots]
    weight: Tensor  # [channels, 1, taps], with at most slots + 1 taps
    bias: Tensor | None = None
    silu: bool = False
    gate: Tensor | None = None


def reference(*args: object) -> Tensor:
    a = Arguments._make(args)
    window = torch.cat((a.state, a.x if a.x_gate is None else a.x * a.x_gate), 2)
    a.state.copy_(window[..., 1:])
    y = (window[..., -a.weight.shape[2] :] * a.weight[:, 0]).sum(2, keepdim=True)
    y = y if a.bias is None else y + a.bias[:, None]
    y = F.silu(y) if a.silu else y
    return y if a.gate is None else y * a.gate


def check(a: Arguments) -> None:
    check_activation(a.x)
    check_operand("x", a.x, a.x, "batch", "channels", 1)
    batch, channels, _ = a.x.shape
    check_operand("x_gate", a.x_gate, a.x, *a.x.shape)
    check_operand("gate", a.gate, a.x, *a.x.shape)
    check_operand("state", a.state, a.x, batch, channels, "slots")
    check_operand("weight", a.weight, a.x, channels, 1, "taps")
    check_operand("bias", a.bias, a.x, channels)
    if not (0 < a.state.shape[2] <= MOST_SLOTS and 0 < a.weight.shape[2] <= a.state.shape[2] + 1):
        raise ValueError(f"state must have 1 to {MOST_SLOTS} slots, and all but one of the taps")


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.x.new_empty(a.x.shape)


library.register_fake(OP, Arguments, _fake)
