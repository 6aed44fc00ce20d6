"""The decode loop that speculates.

    tokens      ... t        g1   g2   g3           one pass reads t and the guesses
    logits          for g1   g2   g3   the next

The search takes each row of logits in turn, as if it came from a step of its own, and goes on while
it chooses what was guessed. So no processor, criterion, streamer or random number can tell.
"""

import contextlib
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fxweld import tracing
from fxweld.engine.forward import CompiledForward
from fxweld.engine.notices import Notices
from fxweld.engine.program import UntraceableError
from fxweld.engine.search import Search
from fxweld.engine.speculation import drafts
from fxweld.engine.speculation.decoder import Decoder
from fxweld.engine.speculation.drafts import Draft, Drafter
from fxweld.engine.speculation.estimates import COUNTS, Costs, Odds
from fxweld.engine.speculation.lookup import Lookup
from fxweld.report import Report, Site
from fxweld.weights.calibration.text import context_length
from fxweld.weights.layers import QuantWeight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

KIND = "speculation"
# What a further token adds to a pass, as a share of a step, until that has been measured.
_DENSE_SLOPE, _QUANTIZED_SLOPE = 0.04, 0.12
# Guessing must promise this much, since its estimates are noisy.
_LEAST_GAIN = 1.05
_MOST_DRAFTED = 11


@dataclass
class Tally:
    """What the last call did."""

    guessed: int = 0
    accepted: int = 0
    passes: int = 0
    added_bytes: int = 0


class Speculator:
    """It serves one model, and keeps its draft and its costs between calls."""

    def __init__(
        self, source: "bool | PreTrainedModel", most_guesses: int = COUNTS[-1] - 1
    ) -> None:
        """With False, it only looks up the context."""
        self._source, self._most = source, min(most_guesses, COUNTS[-1] - 1)
        self._made_for: object = None
        self._draft: Draft | None = None
        self._no_draft = ""
        self._costs = Costs(_DENSE_SLOPE, 1)
        self._notices = Notices()
        self.tally = Tally()

    def decode(
        self, forward: CompiledForward, search: Search, inputs: Mapping[str, object]
    ) -> None:
        """Decodes for as long as it can speculate, which may be for no token at all."""
        self.tally, name = Tally(), type(forward.model).__name__
        with contextlib.ExitStack() as stack:
            try:
                run, note = self._start(forward, search, inputs, stack)
            except UntraceableError as error:
                reason: str | None = str(error)
            else:
                site = Site(kind=KIND, fused=True, reason=None, module="", source=name, note=note)
                tracing.note(Report(sites=[site], graph_breaks=[]))
                reason = run.finish()
        if reason:
            self.decline(forward.model, reason, self.tally)

    def decline(self, model: "PreTrainedModel", reason: str, so_far: Tally | None = None) -> None:
        self.tally = so_far or Tally()
        site = Site(kind=KIND, fused=False, reason=reason, module="", source=type(model).__name__)
        self._notices.give(site, f"fxweld does not speculate here, because {reason}.")

    def _start(
        self,
        forward: CompiledForward,
        search: Search,
        inputs: Mapping[str, object],
        stack: contextlib.ExitStack,
    ) -> tuple["_Run", str]:
        if len(search.ids) > 1:
            raise UntraceableError("it has several sequences")
        if forward.model.config.is_encoder_decoder:
            raise UntraceableError("it is an encoder-decoder")
        decoder = Decoder(forward, inputs, takes_several=True)
        decoder.require_exact()
        self._prepare(forward)
        drafter, note = None, "looks up the context"
        try:
            if self._draft:
                drafter = Drafter(self._draft, search, inputs)
                self.tally.added_bytes = size = self._draft.added_bytes
                note += f", and drafts with {self._draft.description} of {size / 2**20:.0f} MiB"
            elif self._no_draft:
                note += f"; no 4-bit copy, because {self._no_draft}"
        except UntraceableError as error:
            note += f"; no draft, because {error}"
        decoder.open()
        stack.callback(decoder.close)
        if drafter:
            drafter.open(decoder.cache)
            stack.callback(drafter.close)
        longest = min(
            search.config.max_length or sys.maxsize, context_length(forward.model) or sys.maxsize
        )
        return _Run(search, decoder, drafter, self._costs, self.tally, self._most, longest), note

    def _prepare(self, forward: CompiledForward) -> None:
        """A copy of weights that have since been trained guesses worse, and is still harmless."""
        digest = forward.state().digest
        if digest == self._made_for:
            return
        self._draft, self._no_draft = None, ""
        if self._source is True:
            try:
                self._draft = drafts.copy_in_4_bits(forward)
            except UntraceableError as error:
                self._no_draft = str(error)
        elif self._source is not False:
            self._draft = drafts.smaller(forward, self._source)
        is_quantized = any(isinstance(each, QuantWeight) for each in forward.model.modules())
        slope = _QUANTIZED_SLOPE if is_quantized else _DENSE_SLOPE
        self._costs, self._made_for = Costs(slope, self._draft.cost if self._draft else 1), digest


