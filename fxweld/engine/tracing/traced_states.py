"""A recurrent layer of the traced cache. transformers' own methods run on inputs of the graph."""

from typing import NamedTuple

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from fxweld.engine import recurrent
from fxweld.engine.program import STATE_KINDS, Kind, Source, StateEntry, States, UntraceableError
from fxweld.engine.tracing.layers import Layers
from fxweld.engine.tracing.torch_private import untraced


class _Count(NamedTuple):
    """Stands for the layer's count of tokens, which is kept outside the program."""

    owner: "StateLayer"

    def add_(self, tokens: int) -> None:
        self.owner.count(tokens)


class StateLayer(LinearAttentionLayer):
    def __init__(self, tracer: Layers, index: int, held: States) -> None:
        LinearAttentionLayer.__init__(self)
        self._tracer, self._place = tracer, index
        self.was_asked = self.is_counted = False
        self._inputs: dict[Kind, Tensor] = {}
        if recurrent.COUNT in vars(self):
            setattr(self, recurrent.COUNT, _Count(self))
        self.become(held, is_counted=False)
        self._attributes = {*vars(self), "_attributes"}

    def become(self, states: States, is_counted: bool) -> None:
        for kind in STATE_KINDS:
            if entry := getattr(states, kind):
                self._hold(kind, entry)
        self.has_previous_state[0], self.is_counted = states.has_previous, is_counted
        self.states = states

    def _hold(self, kind: Kind, entry: StateEntry) -> None:
        recorder = self._tracer.recorder
        shape = recorder.symbols["batch"], *entry.shape
        self._inputs[kind] = recorder.empty(Source(kind, self._place), shape, entry)
        getattr(self, f"{kind}_states")[0] = self._inputs[kind]
        getattr(self, f"is_{kind}_states_initialized")[0] = True
        if kind == "conv":
            self.conv_kernel_size[0] = entry.shape[-1]
            self.dtype, self.device = entry.dtype, entry.device

    def _note(self) -> None:
        """The layers that share this one's graph end as it does."""
        self.states = self.states._replace(has_previous=self.has_previous_state[0])
        self._tracer.visit.states = self.states, self.is_counted

    def lazy_initialization(
        self,
        conv_states: Tensor | None = None,
        recurrent_states: Tensor | list[Tensor] | None = None,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
    ) -> None:
        last = recurrent_states[0] if isinstance(recurrent_states, list) else recurrent_states
        for kind, like in zip(STATE_KINDS, (conv_states, last), strict=True):
            if like is None:
                continue
            if like.shape[0] != self._tracer.recorder.symbols["batch"]:
                raise UntraceableError("it does not keep one recurrent state for each sequence")
            if kind == "conv" and conv_kernel_size is not None:
                with untraced():
                    like = like.new_empty((*like.shape[:-1], conv_kernel_size))
            entry = recurrent.entry_of(like)
            self._hold(kind, entry)
            held = self.states
            self.states = (
                held._replace(conv=entry) if kind == "conv" else held._replace(recurrent=entry)
            )
        self._note()

    def update_conv_state(self, *args: object, **kwargs: object) -> Tensor:
        result = LinearAttentionLayer.update_conv_state(self, *args, **kwargs)
        self._note()
        return result

    def count(self, tokens: int) -> None:
        if self.is_counted or tokens != self._tracer.recorder.symbols["tokens"]:
            raise UntraceableError("a recurrent layer does not count each token once")
        self.is_counted = True
        self._note()

    def get_seq_length(self) -> int:
        symbols, self.was_asked = self._tracer.recorder.symbols, True
        return symbols["total" if self.is_counted else "past"]

    def require_plain_use(self) -> None:
        is_plain = (
            vars(self).keys() <= self._attributes
            and self.has_previous_state == {0: self.states.has_previous}
            and all(getattr(self, f"{k}_states")[0] is self._inputs.get(k) for k in STATE_KINDS)
            and not self.record_past
        )
        if not is_plain:
            raise UntraceableError("it sets a recurrent layer's state, and not through `update`")
