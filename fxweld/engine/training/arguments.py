"""Splits the arguments of a layer's call into a signature and sizes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fxweld.engine import kv_cache
from fxweld.engine.program import INDEX, NUMBER, UntraceableError
from fxweld.engine.signature import (
    CONSTANTS,
    Call,
    Constant,
    EmptyCache,
    Items,
    Number,
    Signature,
    TensorSpec,
    autocast_state,
)


def read(
    arguments: Mapping[str, object],
    index: int,
    gradients: tuple[bool, ...] | None,
    broadcasts: bool,
) -> Call:
    """With one sequence, a first axis of 1 may be the batch or not. `broadcasts` says it is not."""
    first = next(iter(arguments.values()), None)
    if not isinstance(first, Tensor) or first.dim() != 3 or not first.numel():
        raise UntraceableError("its first argument is not [batch, tokens, hidden]")
    batch, tokens = first.shape[:2]
    sizes, tensors = {"batch": batch, "tokens": tokens, "past": 0, INDEX: index}, list[Tensor]()

    def axes_of(tensor: Tensor) -> tuple[int | str, ...]:
        """A wrong guess costs another trace, and never a wrong result."""
        axes: list[int | str] = list(tensor.shape)
        is_mask = tensor.dim() == 4
        if tensor.dim() == 1 and len(tensor) != tokens:
            sizes[f"length_{len(tensors)}"] = len(tensor)
            return (f"length_{len(tensors)}",)
        last = tensor.dim() - 1
        for axis in (2, 3) if is_mask else [1] if tensor.is_floating_point() else [last]:
            if 0 <= axis <= last and axes[axis] == tokens:
                axes[axis] = "tokens"
        if axes[:1] == [batch] and (batch > 1 or tensor is first or is_mask or not broadcasts):
            axes[0] = "batch"
        return tuple(axes)

    def spec(name: str, argument: object) -> object:
        if type(argument) is int:
            sizes[own := f"{NUMBER}{len(sizes)}"] = argument
            return Number(own)
        if isinstance(argument, CONSTANTS):
            return Constant(type(argument), argument)
        if type(argument) is tuple:
            return Items(tuple(spec(name, each) for each in argument))
        if kv_cache.is_cache(argument):
            if not kv_cache.is_empty_from(argument, index):
                raise UntraceableError("its cache already holds tokens, or recurrent states")
            return EmptyCache()
        if type(argument) is not Tensor or argument.layout != torch.strided:
            raise UntraceableError(f"its argument `{name}` is a {type(argument).__name__}")
        # The first layer's input may need none, and still shares the others' program.
        trains = gradients is not None and (argument.requires_grad or argument is first)
        axes = axes_of(argument)
        tensors.append(argument.contiguous())
        return TensorSpec(len(tensors) - 1, argument.dtype, argument.device, axes, trains)

    specs = tuple((name, spec(name, arguments[name])) for name in sorted(arguments))
    return Call(Signature(specs, False, autocast_state(), gradients), tensors, sizes, None)
