"""A compiled model's `forward`: it runs a program, or else the ordinary backend."""

import contextlib
import enum
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxweld import torch_private, tracing
from fxweld.backend import Backend
from fxweld.engine import kv_cache, signature
from fxweld.engine.model_state import ModelState
from fxweld.engine.program import CHANGES, UntraceableError
from fxweld.engine.programs import Found, Programs
from fxweld.engine.signature import Call, Form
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


class CompiledForward(Wrapper):
    def __init__(
        self,
        model: "PreTrainedModel",
        backend: Backend,
        own: Callable[..., object] | None,
        role: Role,
    ) -> None:
        self.model, self.backend, self.own, self.role = model, backend, own, role
        self.programs = Programs(model, backend)
        self._said: set[str] = set()
        self._lasting_reason: str | None = None
        self._has_settled = False

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle of the model is compiled too, and finds its programs anew."""
        return type(self), (self.model, self.backend, self.own, self.role)

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """transformers reads the forward's signature, and `inspect` finds it here."""
        return self.own or types.MethodType(type(self.model).forward, self.model)

    @property
    def __func__(self) -> Callable[..., object]:
        """accelerate asks whether a forward is a method, and then calls this with the model."""
        return functools.wraps(type(self.model).forward)(lambda _, *a, **k: self(*a, **k))

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.__wrapped__).parameters

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            own = self.own or functools.partial(type(self.model).forward, self.model)
            return own(*args, **kwargs)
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

    def find(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[Call, Found]:
        """Raises UntraceableError if this call has no program."""
        if self._lasting_reason:
            raise UntraceableError(self._lasting_reason)
        if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise UntraceableError("it runs under autocast")
        if torch_private.has_modes() or torch_private.in_transform():
            raise UntraceableError("it runs under a torch mode or a transform")
        if torch_private.has_global_hooks():
            raise UntraceableError("a hook is registered for all modules")
        state, arguments = self.state(), self._named(args, kwargs)
        inputs = (each for each in arguments.values() if isinstance(each, Tensor))
        if state.needs_gradients() or (
            torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        ):
            raise UntraceableError("it needs gradients; for inference, use `torch.no_grad()`")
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

    def _named(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, object]:
        names = [n for n, p in self._parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        named = dict(zip(names, args, strict=False))
        if len(args) > len(names) or named.keys() & kwargs.keys():
            raise UntraceableError("its arguments do not fit its forward")
        named |= kwargs
        known = self._parameters
        if "tokenizer" not in known:
            # `generate` passes on the one that it was given for stop strings.
            named.pop("tokenizer", None)
        # An argument that is given its default is as good as absent.
        return {k: v for k, v in named.items() if k not in known or v is not known[k].default}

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
