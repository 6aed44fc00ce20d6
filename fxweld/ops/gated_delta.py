"""gated_delta: one token of Gated DeltaNet's recurrence, which updates its state in place.

    q, k = each * rsqrt(sum(each ** 2) + eps)             if there is an eps
    g = -exp(log_rate) * softplus(g + g_bias)             if there is a log_rate
    beta = sigmoid(beta)                                  if `sigmoid`
    state *= exp(g)
    state += outer(k, beta * (v - k @ state))
    y = scale * q @ state

Value head h reads the query and key of head h // group. All arithmetic is in fp32, and the result
has the query's dtype. It is for inference.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.ops import library

OP, OUT_OP = library.define(
    "gated_delta",
    "Tensor query, Tensor key, Tensor value, Tensor g, Tensor beta, Tensor(s!) state, float scale, "
    "float? eps, bool sigmoid, Tensor? log_rate, Tensor? g_bias",
    scratch=(),
    settings=(),
)
# On a CPU, this takes a prompt. Its operands and its result have their tokens as a second axis.
library.LIBRARY.define(
    "gated_delta_scan_out(Tensor query, Tensor key, Tensor value, Tensor g, Tensor beta, "
    "Tensor(s!) state, float scale, float? eps, Tensor(z!) out) -> ()"
)
SCAN_OUT_OP = torch.ops.fxweld.gated_delta_scan_out.default
# The GPU's tile holds all of a state's rows.
MAX_HEAD_DIM = 256


class Arguments(NamedTuple):
    """The op's arguments, in its order. Those from `g` on may be float32."""

    query: Tensor  # [batch, key heads, K], like the key
    key: Tensor
    value: Tensor  # [batch, heads, V], like the result
    g: Tensor  # [batch, heads], like beta
    beta: Tensor
    state: Tensor  # [batch, heads, K, V], float32 and contiguous
    scale: float = 1.0
    eps: float | None = None
    sigmoid: bool = False
    log_rate: Tensor | None = None  # [heads], like g_bias
    g_bias: Tensor | None = None


def reference(*args: object) -> Tensor:
    a = Arguments._make(args)
    q, k, v, g, beta = (each.to(a.state.dtype) for each in a[:5])
    if a.eps is not None:
        q, k = (x * torch.rsqrt((x * x).sum(2, keepdim=True) + a.eps) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    if a.log_rate is not None and a.g_bias is not None:
        g = -a.log_rate.to(g.dtype).exp() * F.softplus(g + a.g_bias)
    decayed = a.state * g.exp()[..., None, None]
    delta = (v - (decayed * k).sum(2)) * (beta.sigmoid() if a.sigmoid else beta)[..., None]
    a.state.copy_(decayed + k * delta[:, :, None])
    return (a.state * (q * a.scale)).sum(2).to(a.query.dtype)


def check(a: Arguments) -> None:
    check_activation(a.query, "query")

    def operand(name: str, *shape: int | str, may_be_wide: bool = False) -> None:
        given = getattr(a, name)
        is_wide = may_be_wide and given is not None and given.dtype == torch.float32
        dtype = torch.float32 if is_wide or name == "state" else None
        check_operand(name, given, a.query, *shape, beside="query", dtype=dtype)

    operand("query", "batch", "heads", "K")
    batch, key_heads, k = a.query.shape
    operand("key", batch, key_heads, k)
    operand("value", batch, "heads", "V")
    _, heads, v = a.value.shape
    operand("state", batch, heads, k, v)
    for name in ("g", "beta"):
        operand(name, batch, heads, may_be_wide=True)
    for name in ("log_rate", "g_bias"):
        operand(name, heads, may_be_wide=True)
    if (a.log_rate is None) != (a.g_bias is None):
        raise ValueError("log_rate and g_bias must be given together")
    if not key_heads or heads % key_heads or not (0 < k <= MAX_HEAD_DIM and v <= MAX_HEAD_DIM):
        raise ValueError(f"key's heads must divide value's, and be at most {MAX_HEAD_DIM} wide")
    if not a.state.is_contiguous():
        raise ValueError("state must be contiguous")


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.value.new_empty(a.value.shape)


library.register_fake(OP, Arguments, _fake)
