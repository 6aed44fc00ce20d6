"""Guesses that the text goes on as it did after its last words' earlier occurrence."""

from collections import defaultdict

_MOST_OCCURRENCES, _LONGEST = 32, 16


class Lookup:
    def __init__(self, tokens: list[int]) -> None:
        """The caller appends to `tokens`."""
        self._tokens, self._indexed = tokens, 2
        self._ends: dict[tuple[int, int], list[int]] = defaultdict(list)

    def guess(self, count: int) -> tuple[list[int], int]:
        """Returns so many tokens or none, and the length of the match that they follow."""
        tokens, size = self._tokens, len(self._tokens)
        for end in range(self._indexed, size):
            self._ends[tokens[end - 2], tokens[end - 1]].append(end)
        self._indexed = max(self._indexed, size)

        def match(end: int) -> int:
            longest = min(end, _LONGEST)
            return next(
                (n for n in range(2, longest) if tokens[end - 1 - n] != tokens[-1 - n]), longest
            )

        ends = self._ends.get((tokens[-2], tokens[-1]), []) if size > 2 else []
        if not ends:
            return [], 0
        length, end = max((match(end), end) for end in ends[-_MOST_OCCURRENCES:])
        # A match that reaches the end of the text is a repeat, and goes round again.
        return [tokens[end + i % (size - end)] for i in range(count)], length
