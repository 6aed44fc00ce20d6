"""Runs an eager model's projections and attention on our kernels, with no compiling.

Where a processor lacks bf16, ATen's kernels would take most of calibration's time.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxweld.checks import DTYPES
from fxweld.ops.attention import MAX_HEAD_DIM, MAX_VALUE_DIM, attention
from fxweld.ops.linear import linear


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    dtype = tensors[0].dtype
    return dtype in DTYPES and all(
        type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype == dtype for t in tensors
    )


class OurKernels(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        named = dict(kwargs or {})
        if function is F.linear and not named and _are_plain(args[:2]) and args[1].dim() == 2:
            return linear(*args)
        is_attention = function is F.scaled_dot_product_attention and len(args) == 3
        if is_attention and _are_plain(args) and not named.get("dropout_p"):
            mask, (query, key, value) = named.get("attn_mask"), args
            fits = query.shape[-1] <= MAX_HEAD_DIM and value.shape[-1] <= MAX_VALUE_DIM
            if fits and (mask is None or mask.dtype in (torch.bool, query.dtype)):
                settings = {key: named[key] for key in ("is_causal", "scale") if key in named}
                return attention(query, key, value, mask, **settings)
        return function(*args, **named)