class _Run:
    def __init__(
        self,
        search: Search,
        decoder: Decoder,
        drafter: Drafter | None,
        costs: Costs,
        tally: Tally,
        most: int,
        longest: int,
    ) -> None:
        self._search, self._decoder, self._drafter = search, decoder, drafter
        self._costs, self._tally, self._most, self._longest = costs, tally, most, longest
        self._tokens: list[int] = search.ids[0].tolist()
        self._lookup = Lookup(self._tokens)
        self._by_match = Odds((3, 4, 6, 10, 16), (0.35, 0.5, 0.6, 0.75, 0.85, 0.93))
        self._by_confidence = Odds((0.3, 0.5, 0.7, 0.9), (0.45, 0.6, 0.75, 0.9, 0.97))
        self._of_the_draft = Odds((), (0.8,))

    def finish(self) -> str | None:
        """Returns the reason, if it stops before the search is done."""
        search, decoder, cache = self._search, self._decoder, self._decoder.cache
        search.send()
        while not search.is_done:
            if cache.reversible_tokens < 1:
                return "its sliding window is full, so a wrong guess could not be taken back"
            past, known = cache.past, len(self._tokens)
            room = min(
                self._most, cache.reversible_tokens - 1, self._longest - max(known, past + 1) - 1
            )
            try:
                guesses, evidence, odds = self._guess(max(room, 0))
                cache.advance(past - cache.past)
                is_bound, start = decoder.has_run(len(guesses) + 1), time.perf_counter()
                if (logits := decoder.run([self._tokens[-1], *guesses])) is None:
                    return "its code depends on the exact number of tokens"
                for place, guess in enumerate([*guesses, None]):
                    self._tokens.append(int(search.add(logits[:, place : place + 1])))
                    if is_bound and not place:
                        self._costs.note_pass(len(guesses) + 1, time.perf_counter() - start)
                    search.send()
                    if guess is not None:
                        self._note(odds, evidence[place], guess == self._tokens[-1])
                    if search.is_done or guess != self._tokens[-1]:
                        break
            finally:
                # The cache ends as steps would have left it, whatever a callback raises.
                cache.advance(past + len(self._tokens) - known - cache.past)
            if self._drafter and odds is self._by_confidence:
                self._drafter.rewind(cache.past)
            self._tally.guessed += len(guesses)
            self._tally.passes += 1
        return None

    def _note(self, odds: Odds, evidence: float, is_accepted: bool) -> None:
        odds.note(evidence, is_accepted)
        if odds is self._by_confidence:
            self._of_the_draft.note(0, is_accepted)
        self._tally.accepted += is_accepted

    def _guess(self, room: int) -> tuple[list[int], list[float], Odds]:
        """Returns the guesses of whichever source promises the most, and the evidence for each."""
        guesses, match = self._lookup.guess(room)
        evidence: list[float] = list(range(match, match + len(guesses)))
        rate, count = self._costs.best(list(map(self._by_match.of, evidence)))
        chance = self._of_the_draft.of(0)
        drafted, _ = self._costs.best([chance] * min(room, _MOST_DRAFTED), self._costs.draft)
        self._by_match.relax()
        self._of_the_draft.relax()
        if self._drafter and drafted > max(rate, _LEAST_GAIN):
            return *self._draft(self._drafter, room, drafted), self._by_confidence
        return guesses[: count * (rate > _LEAST_GAIN)], evidence, self._by_match

    def _draft(self, drafter: Drafter, room: int, rate: float) -> tuple[list[int], list[float]]:
        """Goes on for as long as a further guess is likely to yield more than its time would."""
        costs, most = self._costs, min(room, drafter.begin(self._tokens), _MOST_DRAFTED)
        if room and most < 1:
            # Its window is full, or its positions have run out.
            self._drafter = None
        guesses, evidence, chance = list[int](), list[float](), 1.0
        while len(guesses) < most:
            added = costs.draft + costs.of(len(guesses) + 1) - costs.of(len(guesses))
            if guesses and chance * self._of_the_draft.of(0) < rate * added:
                break
            start = time.perf_counter()
            if (found := drafter.guess((guesses or self._tokens)[-1])) is None:
                break
            costs.note_draft(time.perf_counter() - start)
            guesses.append(found[0])
            evidence.append(found[1])
            chance *= self._by_confidence.of(found[1])
        return guesses[: max(n for n in COUNTS if n <= len(guesses) + 1) - 1], evidence
