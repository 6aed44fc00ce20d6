"""Watches the Python code that a trace runs, for the globals that it reads and for its effects."""

import contextlib
import dis
import os
import sys
import types
from collections.abc import Iterator

from fxweld import collector
from fxweld.engine.environment import Environment
from fxweld.engine.program import UntraceableError
from fxweld.engine.tracing import torch_private

# These packages' versions stand for their code, and their globals are bookkeeping.
_LIBRARIES = (
    *("torch.", "sympy.", "mpmath.", "numpy.", "fxweld.", "packaging.", "huggingface_hub."),
    *("transformers.utils.", "transformers.cache_utils.", "transformers.configuration_utils."),
)
# A program would repeat neither these functions' effects nor their changing results.
_IMPURE = "time", "_random", "numpy.random"
_READ_VARIABLE = type(os.environ).__getitem__.__code__


def _is_library(module: str) -> bool:
    return (
        f"{module}.".startswith(_LIBRARIES) or module.partition(".")[0] in sys.stdlib_module_names
    )


class Reads:
    def __init__(self) -> None:
        self.environment = Environment()
        self.effects: list[str] = []
        self._seen: set[types.CodeType] = set()

    @contextlib.contextmanager
    def watching(self, is_on: bool = True) -> Iterator[None]:
        # A collection runs callbacks and finalizers, which would pass for the model's code.
        with collector.paused() if is_on else contextlib.nullcontext():
            sys.setprofile(self._on_event if is_on else None)
            try:
                yield
            finally:
                sys.setprofile(None)

    def _on_event(self, frame: types.FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code is _READ_VARIABLE:
            if not _is_library(_module_behind(frame, "os", "collections.abc", "_collections_abc")):
                self.environment.add(os.environ, os.fsdecode(frame.f_locals["key"]))
        elif event == "call" and frame.f_code not in self._seen:
            self._seen.add(frame.f_code)
            if not _is_library(frame.f_globals.get("__name__") or ""):
                with torch_private.untraced():
                    self._add_code(frame.f_code, frame.f_globals)
        elif (
            event == "c_call"
            and _is_impure(argument)
            and not _is_library(_module_behind(frame, "random"))
        ):
            self.effects.append(f"it calls `{getattr(argument, '__name__', '')}`")

    def _add_code(self, code: types.CodeType, table: dict[str, object]) -> None:
        if code.co_name == "<module>" or str(table.get("__name__")).startswith("namedtuple_"):
            return
        instructions = list(dis.get_instructions(code))
        for each in instructions:
            if each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                # Raising ends the watch, so the trace must fail even if the caller swallows this.
                self.effects.append(f"`{code.co_name}` writes to the global `{each.argval}`")
                raise UntraceableError(self.effects[-1])
        names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
        # The function's own name covers code that was imported inside another function.
        for name in (code.co_qualname.partition(".")[0], *names):
            self._add_global(table, name, code.co_names, depth=3)

    def _add_global(
        self, table: dict[str, object], name: str, attributes: tuple[str, ...], depth: int
    ) -> None:
        if name not in table:
            return
        self.environment.add(table, name)
        module = table[name]
        if not isinstance(module, types.ModuleType) or not depth:
            return
        if module.__name__.partition(".")[0] not in sys.stdlib_module_names:
            for attribute in attributes:
                self._add_global(vars(module), attribute, attributes, depth - 1)


def _module_behind(frame: types.FrameType, *helpers: str) -> str:
    """Returns the name of the innermost module on the stack that is not one of these."""
    while frame.f_back and frame.f_globals.get("__name__") in helpers:
        frame = frame.f_back
    return frame.f_globals.get("__name__") or ""


def _is_impure(function: object) -> bool:
    owner = getattr(function, "__self__", None)
    if type(owner) is types.ModuleType:
        return function is print or owner.__name__ in _IMPURE
    return any(base.__module__.startswith(_IMPURE) for base in type(owner).__mro__)
