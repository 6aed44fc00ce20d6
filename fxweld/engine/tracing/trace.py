"""Traces one call. The model's own Python runs, on a copy of its modules, and changes nothing."""

import contextlib
import dataclasses
import functools
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.fx.node import Argument
from transformers.utils import output_capturing

from fxweld import pipeline
from fxweld.engine import codegen
from fxweld.engine.environment import Environment
from fxweld.engine.kv_cache import CacheSpec
from fxweld.engine.model_state import ModelState
from fxweld.engine.program import (
    CACHE,
    CHANGES,
    INDEX,
    NUMBER,
    Built,
    Program,
    Sizes,
    Source,
    UntraceableError,
)
from fxweld.engine.signature import (
    Constant,
    EmptyCache,
    Fields,
    Items,
    Number,
    Signature,
    TensorSpec,
)
from fxweld.engine.snapshot import Snapshot
from fxweld.engine.store import Trace
from fxweld.engine.tracing import scans, splitting, torch_private
from fxweld.engine.tracing.assembly import Assembly
from fxweld.engine.tracing.empty_cache import TracedEmptyCache
from fxweld.engine.tracing.layer_index import LayerIndex, resolved
from fxweld.engine.tracing.layers import Layers
from fxweld.engine.tracing.reads import Reads
from fxweld.engine.tracing.recorder import Recorder
from fxweld.engine.tracing.symbols import Symbols
from fxweld.engine.tracing.traced_cache import TracedCache
from fxweld.graph.conditions import Declined, Settings, require
from fxweld.kernels.gpu.runtime import targets
from fxweld.report import Report, Site

# A size of 0 or 1 is traced as one of these. They differ, so that no two seem equal by chance.
_EXAMPLES = {"batch": 3, "tokens": 5, "past": 7, "source": 11}
_Result = TypeVar("_Result")


def trace(
    state: ModelState,
    signature: Signature,
    sizes: Sizes,
    settings: Settings,
) -> Trace:
    """The trace's condition holds for these sizes, and for as many others as the model allows."""
    step = {"tokens": 1} if signature.is_step else {}
    if not any(isinstance(spec, CacheSpec) for _, spec in signature.arguments):
        step["past"] = 0
    sizes = {name: size for name, size in sizes.items() if name != "total"}
    small = {name: size for name, size in sizes.items() if _is_small(name, size)}
    if signature.is_checkpointed:
        # The whole layer is computed again, so its MLP need not do that a third time.
        settings = settings._replace(recompute=False)
    with torch_private.compiling():

        def attempt(fixed: Sizes) -> tuple[Trace, list[str]]:
            if "past" in fixed:
                # What a window keeps is then as small as the past, and so can have no symbol.
                fixed = {**fixed, **{n: size for n, size in small.items() if n.startswith("kept_")}}
            examples = _examples(sizes, fixed)
            found = _thread().submit(_attempt, state, signature, examples, fixed, settings).result()
            return found, [fact for fact in found.facts if not codegen.evaluator(fact)(sizes)]

        found, broken = attempt(step)
        # The model may branch on a size that is 0 or 1 here. As few as can be lose their symbols.
        named = {n: size for n, size in small.items() if any(n in fact for fact in broken)}
        every = {name: size for name, size in sizes.items() if not name.startswith(NUMBER)}
        for fixed in (step | named, step | small, every):
            if broken:
                found, broken = attempt(fixed)
    return found


@functools.cache
def _thread() -> ThreadPoolExecutor:
    """A thread of its own has no grad mode, torch mode or profiler of the caller's.

    It never ends: torch 2.11 keeps a pointer into the first thread that made a fake tensor.
    """
    return ThreadPoolExecutor(1, "fxweld-trace")


os.register_at_fork(after_in_child=_thread.cache_clear)


def _is_small(name: str, size: int) -> bool:
    return size < 2 and not name.startswith(NUMBER)


