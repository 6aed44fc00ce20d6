"""A compiled model's `generate`, and the decode loop that it runs for greedy search and sampling.

transformers still prepares the call, and its processors and criteria still decide. The loop saves
the rest of what it does at each token: preparing inputs, checking them, and wrapping outputs.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.engine import kv_cache
from fxweld.engine.forward import CompiledForward
from fxweld.engine.program import Built, Name, UntraceableError
from fxweld.engine.search import Search
from fxweld.engine.speculation.speculator import Speculator
from fxweld.tracing import Wrapper

if TYPE_CHECKING:
    from transformers import (
        GenerationConfig,
        LogitsProcessorList,
        PreTrainedModel,
        StoppingCriteriaList,
    )
    from transformers.generation import BaseStreamer

# A model that overrides one of these decides something at each token, so transformers' loop runs.
_STOCK_METHODS = (
    *("_sample", "_prefill", "prepare_inputs_for_generation"),
    "_update_model_kwargs_for_generation",
)
_ASKING = "assistant_model", "prompt_lookup_num_tokens"
# The speculator of the call of `generate` that is running, until our loop takes it.
_waiting: ContextVar[list[Speculator | None]] = ContextVar("fxweld_speculator")


class CompiledGenerate(Wrapper):
    def __init__(
        self,
        model: "PreTrainedModel",
        own: Callable[..., object] | None,
        speculate: "bool | PreTrainedModel" = False,
    ) -> None:
        self.model, self.own, self.speculate = model, own, speculate
        self.speculator = Speculator(speculate) if speculate is not False else None
        self._asked: tuple[object, Speculator] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.model, self.own, self.speculate)

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return self.own or types.MethodType(type(self.model).generate, self.model)

    def __call__(self, *args: object, **kwargs: object) -> object:
        model, forward = self.model, vars(self.model).get("forward")
        if self.own or not isinstance(forward, CompiledForward) or not _is_stock(model):
            self._without_speculation("the model has its own way to generate, or a hook")
            return self.__wrapped__(*args, **kwargs)
        with forward.checked_once():
            if _may_watch_the_cache([*args, *kwargs.values()]):
                self._without_speculation("a callback could read its cache between tokens")
                return self.__wrapped__(*args, **kwargs)
            # `generate` looks its loop up on the class. Its `custom_generate` hook would take over
            # every mode, and drop the streamer and the tokenizer. So it gets the model's own
            # attributes under a subclass.
            kind: type = type(model)
            view: object = object.__new__(_with_our_loop(kind))
            object.__setattr__(view, "__dict__", vars(model))
            token = _waiting.set(waiting := [self._speculator_for(kwargs)])
            try:
                result = type(model).generate(view, *args, **kwargs)
            finally:
                _waiting.reset(token)
        if waiting:
            self._without_speculation("transformers' own loop runs this search")
        return result

    def _without_speculation(self, reason: str) -> None:
        if self.speculator:
            self.speculator.decline(self.model, reason)

    def _speculator_for(self, kwargs: dict[str, object]) -> Speculator | None:
        """Takes transformers' own ways to ask for speculation out of the arguments."""
        assistant, most = (kwargs.get(name) for name in _ASKING)
        has_own_words = any(
            kwargs.get(n) is not None for n in ("assistant_tokenizer", "assistant_early_exit")
        )
        is_count = type(most) is int and most > 0
        if has_own_words or not (is_count or (most is None and _is_causal(assistant))):
            return self.speculator
        for name in _ASKING:
            kwargs.pop(name, None)
        # As in transformers, a lookup wins over an assistant.
        asked = most or assistant
        if self._asked is None or self._asked[0] is not asked:
            self._asked = (
                asked,
                Speculator(False, cast(int, most)) if is_count else Speculator(assistant),
            )
        return self._asked[1]


def _is_causal(model: object) -> bool:
    return (
        hasattr(type(model), "can_generate")
        and not cast("PreTrainedModel", model).config.is_encoder_decoder
    )


def _may_watch_the_cache(arguments: list[object]) -> bool:
    """Whether the caller has both a cache and code that runs between tokens, when ours is stale."""
    if not any(map(kv_cache.is_cache, arguments)):
        return False
    given = (e for each in arguments for e in (each if isinstance(each, list | tuple) else [each]))
    callbacks = (each for each in given if callable(each) or hasattr(each, "put"))
    packages = {str(getattr(each, "__module__", None)).partition(".")[0] for each in callbacks}
    return not packages <= {"torch", "transformers", "fxweld"}


def _is_stock(model: "PreTrainedModel") -> bool:
    from transformers import GenerationMixin

    return (
        all(getattr(type(model), n) is getattr(GenerationMixin, n) for n in _STOCK_METHODS)
        and vars(model).keys().isdisjoint(_STOCK_METHODS)
        and not torch_private.forward_hooks(model)
    )


@functools.cache
def _with_our_loop(kind: type) -> type:
    return type(kind.__name__, (kind,), {"_sample": _sample, "__module__": kind.__module__})


