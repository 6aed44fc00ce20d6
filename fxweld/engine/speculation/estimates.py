"""What a pass costs and how often a guess holds, as running means that start from a prior."""

import bisect
import itertools
import operator
from collections.abc import Sequence

# A pass takes one of these numbers of tokens, since each has buffers of its own.
COUNTS = 1, 2, 3, 4, 5, 6, 8, 12, 16, 24


class Odds:
    """The chance that a guess is accepted, by some evidence for it."""

    def __init__(self, bounds: Sequence[float], priors: Sequence[float]) -> None:
        self._bounds, self._priors, self._chances = bounds, priors, list(priors)

    def of(self, evidence: float) -> float:
        return self._chances[bisect.bisect(self._bounds, evidence)]

    def note(self, evidence: float, is_accepted: bool) -> None:
        place = bisect.bisect(self._bounds, evidence)
        self._chances[place] += 0.08 * (is_accepted - self._chances[place])

    def relax(self) -> None:
        """It drifts back to its prior, so that a source which is not used is tried again."""
        self._chances = [
            c + 0.004 * (p - c) for c, p in zip(self._chances, self._priors, strict=True)
        ]


class Costs:
    """Each pass's time, in single steps. Ratios outlast the drift of a machine's speed."""

    def __init__(self, slope: float, draft: float) -> None:
        self.passes: dict[int, float] = {count: 1 + slope * (count - 1) for count in COUNTS}
        self.draft = draft
        self._step: float | None = None  # in seconds

    def note_pass(self, count: int, seconds: float) -> None:
        step = seconds / self.passes[count]
        if self._step is None:
            self._step = step
        # One stall of the machine must not turn speculation off.
        surprise = min(max(step / self._step, 0.5), 2)
        self._step *= surprise ** (0.3 if count == 1 else 0.05)
        for other in COUNTS[1:] if count > 1 else ():
            # A pass says most of its own count, and something of its neighbours'.
            weight = 0.2 * (min(count, other) / max(count, other)) ** 2
            self.passes[other] = max(self.passes[other] * surprise**weight, 1)

    def note_draft(self, seconds: float) -> None:
        if self._step:
            self.draft += 0.1 * (min(seconds / self._step, 2 * self.draft) - self.draft)

    def of(self, guesses: int) -> float:
        """The cost of the pass that checks so many guesses."""
        return self.passes[COUNTS[min(bisect.bisect_left(COUNTS, guesses + 1), len(COUNTS) - 1)]]

    def best(self, chances: Sequence[float], each: float = 0.0) -> tuple[float, int]:
        """The most tokens in the time of a step, and how many guesses at `each` give them."""
        tokens = list(itertools.accumulate([1.0, *itertools.accumulate(chances, operator.mul)]))
        counts = (count for count in COUNTS if count <= len(tokens))
        return max((tokens[n - 1] / (self.passes[n] + each * (n - 1)), n - 1) for n in counts)
