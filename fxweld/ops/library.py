"""What all ops share: their namespace, how they are defined, and helpers for autograd."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.checks import DEVICE_TYPES, DTYPES
from fxweld.torch_private import OpOverload

LIBRARY = torch.library.Library("fxweld", "DEF")

_Arguments = TypeVar("_Arguments")


class Context(Protocol):
    """What autograd passes from an op's `setup_context` to its backward."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]
    constants: Sequence[Any]  # our own attribute, for the arguments that are not tensors

    def save_for_backward(self, *tensors: object) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def define(
    name: str,
    inputs: str,
    scratch: Sequence[str],
    settings: tuple[str, ...] = ("int band",),
    several: bool = False,
    returns: str | None = None,
    overload: str = "",
) -> tuple[OpOverload, OpOverload]:
    """Defines a functional op and its out variant, which writes only to the buffers it is given.

    An out variant with the argument `band` (the plan's `max_rows`) takes x as a matrix, and falls
    back to ATen's matmul if it has more rows than that.
    With `several`, the result and `out` are lists.
    """
    brackets = "[]" if several else ""
    buffers = [f"Tensor({chr(ord('a') + i)}!) {each}" for i, each in enumerate(scratch)]
    buffers.append(f"Tensor(z!){brackets} out")
    suffix = f".{overload}" if overload else ""
    LIBRARY.define(f"{name}{suffix}({inputs}) -> {returns or 'Tensor' + brackets}")
    LIBRARY.define(f"{name}_out{suffix}({', '.join((inputs, *buffers, *settings))}) -> ()")
    packets = (getattr(torch.ops.fxweld, each) for each in (name, f"{name}_out"))
    op, out_op = (getattr(packet, overload or "default") for packet in packets)
    torch.library.register_fake(out_op, lambda *args: None, lib=LIBRARY)
    return op, out_op


def register_fake(
    op: OpOverload, read: Callable[..., _Arguments], fake: Callable[[_Arguments], object]
) -> None:
    """Registers a fake kernel that takes the op's arguments as `read` collects them."""
    torch.library.register_fake(
        op, lambda *args, **kwargs: fake(read(*args, **kwargs)), lib=LIBRARY
    )


def overload_for(op: OpOverload, args: Sequence[object]) -> OpOverload:
    """The op, or its `Tensor` overload if these arguments have a tensor where it takes a float."""
    pairs = zip(torch_private.schema_arguments(op), args, strict=False)
    in_tensors = any(isinstance(arg, Tensor) and "float" in str(f.type) for f, arg in pairs)
    return op.overloadpacket.Tensor if in_tensors else op


def autocast(x: Tensor, *others: Tensor | None) -> list[Any]:
    """Makes the casts that autocast makes for `torch.nn.functional.linear`."""
    device_type = x.device.type
    if device_type not in DEVICE_TYPES or not torch.is_autocast_enabled(device_type):
        return [x, *others]
    dtype = torch.get_autocast_dtype(device_type)
    return [t.to(dtype) if t is not None and t.dtype in DTYPES else t for t in (x, *others)]


def without_autocast(like: Tensor) -> torch.autocast:
    """A backward runs in the dtypes of its forward, wherever it is called from."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


def check_needed(needed: Sequence[bool], tensors: Sequence[object]) -> None:
    pairs = zip(needed, tensors, strict=False)
    if len(needed) != len(tensors) or any(need and tensor is None for need, tensor in pairs):
        raise ValueError(f"needed must have {len(tensors)} flags, and none for an absent argument")


def save_arguments(ctx: Context, args: Sequence[object]) -> None:
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in args))
    ctx.constants = [None if isinstance(each, Tensor) else each for each in args]


def saved_arguments(ctx: Context) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return [constant if tensor is None else tensor for tensor, constant in pairs]


def needs_plain_backward(*grads: Tensor) -> bool:
    """Whether this backward is itself differentiated or batched, which no kernel supports."""
    batched = any(map(torch_private.is_batched, grads))
    return torch.is_grad_enabled() or batched or torch_private.in_transform()


def differentiate(
    forward: Callable[..., Sequence[Tensor]],
    args: Sequence[Any],
    needed: Sequence[bool],
    grads: Sequence[Tensor],
) -> list[Tensor]:
    """Finds the needed gradients by running `forward` again. They are differentiable too."""
    create_graph, args = torch.is_grad_enabled(), list(args)
    places = [place for place, need in enumerate(needed) if need]
    with without_autocast(grads[0]), torch.enable_grad():
        for place in places:
            # With views, a tensor that is passed twice gets each part of its gradient once.
            t = args[place]
            linked = create_graph and t.requires_grad
            args[place] = t.view_as(t) if linked else t.detach().requires_grad_()
        pairs = zip(forward(*args), grads, strict=False)
        results, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        inputs = [args[place] for place in places]
        return list(torch.autograd.grad(results, inputs, seeds, create_graph=create_graph))


def in_places(found: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if need else None for need in needed]


def register_autograd(
    op: OpOverload, save: Callable[..., None], backward: Callable[..., object]
) -> None:
    torch.library.register_autograd(op, backward, setup_context=save, lib=LIBRARY)


def forbid_gradient(op: OpOverload) -> None:
    def backward(ctx: Context, grad: object) -> None:
        raise RuntimeError(f"{op.name()} has no gradient")

    torch.library.register_autograd(op, backward, lib=LIBRARY)
