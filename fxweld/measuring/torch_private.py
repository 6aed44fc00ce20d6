"""Every private torch name that measuring uses. All hold for torch 2.11 to 2.14."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from fxweld import torch_private


def symbols_in(size: int) -> dict[object, int]:
    """The symbols of a size, each with its value in the call that is being traced."""
    if not isinstance(size, torch.SymInt):
        return {}
    shapes = size.node.shape_env
    hints = getattr(shapes, "backed_var_to_val", None) or shapes.var_to_val
    return {each: int(hints.get(each, 2)) for each in sorted(size.node.expr.free_symbols, key=str)}


def printed(size: int, names: Mapping[object, str]) -> str:
    """The size as a Python expression, in which each symbol has its new name."""
    import sympy
    from torch.utils._sympy.printers import PythonPrinter

    if not isinstance(size, torch.SymInt):
        return str(size)
    renamed = {old: sympy.Symbol(name, integer=True, positive=True) for old, name in names.items()}
    return PythonPrinter().doprint(size.node.expr.xreplace(renamed))


@contextlib.contextmanager
def new_symbols(
    hints: Mapping[str, int],
) -> Iterator[tuple[dict[str, int], contextlib.AbstractContextManager]]:
    """Starts a compilation of its own, whose guards reach no other. Yields its fake mode too."""
    from torch._dynamo.source import LocalSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes, symbols = ShapeEnv(), {}
    for name, hint in hints.items():
        source = LocalSource(name)
        symbol = shapes.create_symbol(max(hint, 2), source, DimDynamic.DYNAMIC)
        symbols[name] = shapes.create_symintnode(symbol, hint=max(hint, 2), source=source)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        yield symbols, mode  # type: ignore[misc]


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    from torch._dispatch.python import no_python_dispatcher

    with torch_private.outside_fake_mode(), no_python_dispatcher():
        yield


def first_among_ranks(key: str, own: str) -> str:
    """What the first rank to get here passed. None waits, since they may compile other graphs."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return own
    store = torch.distributed.distributed_c10d._get_default_store()
    return store.compare_set(f"fxweld/{key}", "", own).decode()
