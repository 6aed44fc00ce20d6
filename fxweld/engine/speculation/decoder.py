"""Runs a model on a few tokens of one sequence, at the end of a cache that can be taken back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from fxweld.engine.forward import CompiledForward
from fxweld.engine.kv_cache import OpenCache
from fxweld.engine.program import KEYS_AND_VALUES, Built, Name, Program, Source, UntraceableError
from fxweld.engine.runner import Session

_IDS, _MASK, _POSITIONS = "input_ids", "attention_mask", "position_ids"
_MATMULS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "grouped_mm"}


def _varying_matmul(program: Program, ids: Source) -> str | None:
    """Names a matmul whose bits for one token could depend on how many tokens a pass has."""
    from_tokens = {name for name, source in program.inputs.items() if source == ids}
    from_tokens |= {n for n, source in program.inputs.items() if source.kind in KEYS_AND_VALUES}
    for step in program.steps:
        if from_tokens.isdisjoint(step.reads):
            continue
        from_tokens.add(step.name)
        name = getattr(step.target, "__name__", str(step.target)).partition(".")[0].strip("_")
        is_ours = getattr(step.target, "namespace", None) == "fxweld"
        if is_ours and step.grows and "linear" in name:
            return "it projects its whole cache at each step"
        if not is_ours and name in _MATMULS:
            return f"torch runs a {name} of it"
    return None


class Decoder:
    """It is made from the arguments of the next step, while their cache is up to date."""

    def __init__(
        self, forward: CompiledForward, inputs: Mapping[str, object], takes_several: bool
    ) -> None:
        """Raises UntraceableError if the model has no such programs."""
        self._found = [forward.find((), inputs)]
        call = self._found[0][0]
        self._places = call.signature.places
        if (
            not call.cache
            or not call.signature.is_step
            or self._places.keys() - {_IDS, _MASK, _POSITIONS}
        ):
            raise UntraceableError("its step takes more than tokens, a mask, positions and a cache")
        if any(states.conv or states.recurrent for _, states in call.cache.spec.states):
            raise UntraceableError("its recurrent states could not take a wrong guess back")
        self.cache: OpenCache = call.cache
        self._first = {name: call.tensors[place] for name, place in self._places.items()}
        self._start = call.cache.past
        if takes_several:
            every = {"logits_to_keep": 0} if "logits_to_keep" in inputs else {}
            self._found.append(forward.find((), {**inputs, **self._arguments([0, 0]), **every}))
        self._sessions: dict[int, Session] = {}

    def require_exact(self) -> None:
        """On a CPU, a pass of several tokens must give each the bits that a step would."""
        for call, found in self._found if self._first[_IDS].is_cpu else ():
            ids = Source("argument", call.signature.places[_IDS])
            if cause := _varying_matmul(found.runner.program, ids):
                raise UntraceableError(f"{cause}, so a guess could change its logits")

    def open(self, shared: OpenCache | None = None) -> None:
        """With another decoder's cache, it reads and writes that one's keys and values."""
        self.cache = shared or self.cache
        if not shared:
            self.cache.open(self._found[0][1].runner.program, None)

    def close(self) -> None:
        for session in self._sessions.values():
            session.release()
        self.cache.close()

    def _arguments(self, tokens: Sequence[int]) -> dict[str, Tensor]:
        first, ahead = self._first, self.cache.past - self._start
        own = {_IDS: first[_IDS].new_tensor([tokens])}
        if _MASK in first:
            own[_MASK] = torch.cat(
                [first[_MASK], first[_MASK].new_ones(1, ahead + len(tokens) - 1)], 1
            )
        if _POSITIONS in first:
            steps = torch.arange(ahead, ahead + len(tokens), device=first[_POSITIONS].device)
            own[_POSITIONS] = first[_POSITIONS] + steps
        return own

    def has_run(self, count: int) -> bool:
        return count in self._sessions

    def run(self, tokens: Sequence[int]) -> Tensor | None:
        """Returns the logits, [1, tokens, vocabulary], or None if no program serves these sizes."""
        count = len(tokens)
        call, (runner, holds) = self._found[count > 1]
        if count not in self._sessions:
            own = dataclasses.replace(call, sizes=call.sizes | {"tokens": count}, cache=self.cache)
            self._sessions[count] = Session(runner, own, recurs=True)
        session, result = self._sessions[count], runner.program.result
        session.reserve()
        if not holds(session.sizes) or not isinstance(result, Built):
            return None
        arguments = self._arguments(tokens)
        outputs = session.run(
            [arguments[name] for name in sorted(self._places, key=self._places.__getitem__)]
        )
        return cast(
            Tensor, outputs[runner.program.outputs.index(cast(Name, result.fields["logits"]))]
        )
