"""Finds the program for a call: in memory, on disk, or by tracing."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fxweld import pipeline
from fxweld.backend import Backend
from fxweld.engine import codegen, store
from fxweld.engine.model_state import ModelState
from fxweld.engine.program import INDEX, Program, Sizes, UntraceableError
from fxweld.engine.runner import Runner
from fxweld.engine.signature import Call, Signature
from fxweld.engine.snapshot import Snapshot
from fxweld.engine.store import Trace
from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime import targets
from fxweld.report import Report

log = logging.getLogger(__name__)

# A model that is traced anew for every length would stall at each call.
_MOST_TRACES = 8


class Found(NamedTuple):
    runner: Runner
    holds: Callable[[Sizes], object]


class Programs:
    def __init__(
        self,
        read: Callable[[], ModelState],
        backend: Backend,
        sibling: "Programs | None" = None,
        path: str = "",
    ) -> None:
        """A layer has a path in its model, and shares its traces with a sibling."""
        self._read, self._backend, self._path = read, backend, path
        self._state: ModelState | None = None
        self._traces: dict[tuple[object, ...], list[Trace]] = (
            sibling._traces if sibling else defaultdict(list)
        )
        self._runners: dict[int, Runner] = {}  # by the program's id, for the present state
        self._lock: threading.RLock = sibling._lock if sibling else threading.RLock()

    def state(self) -> ModelState:
        """Checks that the model is as it was, or else reads it anew."""
        with self._lock:
            if self._state is None or not self._state.snapshot.is_current():
                self._state, self._runners = self._read(), {}
            return self._state

    def changes_itself(self, reason: str) -> bool:
        """Whether a trace failed for this reason, and the call that then ran changed the model."""
        with self._lock:
            traces = (trace for own in self._traces.values() for trace in own)
            has_failed = any(trace.reason == reason for trace in traces)
            return has_failed and bool(self._state and not self._state.snapshot.is_current())

    def has_traced(self, state: ModelState, signature: Signature) -> bool:
        return any(key[:2] == (state.digest, signature) for key in list(self._traces))

    def report_of(self, program: Program) -> Report:
        paths = (".".join(filter(None, (self._path, s.module))) for s in program.report.sites)
        sites = [replace(s, module=p) for s, p in zip(program.report.sites, paths, strict=True)]
        return replace(program.report, sites=sites)

    def find(self, state: ModelState, call: Call) -> Found:
        """Raises UntraceableError if there is no program."""
        if state.obstacle:
            raise UntraceableError(state.obstacle)
        sizes = call.sizes | (call.cache.next_sizes(call.sizes["tokens"]) if call.cache else {})
        with self._lock:
            trace = self._trace(state, call, sizes)
            if trace.program is None:
                raise UntraceableError(trace.reason)
            self._backend.require_fused(trace.program.report)
            runners = self._runners if state is self._state else {}
            if id(trace.program) not in runners:
                may_bind = "sequence" not in self._backend.disable
                runners[id(trace.program)] = Runner(trace.program, state, may_bind)
            return Found(runners[id(trace.program)], codegen.evaluator(trace.condition))

    def _trace(self, state: ModelState, call: Call, sizes: Sizes) -> Trace:
        settings, passes = self._backend.settings, tuple(pipeline.registered_passes())
        traces = self._traces[state.digest, call.signature, settings, passes]
        current = [trace for trace in traces if trace.environment.holds()]
        for trace in current:
            if codegen.evaluator(trace.condition)(sizes):
                return trace
        if sum(INDEX not in trace.condition for trace in current) >= _MOST_TRACES:
            raise UntraceableError(f"its code depends on exact sizes: {current[-1].condition}")

        gpus = sorted({str(targets.target_of(tensor.device)) for tensor in call.tensors})
        key = state.digest, call.signature, settings, Snapshot().add(passes).digest, gpus
        stored = (each for each in store.load(key) if codegen.evaluator(each.condition)(sizes))
        if (found := next(stored, None)) is None:
            from fxweld.engine.tracing.trace import trace as trace_call

            # Only a quantized weight has one-byte elements.
            weights = (each for each in state.snapshot.tensors if each.is_cpu and each.dim() == 2)
            weights = (each for each in weights if not targets.target_of(each.device))
            parts = {cpu.QUANT if w.itemsize == 1 else cpu.CORE for w in weights}
            parts |= {cpu.RECURRENT} if parts and call.cache and call.cache.spec.states else set()
            with cpu.loading(parts):
                found = trace_call(state, call.signature, sizes, settings)
            store.save(key, found)
        traces.append(found)
        if found.program:
            self._backend.reports.append(report := self.report_of(found.program))
            log.info("compiled a program for %s:\n%s", found.condition, report)
        return found
