"""Runs a recurrent layer's scan over a prompt. tracing/scans.py records these steps.

transformers keeps Gated DeltaNet's scan behind a name, with a fixed meaning, so that a package's
kernel can take its place. On a CPU ours does, if it gives the function's own results on a sample.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxweld.checks import DTYPES
from fxweld.engine.program import mapped
from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime import targets
from fxweld.ops import gated_delta

DELTA_RULE = "torch_chunk_gated_delta_rule"
_L2_EPS = 1e-6


def call_scan(module: str, name: str, /, *args: object, **kwargs: object) -> object:
    """Calls the model's own function."""
    result = getattr(sys.modules[module], name)(*args, **kwargs)
    return mapped(lambda each: each.contiguous() if isinstance(each, Tensor) else each, result)


def call_delta_rule(module: str, name: str, /, *args: Tensor, **kwargs: Any) -> object:
    function = getattr(sys.modules[module], name)
    own = {k: v for k, v in kwargs.items() if k in inspect.signature(_delta_rule).parameters}
    others = {k for k, v in kwargs.items() if k not in own and v is not None}
    tensors = [each for each in (*args, *own.values()) if isinstance(each, Tensor)]
    fits = (
        len(args) == 3
        and own.keys() >= {"g", "beta"}
        and others.isdisjoint(inspect.signature(function).parameters)
        and all(
            t.is_cpu and t.numel() and t.dtype in (args[0].dtype, torch.float32) for t in tensors
        )
        and args[0].dtype == args[1].dtype == args[2].dtype in DTYPES
        and max(each.shape[3] for each in args) <= gated_delta.MAX_HEAD_DIM
        and not targets.target_of(args[0].device)
    )
    if fits and _agrees(function):
        return _delta_rule(*args[:3], **own)
    return call_scan(module, name, *args, **kwargs)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    cpu.load(cpu.RECURRENT)
    (batch, _, heads, width), rows = value.shape, key.shape[3]
    state = value.new_zeros(batch, heads, rows, width, dtype=torch.float32)
    if initial_state is not None:
        state.copy_(initial_state)
    out, eps = value.new_empty(value.shape), _L2_EPS if use_qk_l2norm_in_kernel else None
    gated_delta.SCAN_OUT_OP(query, key, value, g, beta, state, rows**-0.5, eps, out)
    return out, state if output_final_state else None


@functools.cache
def _agrees(function: Callable[..., object]) -> bool:
    """The sample has more than one chunk, and heads so short that a norm's eps matters."""
    seeded = torch.Generator().manual_seed(0)
    make = functools.partial(torch.rand, generator=seeded, dtype=torch.float32, device="cpu")
    heads = [make(2, 70, 2, 4) * make(2, 70, 2, 1) ** 4 for _ in range(3)]
    given: dict[str, Any] = {
        "g": -make(2, 70, 2) / 9,
        "beta": make(2, 70, 2),
        "output_final_state": True,
    }
    both: tuple[Callable[..., object], ...] = _delta_rule, function
    for more in ({}, {"initial_state": make(2, 2, 4, 4), "use_qk_l2norm_in_kernel": True}):
        found, expected = (each(*heads, **given, **more) for each in both)
        pairs = zip(found, expected, strict=True)  # type: ignore[call-overload]
        if not all(torch.allclose(own, other, rtol=1e-4, atol=1e-5) for own, other in pairs):
            return False
    return True