def _examples(sizes: Sizes, fixed: Sizes) -> dict[str, int]:
    """Sizes that are at least 2, and otherwise relate to one another as the call's own do."""
    small = {name for name, size in sizes.items() if _is_small(name, size) and name not in fixed}
    examples = {name: _EXAMPLES.get(name, 2) if name in small else sizes[name] for name in sizes}
    for name in sizes.keys() - fixed.keys():
        if name.startswith("kept_") and sizes[name] == sizes["past"]:
            examples[name] = examples["past"]
        elif name.startswith("capacity_"):
            examples[name] = 2 * (examples["past"] + examples["tokens"]) + 64
    return examples


def _attempt(
    state: ModelState,
    signature: Signature,
    sizes: Sizes,
    fixed: Mapping[str, int],
    settings: Settings,
) -> Trace:
    symbols, reads = Symbols(sizes, fixed), Reads()
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.set_grad_enabled(signature.gradients is not None))
        for kind, dtype in signature.autocast:
            modes.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        try:
            recorder, result, cache = _record(state, signature, symbols, reads, settings)
            entries = cache.entries() if cache else {}
            states, counted = cache.states() if cache else ({}, frozenset[int]())
        except UntraceableError as error:
            return Trace(symbols.facts(), Environment(), None, str(error))
        # Users' passes are code that the program depends on, like the model's own.
        is_watched = bool(pipeline.registered_passes())
        with reads.watching(is_watched), torch_private.enable_python_dispatcher():
            assembly = Assembly(recorder.graph, symbols, settings, signature.is_step)
    outputs = iter(assembly.outputs)
    distinct = assembly.graph_count - 1
    note = "a decode step" if signature.is_step else "a prompt"
    if state.indices is not None:
        note = f"a layer, {'with' if signature.gradients else 'without'} gradients"
    if distinct:
        note += f"; {assembly.layer_count} layers run {distinct} graph{'s' * (distinct != 1)}"
    program = Program(
        {name: source for source, name in assembly.inputs.items()},
        assembly.steps,
        assembly.outputs,
        _with_leaves(result, lambda leaf: next(outputs) if _is_output(leaf) else leaf),
        entries,
        states,
        counted,
        Report(sites=assembly.sites, graph_breaks=[], disabled=tuple(settings.disable)),
    )
    held = [*entries.values(), *(each.conv or each.recurrent for each in states.values())]
    on_gpu = any(entry and targets.target_of(entry.device) for entry in held)
    if on_gpu and signature.is_step and "sequence" not in settings.disable:
        specs = (spec for spec in _specs_in(signature.arguments) if "total" in spec.axes)
        growing = [assembly.inputs.get(Source("argument", spec.place)) for spec in specs]
        try:
            # Autocast keeps its copies of the weights only until it ends.
            require(not signature.autocast, "it runs under autocast")
            split = splitting.split(program, list(filter(None, growing)))
            program, note = dataclasses.replace(program, split=split), f"{note}; captured"
        except Declined as declined:
            note += f"; not captured: {declined}"
    own = Site(kind="program", fused=True, reason=None, module="", source=state.name, note=note)
    program.report.sites.append(own)
    return Trace(symbols.facts(), reads.environment.again(), program, None)


def _specs_in(named: tuple[tuple[str, object], ...]) -> Iterator[TensorSpec]:
    for _, spec in named:
        if isinstance(spec, TensorSpec):
            yield spec
        elif isinstance(spec, Fields):
            yield from _specs_in(spec.fields)


