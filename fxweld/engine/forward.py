"""A compiled model's `forward`: it runs a program, or else the ordinary backend."""

import contextlib
import enum
import functools
import inspect
import itertools
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch import nn

from fxweld import torch_private, tracing
from fxweld.backend import Backend
from fxweld.engine import kv_cache, signature
from fxweld.engine.model_state import ModelState
from fxweld.engine.program import CHANGES, UntraceableError, leaves
from fxweld.engine.programs import Found, Programs
from fxweld.engine.signature import Call, Form
from fxweld.engine.training.head import Head
from fxweld.report import Report, Site
from fxweld.tracing import Wrapper

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

# Within a call of `generate`, the state of its model, once that has been checked.
_checked: ContextVar[dict[int, ModelState | None] | None] = ContextVar(
    "fxweld_checked", default=None
)


class Role(enum.Enum):
    WHOLE = enum.auto()
    ENCODER = enum.auto()
    # It embeds images or sound for a text model, which is compiled by itself too.
    MULTIMODAL = enum.auto()


class Forward(Wrapper):
    """What the forward of a model and that of one of its layers share."""

    def __init__(
        self, model: nn.Module, backend: Backend, own: Callable[..., object] | None
    ) -> None:
        self.model, self.backend, self.own = model, backend, own

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """transformers reads the forward's signature, and `inspect` finds it here."""
        return self.own or types.MethodType(type(self.model).forward, self.model)

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.__wrapped__).parameters

    def _under_dynamo(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
        own = self.own or functools.partial(type(self.model).forward, self.model)
        return own(*args, **kwargs)


def require_no_modes() -> None:
    if torch_private.has_modes() or torch_private.in_transform():
        raise UntraceableError("it runs under a torch mode or a transform")
    if torch_private.has_global_hooks():
        raise UntraceableError("a hook is registered for all modules")


class CompiledForward(Forward):
    model: "PreTrainedModel"

    def __init__(
        self,
        model: "PreTrainedModel",
        backend: Backend,
        own: Callable[..., object] | None,
        role: Role,
    ) -> None:
        super().__init__(model, backend, own)
        self.role = role
        self.programs = Programs(functools.partial(ModelState, model, own), backend)
        self._head = Head(model, backend)
        self._said: set[str] = set()
        self._lasting_reason: str | None = None
        self._has_settled = False

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle of the model is compiled too, and finds its programs anew."""
        return type(self), (self.model, self.backend, self.own, self.role)

    @property
    def __func__(self) -> Callable[..., object]:
        """accelerate asks whether a forward is a method, and then calls this with the model."""
        return functools.wraps(type(self.model).forward)(lambda _, *a, **k: self(*a, **k))

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return self._under_dynamo(args, kwargs)
        if self._needs_gradients([*args, *kwargs.values()]):
            # The model's own Python runs, and each layer runs a program of its own.
            with self._head.deferring(self.model.training or kwargs.get("labels") is not None):
                return self.__wrapped__(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            try:
                call, found = self.find(args, kwargs)
                session = stack.enter_context(found.runner.session(call))
            except UntraceableError as error:
                reason = str(error)
            else:
                return session.result(session.run(call.tensors))
        if id(self.model) in (checked := _checked.get() or {}):
            # The model's own Python is about to run, and may change it.
            checked[id(self.model)] = None
        if self.role is Role.MULTIMODAL:
            return self.__wrapped__(*args, **kwargs)
        if reason.startswith(CHANGES) and not self._has_settled:
            # A module may set something up at its first call, and change nothing after that.
            self._has_settled = True
            return self.__wrapped__(*args, **kwargs)
        result = self._ordinary(reason, args, kwargs)
        if self.programs.changes_itself(reason):
            # Each call would otherwise find a new model, and trace it in vain.
            self._lasting_reason = reason
        return result

    def _needs_gradients(self, arguments: list[object]) -> bool:
        tensors = itertools.chain(leaves(arguments), self.model.parameters())
        return torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors)

    def find(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[Call, Found]:
        """Raises UntraceableError if this call has no program."""
        if self._lasting_reason:
            raise UntraceableError(self._lasting_reason)
        require_no_modes()
        state, arguments = self.state(), signature.named(self._parameters, args, kwargs)
        if "tokenizer" not in self._parameters:
            # `generate` passes on the one that it was given for stop strings.
            arguments.pop("tokenizer", None)
        call = signature.read(self._with_cache(arguments), self._form)
        found = self.programs.find(state, call)
        tracing.note(found.runner.program.report)
        return call, found

    @contextlib.contextmanager
    def checked_once(self) -> Iterator[None]:
        """Within this, the model is checked at its first call, and then taken to stay as it is."""
        token = _checked.set({id(self.model): None})
        try:
            yield
        finally:
            _checked.reset(token)

    def state(self) -> ModelState:
        """Within `checked_once`, this checks the model only the first time."""
        checked, key = _checked.get() or {}, id(self.model)
        state = checked.get(key) or self.programs.state()
        if key in checked:
            checked[key] = state
        return state

    @functools.cached_property
    def _form(self) -> Form:
        # A model of sound has a mask over its frames, which are not its encoder's tokens.
        is_text = self.model.main_input_name == "input_ids"
        masks = {"decoder_attention_mask", *["attention_mask"] * is_text} & self._parameters.keys()
        has_decoder = "decoder_input_ids" in self._parameters
        return Form(has_decoder, frozenset(masks), self.role is Role.ENCODER)

    def _with_cache(self, arguments: dict[str, object]) -> dict[str, object]:
        """Adds the cache that the forward would make, and the layers that it would add to one."""
        config = self.model.config.get_text_config(decoder=True)
        keyword = next((n for n in ("cache", "past_key_values") if n in self._parameters), None)
        cache: Cache | None = next(filter(kv_cache.is_cache, arguments.values()), None)
        if cache is None and keyword and arguments.get("use_cache", self._caches()):
            cache = kv_cache.new_cache(config, self._form.has_decoder)
            arguments = {**arguments, keyword: cache}
        if cache is not None:
            kv_cache.add_layers(cache, config)
        return arguments

    def _caches(self) -> bool:
        """Whether the forward makes a cache unless it is told otherwise."""
        config = self.model.config.get_text_config(decoder=True)
        # An encoder that can also serve as a decoder says which it is.
        is_decoder = self.model.can_generate() or getattr(config, "is_decoder", True)
        is_decoder = is_decoder and self.role is not Role.ENCODER
        return bool(is_decoder and getattr(config, "use_cache", False))

    @functools.cached_property
    def _compiled(self) -> Callable[..., object]:
        return torch.compile(self.__wrapped__, backend=self.backend)

    def _ordinary(
        self, reason: str, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        name = type(self.model).__name__
        if tracing.is_explaining():
            site = Site(kind="program", fused=False, reason=reason, module="", source=name)
            tracing.note(Report(sites=[site], graph_breaks=[]))
            result, report = tracing.run_and_explain(self.__wrapped__, args, kwargs)
            tracing.note(report)
            return result
        if reason not in self._said:
            self._said.add(reason)
            message = (
                f"fxweld.compile hands this call of {name} to torch.compile, because {reason}."
            )
            warnings.warn(message, stacklevel=3)
        with torch_private.guarding_hooks():
            return self._compiled(*args, **kwargs)
