"""Runs one program on one model's tensors."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor

from fxweld.engine import codegen
from fxweld.engine.capture import CapturedStep
from fxweld.engine.model_state import ModelState
from fxweld.engine.native import NativeStep
from fxweld.engine.program import CACHE, Function, Program, Source, rebuilt
from fxweld.engine.signature import Call
from fxweld.kernels.gpu.runtime import targets

_Bound = NativeStep | CapturedStep
# Bound steps that are kept for later calls. Each has the buffers of one batch and token count.
_MOST_IDLE_STEPS = 12


class Runner:
    def __init__(self, program: Program, state: ModelState, may_bind: bool) -> None:
        self.program = program
        self.given = {name: s for name, s in program.inputs.items() if not s.is_constant}
        self._state = state
        sources = program.inputs.items()
        self.constants = {name: state.tensor(s) for name, s in sources if s.is_constant}
        self._packed = {name: s for name, s in sources if s.kind == "packed"}
        devices = {each.device for each in self.constants.values()}
        on_cpu = all(each.type == "cpu" and not targets.target_of(each) for each in devices)
        self.may_bind = may_bind and (on_cpu or program.split is not None)
        self._idle: OrderedDict[object, _Bound] = OrderedDict()
        self._lock = threading.Lock()

    @functools.cached_property
    def function(self) -> Function:
        program = self.program
        return codegen.function_of(program.steps, list(self.given), self.constants, program.outputs)

    def take(self, key: object) -> _Bound | None:
        with self._lock:
            return self._idle.pop(key, None)

    def give_back(self, key: object, step: _Bound) -> None:
        with self._lock:
            self._idle[key] = step
            if len(self._idle) > _MOST_IDLE_STEPS:
                self._idle.popitem(last=False)

    def _repack(self) -> None:
        for source in self._packed.values():
            # This repacks a weight that has changed, into the same memory.
            self._state.tensor(source)

    def call(self, call: Call) -> object:
        """Runs a call that has no cache, in the caller's grad mode. Autograd records the steps."""
        self._repack()
        outputs = self.function([call.tensors[s.place] for s in self.given.values()], call.sizes)
        return rebuilt(self.program.result, dict(zip(self.program.outputs, outputs, strict=True)))

    @contextlib.contextmanager
    def session(self, call: Call) -> Iterator["Session"]:
        """Raises UntraceableError, before anything changes, if the cache does not fit."""
        self._repack()
        if call.cache:
            call.cache.open(self.program, call.sizes.get("source"))
        session = Session(self, call)
        try:
            with torch.no_grad():
                yield session
        finally:
            session.close()


class Session:
    """Runs a call, and for a decode loop, the calls after it that have its signature."""

    def __init__(self, runner: Runner, call: Call, recurs: bool = False) -> None:
        """A step is bound, and so is any other call that `recurs` with the same token count."""
        self._runner, self._cache, self.sizes = runner, call.cache, dict(call.sizes)
        self._sources = list(runner.given.values())
        self._changing = [p for p in enumerate(self._sources) if p[1].kind in ("argument", "slots")]
        self._given: list[Tensor] | None = None
        # A first step may compute more than the later ones do, and is not repeated.
        self._binds = (
            runner.may_bind and (recurs or call.signature.is_step) and call.sizes["past"] > 0
        )
        self._moves = 0
        threads = torch.get_num_threads()
        self._key = (
            call.sizes["batch"],
            call.sizes["tokens"],
            threads,
            torch.is_inference_mode_enabled(),
        )
        self._bound = runner.take(self._key) if self._binds else None
        self.reserve()

    def reserve(self) -> None:
        """Makes room in the cache for the next run, and sets its sizes."""
        if cache := self._cache:
            cache.reserve(self.sizes["tokens"])
            if cache.moves != self._moves:
                self._given, self._moves = None, cache.moves
            self.sizes.update(
                cache.sizes(), past=cache.past, total=cache.past + self.sizes["tokens"]
            )

    def run(self, arguments: list[Tensor]) -> list[object]:
        """The outputs are valid until the next run."""
        runner, sizes = self._runner, self.sizes
        if self._given is None:
            self._given = [self._input(source, arguments) for source in self._sources]
        else:
            for place, source in self._changing:
                self._given[place] = self._input(source, arguments)
        if self._bound:
            outputs = self._bound.run(self._given, sizes)
        elif self._binds and (split := runner.program.split):
            self._bound = CapturedStep(split, runner.constants, list(runner.given))
            outputs = self._bound.run(self._given, sizes)
        elif self._binds:
            given = dict(zip(runner.given, self._given, strict=True))
            self._bound = NativeStep(runner.program, runner.constants, given, dict(sizes))
            outputs = vars(self._bound).pop("first_outputs")
        else:
            outputs = runner.function(self._given, sizes)
        if self._cache:
            self._cache.advance(sizes["tokens"])
        return outputs

    def result(self, outputs: list[object]) -> object:
        """What the forward returns. No tensor in it is the step's own."""
        if self._bound:
            outputs = [each.clone() if isinstance(each, Tensor) else each for each in outputs]
        program = self._runner.program
        values: dict[object, object] = dict(zip(program.outputs, outputs, strict=True))
        return rebuilt(program.result, {**values, CACHE: self._cache and self._cache.cache})

    def close(self) -> None:
        if self._cache:
            self._cache.close()
        self.release()

    def release(self) -> None:
        """Ends a session that leaves its cache to another."""
        if self._bound:
            self._runner.give_back(self._key, self._bound)

    def _input(self, source: Source, arguments: list[Tensor]) -> Tensor:
        if source.kind == "argument":
            return arguments[source.place]
        assert self._cache
        if source.kind == "slots":
            return self._cache.slots(source.place, self.sizes["tokens"])
        return self._cache.tensor(source)