def _record(
    state: ModelState, signature: Signature, symbols: Symbols, reads: Reads, settings: Settings
) -> tuple[Recorder, object, TracedCache | None]:
    model = _explained(state.copy)
    if any(name.startswith("output_") for name, _ in signature.arguments):
        _install_output_hooks(model)
    paths = {id(module): path for path, module in model.named_modules()}
    recorder = Recorder(symbols, state.snapshot, paths)
    layers = Layers(recorder)
    if state.indices is None:
        layers.install(model)
    for path, name in state.indices or ():
        vars(_explained(functools.partial(model.get_submodule, path)))[name] = symbols.number(INDEX)
    before = Snapshot(with_code=False, opaque=(Layers, Snapshot, LayerIndex)).add(model)
    caches: list[TracedCache] = []
    empty = TracedEmptyCache()

    def example(spec: object) -> object:
        if isinstance(spec, TensorSpec):
            shape = [symbols[axis] if isinstance(axis, str) else axis for axis in spec.axes]
            tensor = recorder.empty(Source("argument", spec.place), shape, spec)
            return tensor.requires_grad_(spec.requires_grad)
        if isinstance(spec, Items):
            return tuple(map(example, spec.items))
        if isinstance(spec, Number):
            return symbols.number(spec.name)
        if isinstance(spec, EmptyCache):
            return empty
        if isinstance(spec, CacheSpec):
            caches.append(TracedCache(layers, spec, signature.is_step))
            return caches[-1].cache
        if isinstance(spec, Fields):
            return spec.kind(**{name: example(each) for name, each in spec.fields})
        assert isinstance(spec, Constant)
        return spec.value

    def run() -> object:
        arguments = {name: example(spec) for name, spec in signature.arguments}
        with recorder, reads.watching():
            result = model.forward(**arguments)
        return result if state.indices is None else (result, empty.updates)

    with scans.as_steps(model, recorder, settings.disable):
        try:
            with torch_private.faking(symbols.mode):
                result = _explained(run)
        finally:
            watched = before, state.snapshot, reads.environment.snapshot
            changed = [snapshot for snapshot in watched if not snapshot.is_current()]
            names = [f"`{name}`" for snapshot in changed for name in snapshot.changes()]
            for snapshot in changed:
                snapshot.restore()
            for cache in (*state.snapshot.caches, *reads.environment.snapshot.caches):
                if not cache.__module__.startswith(("torch.", "transformers.utils.")):
                    cache.cache_clear()
    if recorder.failure:
        raise UntraceableError(_reason(recorder.failure))
    if reads.effects:
        raise UntraceableError(reads.effects[0])
    if changed:
        raise UntraceableError(f"{CHANGES} {next(iter(names), 'a variable')}")

    outputs: list[Argument] = []

    def note(leaf: object) -> object:
        leaf = resolved(leaf)
        if caches and leaf is caches[0].cache:
            return CACHE
        if _is_output(leaf):
            outputs.append(recorder.node_of(recorder.fake(leaf)))
        elif not isinstance(leaf, type(None) | bool | int | float | str):
            raise UntraceableError(f"it returns a {type(leaf).__name__}")
        return leaf

    result = _with_leaves(result, note)
    recorder.graph.output(outputs)
    return recorder, result, next(iter(caches), None)


def _install_output_hooks(model: nn.Module) -> None:
    """transformers would do this within the forward, which must change no module."""
    for module in model.modules():
        if getattr(module, "_can_record_outputs", None):
            output_capturing.maybe_install_capturing_hooks(module)


def _is_output(leaf: object) -> bool:
    return isinstance(leaf, Tensor | torch_private.Number)


def _with_leaves(tree: object, function: Callable[[object], object]) -> object:
    if isinstance(tree, Built):
        return Built(tree.kind, {k: _with_leaves(v, function) for k, v in tree.fields.items()})
    if isinstance(tree, dict) and hasattr(tree, "to_tuple"):
        return _with_leaves(Built(type(tree), dict(tree)), function)
    if isinstance(tree, list | tuple) and type(tree) in (list, tuple):
        return type(tree)(_with_leaves(each, function) for each in tree)
    return function(tree)


def _explained(work: Callable[[], _Result]) -> _Result:
    """Runs the model's own code, which may fail in any way on fake tensors.

    The failure becomes the report's reason. If the call is itself wrong, it fails again for real.
    """
    try:
        return work()
    except Exception as error:
        raise UntraceableError(_reason(error)) from error


def _reason(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    own = [
        f" ({frame.f_code.co_filename}:{line})"
        for frame, line in frames
        if not str(frame.f_globals.get("__name__")).startswith(("torch", "fxweld.", "copy"))
    ]
    if isinstance(error, torch_private.NEEDS_DATA):
        cause = "a branch or a shape depends on a tensor's values"
    elif isinstance(error, UntraceableError):
        cause = str(error)
    else:
        cause = (
            f"tracing it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        )
    return cause + "".join(own[-1:])
