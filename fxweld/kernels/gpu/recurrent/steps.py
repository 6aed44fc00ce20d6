"""Launches a recurrent layer's step. The arguments after `out` are those of the op."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.recurrent import templates
from fxweld.kernels.gpu.runtime.launching import strided

# A program has so many channels of a convolution, or columns or rows of a state.
_CHANNELS, _COLUMNS = 256, 16


def causal_conv(
    out: Tensor,
    x: Tensor,
    x_gate: Tensor | None,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    gate: Tensor | None,
) -> None:
    batch, channels, slots = state.shape
    if out.numel():
        templates.causal_conv[batch, cdiv(channels, _CHANNELS)](
            *map(strided, (x, x_gate, state, weight, bias, gate)),
            *(out, channels, slots, weight.shape[2], silu, _CHANNELS),
        )


def gated_delta(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    scale: float,
    eps: float | None,
    sigmoid: bool,
    log_rate: Tensor | None,
    g_bias: Tensor | None,
) -> None:
    batch, heads, k, v = state.shape
    if out.numel():
        templates.gated_delta[batch * heads, cdiv(v, _COLUMNS)](
            *map(strided, (query, key, value, g, beta, log_rate, g_bias)),
            *(state, out, float(scale), None if eps is None else float(eps), sigmoid),
            *(heads, heads // key.shape[1], k, v, next_power_of_2(k), _COLUMNS),
        )


def selective_update(
    out: Tensor, x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, state: Tensor
) -> None:
    batch, heads, rows, width = state.shape
    if out.numel():
        templates.selective_update[batch * heads, cdiv(rows, _COLUMNS)](
            *map(strided, (x, dt, rate, b, c)),
            *(state, out, heads, heads // b.shape[1], rows, width),
            *(_COLUMNS, next_power_of_2(width)),
        )
