"""packed_linear: linear, streaming a pre-shuffled twin of the weight inside the band.

It is for inference, and only the backend emits it.
"""

import torch
from torch import Tensor

from fxweld.formats.layouts import PACKED_DTYPE, layout_for
from fxweld.ops import library, linear

OP, OUT_OP = library.define(
    "packed_linear",
    "Tensor x, Tensor packed, Tensor weight, Tensor? bias",
    ("shuffled", "partials"),
)


def reference(x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear.reference(x, weight, bias)


def check(x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    linear.check(x, weight, bias)
    layout = layout_for(weight)
    expected = PACKED_DTYPE, layout.packed_shape(weight), x.device, True
    if (packed.dtype, packed.shape, packed.device, packed.is_contiguous()) != expected:
        raise ValueError(f"packed must be the weight's twin in the {layout.name} layout")


@torch.library.register_fake(OP, lib=library.LIBRARY)
def _fake(x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check(x, packed, weight, bias)
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


library.forbid_gradient(OP)
