"""The activations of fxweld/activations.py. A name that is missing here fails to build."""

import triton
import triton.language as tl


@triton.jit
def activate(v: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation of v, and its derivative, which the compiler drops where it is unused."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(v)
        value, derivative = v * share, share + v * (share * (1.0 - share))
    elif ACTIVATION == "gelu":
        share = 0.5 * (1.0 + tl.erf(v * 0.7071067811865476))
        value, derivative = v * share, share + v * (0.3989422804014327 * tl.exp(-0.5 * v * v))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(t)) / 2 is sigmoid(2t)
        share = tl.sigmoid(1.5957691216057308 * (v + 0.044715 * v * v * v))
        slope = share * (1.0 - share) * 1.5957691216057308 * (1.0 + 0.134145 * v * v)
        value, derivative = v * share, share + v * slope
    elif ACTIVATION == "relu2":
        positive = tl.where(v < 0.0, 0.0, v)  # This keeps a NaN, as eager's ReLU does.
        value, derivative = positive * positive, 2.0 * positive
    else:
        tl.static_assert(False, "there is no kernel for this activation")
    return value, derivative


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for what 1 + e loses of a small e."""
    e = tl.exp(tl.minimum(x, 20.0))
    kept = (1.0 + e) - 1.0
    logarithm = tl.where(kept == 0.0, e, tl.log(1.0 + e) * e / tl.where(kept == 0.0, 1.0, kept))
    return tl.where(x <= 20.0, logarithm, x)
