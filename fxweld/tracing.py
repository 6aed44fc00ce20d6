"""`explain`: what the backend would fuse, without compiling a kernel."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch.fx import GraphModule

from fxweld import pipeline, sites, torch_private
from fxweld.report import Report, Site

_Result = TypeVar("_Result")


def explain(model_or_function: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Reports what would fuse in this call, at these shapes and in the present grad mode.

    The call really runs, once and unchanged, so its side effects are those of an eager call.
    """
    return run_and_explain(model_or_function, args, kwargs)[1]


def run_and_explain(
    target: Callable[..., _Result],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    on_graph: Callable[[GraphModule], None] = lambda module: None,
) -> tuple[_Result, Report]:
    if not callable(target):
        raise TypeError(f"explain takes a model or a function, not {type(target).__name__}")
    found: list[Site] = []

    def record(module: GraphModule, example_inputs: object) -> Callable[..., object]:
        found.extend(sites.report_of(*pipeline.rewrite(module)).sites)
        on_graph(module)
        return module.forward

    # Dynamo caches by code object. A fresh one inlines the target, whose own cache stays untouched.
    entry = types.FunctionType(_call.__code__.replace(), _call.__globals__)
    with torch_private.scratch_tracing() as breaks:
        traced = torch.compile(entry, backend=record, dynamic=False)
        result = traced(torch_private.uncompiled(target), args, kwargs)
    # A break inside an inlined call is met again in each frame on the way down to it.
    unique_breaks = dict.fromkeys(map(sites.graph_break, breaks))
    return result, Report(sites=found, graph_breaks=list(unique_breaks))


def _call(
    target: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    return target(*args, **kwargs)
