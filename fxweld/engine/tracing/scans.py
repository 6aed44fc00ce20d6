"""Records a recurrent layer's scan over a prompt as one step. engine/scans.py runs it.

Such a function loops over chunks or tokens in Python. Traced through, it would tie the program to
one length. transformers keeps each behind a name, so that a package's kernel can take its place.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import cast

import torch
from torch import Tensor, nn
from torch.fx.node import Argument

from fxweld.engine import codegen, scans
from fxweld.engine.program import Sizes, UntraceableError, leaves, mapped
from fxweld.engine.tracing.recorder import Recorder
from fxweld.engine.tracing.torch_private import untraced

_NAMES = (
    *(scans.DELTA_RULE, "chunk_kimi_delta_attention"),
    *("mamba2_chunk_scan", "mamba_selective_scan"),
)
# The function runs on fake tensors of these sizes, to show which axes of its results follow them.
_PROBES = {"batch": 2, "tokens": 3}, {"batch": 5, "tokens": 4}
_recorder: ContextVar[Recorder | None] = ContextVar("fxweld_recorder", default=None)


@contextlib.contextmanager
def as_steps(model: nn.Module, recorder: Recorder, disable: Collection[str]) -> Iterator[None]:
    """Other threads' calls go straight through the stand-ins."""
    modules = {type(each).__module__ for each in model.modules()}
    with contextlib.ExitStack() as stack:
        stack.callback(_recorder.reset, _recorder.set(recorder))
        for module in (each for each in modules if each.startswith("transformers.models.")):
            table = vars(sys.modules[module])
            for name in table.keys() & _NAMES:
                stack.callback(table.__setitem__, name, table[name])
                is_ours = name == scans.DELTA_RULE and "gated_delta" not in disable
                step = scans.call_delta_rule if is_ours else scans.call_scan
                table[name] = functools.partial(_stand_in, step, module, name, table[name])
        yield


def _stand_in(
    step: Callable[..., object],
    module: str,
    name: str,
    function: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    if (recorder := _recorder.get()) is None:
        return function(*args, **kwargs)
    with untraced(), recorder.symbols.in_operation():
        args, kwargs = mapped(recorder.fake, (args, kwargs))
        result = _example(recorder, function, args, kwargs)
        given = mapped(recorder.node_of, ((module, name, *args), kwargs))
        arguments = cast(tuple[tuple[Argument, ...], dict[str, Argument]], given)
        recorder.bind(result, recorder.graph.call_function(step, *arguments))
    return result


def _example(
    recorder: Recorder,
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
) -> object:
    def at(sizes: Sizes, leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return leaf.new_empty(cast(list[int], [at(sizes, size) for size in leaf.shape]))
        if isinstance(leaf, torch.SymInt):
            return codegen.evaluator(recorder.symbols.size(leaf).text)(sizes)
        return leaf

    probes = (mapped(functools.partial(at, sizes), (args, kwargs)) for sizes in _PROBES)
    first, second = (function(*a, **k) for a, k in probes)
    tensors = (each for each in leaves((args, kwargs)) if isinstance(each, Tensor))
    known = {tuple(at(p, size) for p in _PROBES): size for t in tensors for size in t.shape}
    others = leaves(second)

    def symbolic(leaf: object) -> object:
        if not isinstance(other := next(others), Tensor) or not isinstance(leaf, Tensor):
            return leaf
        pairs = list(zip(leaf.shape, other.shape, strict=True))
        if any(a != b and (a, b) not in known for a, b in pairs):
            raise UntraceableError("the shape of its scan's result is none of its arguments'")
        return leaf.new_empty([a if a == b else known[a, b] for a, b in pairs])

    return mapped(symbolic, first)
