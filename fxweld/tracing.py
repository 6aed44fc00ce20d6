"""`explain`: what the backend would fuse, without compiling a kernel."""

import types
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch.fx import GraphModule

from fxweld import pipeline, sites, torch_private
from fxweld.report import Report, Site

_Result = TypeVar("_Result")
_reports: ContextVar[list[Report] | None] = ContextVar("fxweld_reports", default=None)


class Wrapper:
    """What `fxweld.compile` sets as a module's method. `own` is what the instance had before."""

    own: Callable[..., object] | None


def explain(model_or_function: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Reports what would fuse in this call, at these shapes and in the present grad mode.

    The call really runs, once and unchanged, so its side effects are those of an eager call.
    After `fxweld.compile`, a model or its `generate` runs compiled, and the report is of what ran.
    """
    if not _is_compiled(getattr(model_or_function, "__self__", model_or_function)):
        return run_and_explain(model_or_function, args, kwargs)[1]
    reports: list[Report] = []
    token = _reports.set(reports)
    try:
        model_or_function(*args, **kwargs)
    finally:
        _reports.reset(token)
    return Report(
        sites=[site for report in reports for site in report.sites],
        graph_breaks=[each for report in reports for each in report.graph_breaks],
        disabled=tuple({kind: None for report in reports for kind in report.disabled}),
    )


def _is_compiled(target: object) -> bool:
    modules = target.modules() if isinstance(target, torch.nn.Module) else ()
    return any(isinstance(each, Wrapper) for each in (target, *(m.forward for m in modules)))


def is_explaining() -> bool:
    return _reports.get() is not None


def note(report: Report) -> None:
    """Adds the report to that of the `explain` that is running, if one is."""
    if (reports := _reports.get()) is not None and report not in reports:
        reports.append(report)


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
    found += sites.lost_checkpoints(breaks)
    return result, Report(sites=found, graph_breaks=list(unique_breaks))


def _call(
    target: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    return target(*args, **kwargs)
