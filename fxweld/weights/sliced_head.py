"""Gives TRL's chunked loss a quantized head that it can slice, with no dense copy of the whole.

That loss saves the head's weight for backward, so there it must be a true tensor.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxweld import torch_private
from fxweld.formats import dequantize
from fxweld.formats.quantized import select_rows
from fxweld.weights.reading import ReadsAsTensor

if TYPE_CHECKING:
    from fxweld.weights.layers import QuantWeight


class _Rows(Tensor):
    """A slice of its rows dequantizes only those. Any other read dequantizes them all."""

    source: "QuantWeight"

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is Tensor.__getitem__ and isinstance(args[1], slice):
            weight = args[0].source
            rows = select_rows(weight.parts, lambda table: table[args[1]])
            return dequantize(rows, weight.in_features, weight.dtype)
        with torch_private.as_plain_tensors():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: torch_private.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        given = (each.source if isinstance(each, cls) else each for each in args)
        return op(*given, **(kwargs or {}))


class OutputEmbeddings:
    """Replaces a model's `get_output_embeddings`. Only TRL's forward gets the stand-in."""

    def __init__(self, owner: nn.Module) -> None:
        # A cycle would keep the weights in memory after the model is dropped.
        self.owner = weakref.ref(owner)

    def __call__(self) -> object:
        owner: Any = self.owner()
        head = type(owner).get_output_embeddings(owner)
        weight: Any = getattr(head, "weight", None)
        if torch.compiler.is_compiling() or not isinstance(weight, ReadsAsTensor):
            return head
        frame = sys._getframe(1)
        is_trls = str(frame.f_globals.get("__name__")).startswith("trl.")
        if not (is_trls and frame.f_code.co_name.endswith("forward") and "weight" in head._modules):
            return head
        like = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        rows = torch_private.without_values(_Rows, like, weight.device)
        rows.source = head.weight
        stand_in = nn.Module()
        vars(stand_in).update(weight=rows, bias=head.bias)
        return stand_in

    def __reduce__(self) -> tuple[type, tuple[nn.Module | None]]:
        return type(self), (self.owner(),)
