"""Keeps a packed copy of each prepacked weight, and repacks it when the weight changes."""

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from fxweld import torch_private
from fxweld.formats.layouts import PACKED_DTYPE, layout_for

# Packing this many rows at a time bounds the temporary memory. Every layout's tile divides it.
_CHUNK_ROWS = 2048
_Result = TypeVar("_Result")


@dataclass
class _PackedCopy:
    packed: Tensor
    # This refers to the storage itself, because a new one may reuse a freed one's address.
    storage: Callable[[], object] = lambda: None
    stamp: tuple[object, ...] = ()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy or a pickle of the weight has no packed copy, and loads under `weights_only`.
        return OrderedDict, ()


# The weight holds its packed copy, since torch cannot swap a tensor that is weakly referenced.
_ATTRIBUTE = "_fxweld_packed_copy"
_packing = threading.Lock()


def _held_by(weight: Tensor) -> _PackedCopy | None:
    return vars(weight).get(_ATTRIBUTE) or None


def _stamp(weight: Tensor) -> tuple[object, ...]:
    version = torch_private.version_of(weight)
    return version, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def packed_copy_of(weight: Tensor) -> Tensor:
    """Returns the weight's packed copy, after repacking it if the weight has visibly changed."""
    held = _held_by(weight)
    if held and held.storage() is weight.untyped_storage() and held.stamp == _stamp(weight):
        return held.packed
    return repack(weight)


def repack(weight: Tensor) -> Tensor:
    """Packs on the CPU. The copy keeps its address unless its device or shape must change."""
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("A prepacked weight has changed: call fxweld.refresh before capturing.")
    layout = layout_for(weight)
    shape = layout.packed_shape(weight)
    # A copy made in inference mode could not be refreshed outside it.
    with _packing, torch.inference_mode(False):
        held = _held_by(weight)
        if held is None or (held.packed.shape, held.packed.device) != (shape, weight.device):
            held = vars(weight)[_ATTRIBUTE] = _PackedCopy(
                torch.empty(shape, dtype=PACKED_DTYPE, device=weight.device)
            )
        held.stamp = ()
        words = held.packed.view(torch.int16).split(_CHUNK_ROWS // layout.rows)
        for chunk, destination in zip(weight.detach().split(_CHUNK_ROWS), words, strict=True):
            destination.copy_(layout.pack(chunk.cpu()).view(torch.int16))
        held.storage, held.stamp = weakref.ref(weight.untyped_storage()), _stamp(weight)
    return held.packed


@contextlib.contextmanager
def changing(layer: nn.Linear) -> Iterator[None]:
    """Wraps code that may write to a layer's weight unseen, convert it, or replace it."""
    held, kind = vars(layer.weight).pop(_ATTRIBUTE, None), (layer.weight.device, layer.weight.dtype)
    try:
        yield
    finally:
        # After a conversion it is dropped, or it would hold on to the old device's memory.
        if held and kind == (layer.weight.device, layer.weight.dtype):
            held.stamp = ()
            vars(layer.weight).setdefault(_ATTRIBUTE, held)


def supplying(compiled: Callable[..., _Result], positions: Sequence[int]) -> Callable[..., _Result]:
    """Appends to each call the up-to-date packed copies of the weights at these positions.

    They are looked up by the weights that the call brings, since one graph may serve many models.
    """
    if not positions:
        return compiled
    return lambda *args: compiled(
        *args, *(packed_copy_of(args[position]) for position in positions)
    )
