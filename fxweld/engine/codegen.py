"""Turns steps into one straight Python function, which frees each result after its last use."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch

from fxweld.engine.program import Function, Name, Size, Sizes, Step, last_reads, leaves

# sympy's printer names these modules.
_MODULES = {"math": math, "torch": torch}


@functools.cache
def evaluator(expression: str) -> Callable[[Sizes], int]:
    return functools.partial(eval, compile(expression, "<fxweld sizes>", "eval"), _MODULES)


def function_of(
    steps: Sequence[Step],
    given: Sequence[Name],
    constants: Mapping[Name, object],
    outputs: Sequence[Name | Size],
) -> Function:
    """The function takes the tensors of `given`, in that order, and the symbols' values."""
    namespace: dict[str, object] = {name.text: value for name, value in constants.items()}

    def spelled(arg: object) -> str:
        if isinstance(arg, Name | Size):
            return arg.text
        if isinstance(arg, list | tuple):
            inner = "".join(f"{spelled(each)}," for each in arg)
            return f"[{inner}]" if isinstance(arg, list) else f"({inner})"
        if isinstance(arg, slice) and any(isinstance(each, Name | Size) for each in leaves(arg)):
            return f"slice{spelled((arg.start, arg.stop, arg.step))}"
        if arg is None or type(arg) in (bool, int):
            return repr(arg)
        namespace[f"c{id(arg)}"] = arg
        return f"c{id(arg)}"

    sizes = (each for each in leaves([steps, outputs]) if isinstance(each, Size))
    names = {name for size in set(sizes) for name in size.symbols}
    lines = [f"{symbol} = sizes[{symbol!r}]" for symbol in sorted(names)]
    lines.append(f"{spelled(list(given))} = given")
    dead = last_reads(steps, set(outputs))
    for place, step in enumerate(steps):
        args = [*map(spelled, step.args), *(f"{k}={spelled(v)}" for k, v in step.kwargs.items())]
        is_method = isinstance(step.target, str)
        callee = f"{args.pop(0)}.{step.target}" if is_method else spelled(step.target)
        lines.append(f"{step.name.text} = {callee}({', '.join(args)})")
        lines += (f"del {name.text}" for name in dead.get(place, ()))
    lines.append(f"return {spelled(list(outputs))}")
    namespace |= _MODULES
    source = "\n    ".join(["def run(given, sizes):", *lines])
    exec(compile(source, "<fxweld program>", "exec"), namespace)
    return cast(Function, namespace["run"])
