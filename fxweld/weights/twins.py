"""Each prepacked weight's shuffled twin, and the check that keeps it fresh."""

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.formats.layouts import PACKED_DTYPE, layout_for

# Rows that are shuffled at once, which bounds the temporary memory. Whole fragments of any layout.
_SLAB_ROWS = 2048


@dataclass
class _Twin:
    packed: Tensor
    # The storage itself, because a new one may come to lie at a freed one's address.
    storage: Callable[[], object] = lambda: None
    stamp: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the weight has no twin, and loads under `weights_only`.
        return OrderedDict, ()


# The weight holds its twin, since torch refuses to swap a tensor that has a weak reference.
_ATTRIBUTE = "_fxweld_twin"
_packing = threading.Lock()


def _held_by(weight: Tensor) -> _Twin | None:
    return vars(weight).get(_ATTRIBUTE) or None


def _stamp(weight: Tensor) -> tuple[Any, ...]:
    version = torch_private.version_of(weight)
    return version, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def twin_of(weight: Tensor) -> Tensor:
    """The weight's twin, repacked first if the weight has visibly changed."""
    twin = _held_by(weight)
    if twin and twin.storage() is weight.untyped_storage() and twin.stamp == _stamp(weight):
        return twin.packed
    return repack(weight)


def repack(weight: Tensor) -> Tensor:
    """Shuffles on the CPU. The twin keeps its address unless its device or shape must change."""
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("A prepacked weight has changed: call fxweld.refresh before capturing.")
    layout = layout_for(weight)
    shape = layout.packed_shape(weight)
    # A twin made in inference mode could not be refreshed outside it.
    with _packing, torch.inference_mode(False):
        twin = _held_by(weight)
        if twin is None or (twin.packed.shape, twin.packed.device) != (shape, weight.device):
            twin = vars(weight)[_ATTRIBUTE] = _Twin(
                torch.empty(shape, dtype=PACKED_DTYPE, device=weight.device)
            )
        twin.stamp = ()
        words = twin.packed.view(torch.int16).split(_SLAB_ROWS // layout.rows)
        for slab, destination in zip(weight.detach().split(_SLAB_ROWS), words, strict=True):
            destination.copy_(layout.pack(slab.cpu()).view(torch.int16))
        twin.storage, twin.stamp = weakref.ref(weight.untyped_storage()), _stamp(weight)
    return twin.packed


@contextlib.contextmanager
def changing(layer: Any) -> Iterator[None]:
    """Around what may write to a layer's weight unseen, convert it, or put another in its place."""
    twin, kind = vars(layer.weight).pop(_ATTRIBUTE, None), (layer.weight.device, layer.weight.dtype)
    try:
        yield
    finally:
        # After a conversion it is dropped, or it would hold on to the old device's memory.
        if twin and kind == (layer.weight.device, layer.weight.dtype):
            twin.stamp = ()
            vars(layer.weight).setdefault(_ATTRIBUTE, twin)


def supplying(compiled: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    """Appends, at each call, the fresh twins of the weights at these positions.

    They are looked up by the weights that the call brings, since one graph may serve many models.
    """
    if not positions:
        return compiled
    return lambda *args: compiled(*args, *(twin_of(args[position]) for position in positions))
