"""The test cases of a recurrent layer's step."""

import dataclasses
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxweld.ops import causal_conv, gated_delta, selective_update
from fxweld.proof.matmul_cases import SPLITTING, across_dtypes
from fxweld.proof.op_info import Case, OpInfo, TensorFactory


def _random(make: TensorFactory, *shape: int) -> Tensor:
    return make.matrix(math.prod(shape[:-1]), shape[-1]).unflatten(0, shape[:-1])


class Window(NamedTuple):
    batch: int
    channels: int
    slots: int
    taps: int
    silu: bool = True
    has_gates: bool = False
    layout: str = "plain"


_WINDOWS = (
    Window(1, 64, 4, 4),
    Window(2, 37, 3, 3, False, True, "sliced"),
    Window(3, 20, 3, 4, True, True, "transposed"),
    Window(2, 600, 1, 2, layout="sliced"),
    Window(1, 5, causal_conv.MOST_SLOTS, 9, silu=False),
    Window(2, 256, 4, 2, has_gates=True),
    Window(1, 257, 3, 3, False, layout="transposed"),
    Window(5, 16, 4, 5, layout="sliced"),
    Window(1, 1, 2, 1),
    Window(0, 8, 4, 4),
)


def _convolution(size: Window, make: TensorFactory) -> tuple[object, ...]:
    x, *gates = (make.matrix(size.batch, size.channels)[..., None] for _ in range(3))
    x_gate, gate = gates if size.has_gates else (None, None)
    state, weight = _random(make, *size[:3]), _random(make, size.channels, 1, size.taps)
    return x, x_gate, state, weight, make.bias(size.channels), size.silu, gate


class Heads(NamedTuple):
    batch: int
    key_heads: int
    heads: int
    k: int
    v: int
    is_raw: bool = True  # the op normalizes and activates its operands
    layout: str = "plain"


_HEADS = (
    Heads(1, 2, 2, 128, 128),
    Heads(2, 1, 3, 20, 37, layout="sliced"),
    Heads(3, 2, 4, 9, 16, False, "transposed"),
    Heads(2, 2, 2, 16, 5, False, "sliced"),
    Heads(1, 1, 1, gated_delta.MAX_HEAD_DIM, gated_delta.MAX_HEAD_DIM),
    Heads(1, 2, 4, 96, 48, layout="transposed"),
    Heads(4, 3, 3, 8, 17, is_raw=False),
    Heads(1, 1, 2, 33, 32, layout="sliced"),
    Heads(1, 1, 1, 1, 1),
    Heads(0, 1, 2, 8, 8),
)


def _delta(size: Heads, make: TensorFactory) -> tuple[object, ...]:
    batch, key_heads, heads, k, v = size[:5]
    query, key = (_random(make, batch, key_heads, k) for _ in range(2))
    g, beta = make.matrix(batch, heads, 12.0), make.matrix(batch, heads)
    state = torch.randn(batch, heads, k, v, device=make.device)
    a = gated_delta.Arguments(query, key, _random(make, batch, heads, v), g, beta, state, k**-0.5)
    if not size.is_raw:
        return tuple(a._replace(g=-g.float().abs() / 12))
    log_rate, g_bias = make.matrix(heads, 2).unbind(1)
    return tuple(a._replace(eps=1e-6, sigmoid=True, log_rate=log_rate.float(), g_bias=g_bias))


def _selective(size: Heads, make: TensorFactory) -> tuple[object, ...]:
    batch, groups, heads, width, rows = size[:5]
    x, dt = (_random(make, batch, heads, rows) for _ in range(2))
    b, c = (_random(make, batch, groups, width) for _ in range(2))
    dt = dt[..., :1].abs().expand(x.shape) if size.is_raw else dt.float().abs()
    state = torch.randn(batch, heads, rows, width, device=make.device)
    return x, dt, -make.matrix(heads, 2).float().abs()[:, 0], b, c, state


class _Convolving(nn.Module):
    """Each call starts from the same state. In fp64 it calls the reference."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.weight, self.start = (nn.Parameter(torch.randn(width, 1, 4)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        run = causal_conv.reference if x.dtype == torch.float64 else causal_conv.OP
        state = self.start[:, 0].repeat(len(x), 1, 1)
        return run(x[..., None], None, state, self.weight, None, True, None)[..., 0]


class _Recurring(nn.Module):
    """The same holds for this one."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(width // 16, 16, 16))

    def forward(self, x: Tensor) -> Tensor:
        run = gated_delta.reference if x.dtype == torch.float64 else gated_delta.OP
        heads, rates = x.view(len(x), -1, 16), self.start[:, 0, 0]
        state = self.start.repeat(len(x), 1, 1, 1).to(torch.promote_types(x.dtype, torch.float32))
        keys, gates = self.start[:, 0].expand_as(heads), rates.expand(len(x), -1)
        return run(heads, keys, keys, gates, gates, state, 0.25, 1e-6, True, rates, rates).view(
            len(x), -1
        )


class _Selecting(_Recurring):
    def forward(self, x: Tensor) -> Tensor:
        run = selective_update.reference if x.dtype == torch.float64 else selective_update.OP
        heads = x.view(len(x), -1, 16)
        state = self.start.repeat(len(x), 1, 1, 1).to(torch.promote_types(x.dtype, torch.float32))
        dt, b = (self.start[:, i].expand_as(heads) for i in range(2))
        return run(heads, dt, self.start[:, 0, 0], b, b, state).view(len(x), -1)


CAUSAL_CONV = OpInfo(
    causal_conv.OP,
    causal_conv.reference,
    _convolution,
    functools.partial(across_dtypes, _WINDOWS),
    lambda target: (Case(size, torch.bfloat16) for size in (*_WINDOWS[:2], _WINDOWS[4])),
    SPLITTING,
    _Convolving,
    stock_kernels=6,
)
GATED_DELTA = OpInfo(
    gated_delta.OP,
    gated_delta.reference,
    _delta,
    functools.partial(across_dtypes, _HEADS),
    lambda target: (Case(size, torch.bfloat16) for size in (*_HEADS[:3], _HEADS[4])),
    SPLITTING,
    _Recurring,
    stock_kernels=6,
)
SELECTIVE_UPDATE = dataclasses.replace(
    GATED_DELTA,
    op=selective_update.OP,
    reference=selective_update.reference,
    arguments=_selective,
    layer=_Selecting,
)
