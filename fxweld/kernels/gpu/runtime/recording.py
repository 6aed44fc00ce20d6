"""Records an op's launches once, so that a later call only fills in its tensors' addresses.

A launch through Triton binds and specialises every argument, and looks its kernel up. For the same
shapes, strides, alignments and scalars, all that gives the same answer. A recording holds no
address, only which tensor each pointer belongs to.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from fxweld import torch_private
from fxweld.kernels.gpu.runtime import triton_private

if TYPE_CHECKING:
    from triton import JITFunction
    from triton.compiler import CompiledKernel

Replay = Callable[[Sequence[int]], None]


class _Launch(NamedTuple):
    kernel: "CompiledKernel | None"  # None under the interpreter
    grid: tuple[int, ...]
    args: list[object]


_launches: ContextVar[list[_Launch] | None] = ContextVar("fxweld_launches", default=None)


class Kernel:
    """Decorates each template that the host launches."""

    def __init__(self, function: "JITFunction") -> None:
        self.function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], /, *args: object, **kwargs: object) -> None:
        compiled = self.function[grid](*args, **kwargs)
        if (launches := _launches.get()) is not None:
            rest = [kwargs[name] for name in self.function.arg_names[len(args) :]]
            launches.append(_Launch(compiled, (*grid, 1, 1)[:3], [*args, *rest]))


def traits_of(addresses: Sequence[int]) -> Hashable:
    """What a launch may depend on: each address's alignment, and which of them are equal."""
    return tuple([each & 15 for each in addresses]), tuple(map(addresses.index, addresses))


def record(
    launch: Callable[[], None], tensors: Sequence[Tensor], scratch: Sequence[Tensor]
) -> Replay | None:
    """Calls `launch`, and returns what repeats it, given the addresses of tensors like these.

    Returns None if it does anything but launch our templates, such as to call cuBLAS. A pointer
    must be one of the tensors' own, or lie in one that is also in `scratch`.
    """
    launches: list[_Launch] = []
    token = _launches.set(launches)
    try:
        with torch_private.OpLog() as log:
            launch()
    finally:
        _launches.reset(token)
    if not all(op.is_view for op, _ in log.calls) or any(e.kernel is None for e in launches):
        return None
    addresses = [tensor.data_ptr() for tensor in tensors]
    spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes) for each in scratch]
    names: dict[str, object] = {}
    strays: list[int] = []

    def spelled(arg: object) -> str:
        if isinstance(arg, Tensor):
            at = arg.data_ptr()
            start = next((span.start for span in spans if at in span), at)
            if start in addresses:
                return f"addresses[{addresses.index(start)}] + {at - start}"
            # An empty view has the address 0.
            strays.extend(filter(None, [at]))
            return "0"
        if isinstance(arg, tuple) and _has_tensors(arg):
            return f"({', '.join(map(spelled, arg))},)"
        names[name := f"constant{len(names)}"] = arg
        return name

    lines = [f"stream = {spelled(triton_private.stream_getter())}()"] if launches else ["pass"]
    for kernel, grid, args in launches:
        run, fixed = triton_private.launcher_of(kernel)
        arguments = *map(str, grid), "stream", *map(spelled, (*fixed, *args))
        lines.append(f"{spelled(run)}({', '.join(arguments)})")
    exec("\n    ".join(["def replay(addresses):", *lines]), names)
    return None if strays else names["replay"]  # type: ignore[return-value]


def _has_tensors(arg: object) -> bool:
    return isinstance(arg, Tensor) or (isinstance(arg, tuple) and any(map(_has_tensors, arg)))
