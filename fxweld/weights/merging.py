"""Lets PEFT merge an adapter into a quantized weight, which is then rounded again.

PEFT merges with `weight.data += delta` or `weight.data.copy_(merged)`, and unmerges with `-=`. Any
other code that writes a weight expects an exact result, so only the stack can tell the two apart.
"""

import sys
import traceback
import warnings
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.formats import FORMATS
from fxweld.formats.encodings import ENCODINGS, SCHEMES
from fxweld.operands import Quantized
from fxweld.weights.reading import refuse_write

if TYPE_CHECKING:
    from fxweld.weights.layers import QuantWeight

_GROUP = 32  # of a weight whose own encoding can only be read
_Marks = list[tuple[Tensor, int | None]]
# For each merge of a weight, its parts before and its marks after, so that unmerging is exact.
_earlier: "weakref.WeakKeyDictionary[QuantWeight, list[tuple[Quantized, _Marks]]]" = (
    weakref.WeakKeyDictionary()
)


def is_merging() -> bool:
    """Whether the caller was called by a LoRA layer's `merge` or `unmerge`."""
    frame = sys._getframe(2)
    is_lora = frame.f_globals.get("__name__") == "peft.tuners.lora.layer"
    return is_lora and frame.f_code.co_name in ("merge", "unmerge")


def merge(weight: "QuantWeight", merged: Tensor) -> None:
    if not merged.isfinite().all():
        refuse_write("the merged weight is not finite")
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    before = weight.parts
    _round(weight, merged)
    if "merge_and_unload" not in callers:
        marks = [(part, torch_private.version_of(part)) for part in weight.buffers()]
        _earlier.setdefault(weight, []).append((before, marks))


def unmerge(weight: "QuantWeight", delta: Tensor) -> None:
    earlier = _earlier.get(weight)
    if earlier and _is_as_marked(weight, earlier[-1][1]):
        _set(weight, earlier.pop()[0])
    else:
        _earlier.pop(weight, None)
        _round(weight, weight.dense(torch.float32) - delta)


def _is_as_marked(weight: "QuantWeight", marks: _Marks) -> bool:
    """A load, a move or a cast since the merge would be undone along with it."""
    now = [(id(part), torch_private.version_of(part)) for part in weight.buffers()]
    return now == [(id(part), version) for part, version in marks]


def _round(weight: "QuantWeight", values: Tensor) -> None:
    warnings.warn(
        "fxweld merges into quantized weights by dequantizing them and rounding again, which "
        "loses a part of the adapter. One that is never merged stays exact.",
        stacklevel=1,
    )
    encoding, group = weight.encoding, weight.group
    if not ENCODINGS[encoding].encode or weight.order is not None:
        is_narrow = weight.codes[0].nbytes * 2 <= weight.in_features
        encoding, group = SCHEMES["int4" if is_narrow else "int8"], _GROUP
    matrix = (values.t() if weight.is_transposed else values).detach().to(weight.dtype)
    _set(weight, Quantized(*FORMATS[encoding].pack(matrix, group)))


def _set(weight: "QuantWeight", parts: Quantized) -> None:
    for name, part in parts._asdict().items():
        setattr(weight, name, part)
