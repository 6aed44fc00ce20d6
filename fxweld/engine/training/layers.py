"""A layer's `forward`, which runs a program wherever the model's own Python calls it."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from fxweld import tracing
from fxweld.backend import Backend
from fxweld.engine import kv_cache, signature, stacks
from fxweld.engine.forward import Forward, require_no_modes
from fxweld.engine.model_state import ModelState
from fxweld.engine.notices import Notices
from fxweld.engine.program import UntraceableError, leaves
from fxweld.engine.programs import Programs
from fxweld.engine.runner import Runner
from fxweld.engine.training import arguments
from fxweld.report import Site

if TYPE_CHECKING:
    from transformers import Cache


def install(model: nn.Module, backend: Backend) -> None:
    first = None
    for layer in [*stacks.layers_in(model)] or stacks.layers_in(model, fewest=1):
        # Elsewhere, as in a list of projections, PEFT and `quantize` expect the class's forward.
        if next(layer.module.children(), None) and not isinstance(layer.module, nn.ModuleList):
            own = LayerForward(layer, backend, vars(layer.module).get("forward"), first)
            vars(layer.module)["forward"], first = own, first or own


class LayerForward(Forward):
    def __init__(
        self,
        layer: stacks.Layer,
        backend: Backend,
        own: Callable[..., object] | None,
        first: "LayerForward | None",
    ) -> None:
        super().__init__(layer.module, backend, own)
        self._layer, self._first = layer, first
        self._notices: Notices = first._notices if first else Notices(backend)
        self._was_collected = False

    def __getstate__(self) -> dict[str, object]:
        """A copy finds its programs anew."""
        return {k: v for k, v in vars(self).items() if k not in ("programs", "_parameters")}

    @functools.cached_property
    def programs(self) -> Programs:
        read = functools.partial(ModelState, self.model, self.own, self._layer.indices)
        sibling = self._first.programs if self._first else None
        return Programs(read, self.backend, sibling, self._layer.path)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return self._under_dynamo(args, kwargs)
        cache = next(filter(kv_cache.is_cache, (*args, *kwargs.values())), None)
        if cache is not None and not torch.is_grad_enabled():
            # The model's own forward has run such a call, or has said why it does not.
            return self.__wrapped__(*args, **kwargs)
        try:
            self._require_nothing_collected(state := self.programs.state())
            found = self._find(state, args, kwargs)
            if self._is_checkpointed and cache is not None:
                raise UntraceableError("it is checkpointed, and has a cache")
            if self._is_checkpointed and _sets_a_mode(self.model._gradient_checkpointing_func):
                raise UntraceableError("its checkpoint has a `context_fn` or `debug`")
        except UntraceableError as error:
            self._decline(str(error))
            return self.__wrapped__(*args, **kwargs)
        if self._is_checkpointed and torch.is_grad_enabled() and _checkpoints_in_forward():
            # The program is found again, since a reentrant checkpoint changes the grad mode.
            def run(*args: object) -> object:
                return self._run(*self._find(self.programs.state(), args, kwargs), None)

            return vars(self.model)["_gradient_checkpointing_func"](run, *args)
        return self._run(*found, cache)

    @property
    def _is_checkpointed(self) -> bool:
        return self.model.training and bool(vars(self.model).get("gradient_checkpointing"))

    def _find(
        self, state: ModelState, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> tuple[Runner, signature.Call]:
        require_no_modes()
        named = signature.named(self._parameters, args, kwargs)
        gradients: tuple[bool, ...] | None = tuple(t.requires_grad for t in state.snapshot.tensors)
        inputs = (each.requires_grad for each in leaves(named) if isinstance(each, Tensor))
        if not (torch.is_grad_enabled() and (any(inputs) or any(gradients or ()))):
            gradients = None
        is_checkpointed = self._is_checkpointed and gradients is not None
        for broadcasts in (False, True):
            call = arguments.read(named, self._layer.place, gradients, broadcasts)
            call.signature = call.signature._replace(is_checkpointed=is_checkpointed)
            if call.sizes["batch"] > 1 or self.programs.has_traced(state, call.signature):
                break
        runner = self.programs.find(state, call).runner
        if tracing.is_explaining():
            tracing.note(self.programs.report_of(runner.program))
        return runner, call

    def _require_nothing_collected(self, state: ModelState) -> None:
        from transformers.utils import output_capturing

        wanted = {*(output_capturing._active_collector.get() or ())}
        is_collected = bool(wanted and state.collected & {None, *wanted})
        # A checkpoint must recompute the layer as it first ran it, though nothing collects by then.
        self._was_collected = is_collected or (self._was_collected and self._is_checkpointed)
        if self._was_collected:
            raise UntraceableError(
                "outputs from within it, such as a router's logits, are asked for"
            )

    def _run(self, runner: Runner, call: signature.Call, cache: object) -> object:
        result, updates = cast(tuple[object, list[tuple]], runner.call(call))
        for keys, values, index in updates:
            cast("Cache", cache).update(keys, values, self._layer.place if index is None else index)
        return result

    def _decline(self, reason: str) -> None:
        name = type(self.model).__name__
        site = Site(
            kind="program", fused=False, reason=reason, module=self._layer.path, source=name
        )
        self._notices.give(site, f"fxweld.compile runs {name} in eager, because {reason}.")


def _sets_a_mode(checkpoint: object) -> bool:
    """Selective checkpointing chooses among torch's own ops, so it must see those."""
    settings = getattr(checkpoint, "keywords", {})
    return bool(settings.get("context_fn") or settings.get("debug"))


def _checkpoints_in_forward() -> bool:
    """transformers 5.17 checkpoints in `__call__`, and so outside of us."""
    base = sys.modules["transformers.modeling_layers"].GradientCheckpointingLayer
    return "__call__" not in vars(base)