def _sample(
    view: "PreTrainedModel",
    input_ids: Tensor,
    logits_processor: "LogitsProcessorList",
    stopping_criteria: "StoppingCriteriaList",
    generation_config: "GenerationConfig",
    synced_gpus: bool = False,
    streamer: "BaseStreamer | None" = None,
    **model_kwargs: object,
) -> object:
    config, forward = generation_config, view.forward
    given = input_ids, logits_processor, stopping_criteria, config
    wants_more = config.output_attentions or config.output_hidden_states or config.is_assistant
    if synced_gpus or wants_more or not config.use_cache:
        return forward.model._sample(*given, synced_gpus, streamer, **model_kwargs)
    return _decode(forward, Search(*given, streamer), model_kwargs)


def _decode(forward: CompiledForward, search: Search, model_kwargs: dict[str, object]) -> object:
    from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

    model = forward.model
    is_pair = model.config.is_encoder_decoder
    if search.ids.shape[1] == 1 and not is_pair:
        _trace_a_longer_prompt(forward, search, model_kwargs)
    outputs = model._prefill(search.ids, search.config, model_kwargs)
    speculator = _waiting.get().pop()
    while True:
        model_kwargs = model._update_model_kwargs_for_generation(outputs, model_kwargs, is_pair)
        search.add(outputs.logits)
        del outputs
        if speculator and not search.is_done:
            start = search.ids.shape[1]
            speculator.decode(forward, search, _next_inputs(model, search, model_kwargs))
            _catch_up(model, model_kwargs, 0 if search.is_done else search.ids.shape[1] - start)
            speculator = None
        if not search.is_done:
            _run_steps(forward, search, model_kwargs)
        search.send()
        if search.is_done:
            break
        outputs = model(**_next_inputs(model, search, model_kwargs))
    if search.streamer is not None:
        search.streamer.end()
    if not search.config.return_dict_in_generate:
        return search.ids
    caches = {name: each for name, each in model_kwargs.items() if kv_cache.is_cache(each)}
    kind = GenerateEncoderDecoderOutput if is_pair else GenerateDecoderOnlyOutput
    field = "cache" if "cache" in kind.__dataclass_fields__ else "past_key_values"
    cache = {field: next(iter(caches.values()), None)}
    return kind(sequences=search.ids, scores=search.scores, logits=search.logits, **cache)


def _trace_a_longer_prompt(
    forward: CompiledForward, search: Search, model_kwargs: Mapping[str, object]
) -> None:
    """A prompt of one token runs as a step. The first longer one must not be a later stall."""
    inputs = _next_inputs(forward.model, search, model_kwargs)
    tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
    if all(each.shape[1:] == (1,) for each in tensors.values()):
        with contextlib.suppress(UntraceableError):
            forward.find((), inputs | {name: each.repeat(1, 2) for name, each in tensors.items()})


def _next_inputs(
    model: "PreTrainedModel", search: Search, model_kwargs: Mapping[str, object]
) -> dict[str, object]:
    inputs = model.prepare_inputs_for_generation(search.ids, next_sequence_length=1, **model_kwargs)
    return {**inputs, "return_dict": True}


def _run_steps(forward: CompiledForward, search: Search, model_kwargs: dict[str, object]) -> None:
    """Decodes for as long as one program serves, which may be for no token at all."""
    prefix = "decoder_" * forward.model.config.is_encoder_decoder
    ids, mask, positions = (prefix + n for n in ("input_ids", "attention_mask", "position_ids"))
    with contextlib.ExitStack() as stack:
        try:
            call, (runner, holds) = forward.find(
                (), _next_inputs(forward.model, search, model_kwargs)
            )
            places = call.signature.places
            is_known = places.keys() <= {ids, mask, positions, "attention_mask"}
            # A step that creates a recurrent state is not the one that follows it.
            is_known &= bool(call.cache and dict(call.cache.spec.states) == runner.program.states)
            if not (
                is_known and call.signature.is_step and isinstance(runner.program.result, Built)
            ):
                return
            session = stack.enter_context(runner.session(call))
        except UntraceableError:
            # The caller's own call of the model meets this again, and reports it.
            return
        logits = runner.program.outputs.index(cast(Name, runner.program.result.fields["logits"]))
        arguments, start = call.tensors, search.ids.shape[1]
        ones = arguments[places[mask]].new_ones(len(search.ids), 1) if mask in places else None
        # The first token waits until now, so that a trace of the step is no stall in the text.
        search.send()
        while holds(session.sizes):
            arguments[places[ids]] = search.add(cast(Tensor, session.run(arguments)[logits]))
            search.send()
            if search.is_done:
                return
            if ones is not None:
                arguments[places[mask]] = torch.cat([arguments[places[mask]], ones], dim=-1)
            if positions in places:
                arguments[places[positions]] = arguments[places[positions]] + 1
            session.reserve()
    _catch_up(forward.model, model_kwargs, search.ids.shape[1] - start)


def _catch_up(model: "PreTrainedModel", model_kwargs: dict[str, object], tokens: int) -> None:
    for _ in range(tokens):
        model._update_model_kwargs_for_generation({}, model_kwargs, model.config.is_encoder_decoder)
