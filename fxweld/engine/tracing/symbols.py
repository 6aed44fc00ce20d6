"""The symbolic sizes of a trace, and the condition under which the trace holds.

torch takes a symbolic size to be at least 2, and so answers `batch == 1` without a guard. In the
model's own code such an answer chooses a branch, so it becomes part of the condition. Inside an
operation it only chooses strides or broadcasts, and the recorded call is right for 0 and 1 too.
The exceptions are a slice, whose bounds are clamped to a size, and `squeeze`.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import sympy
import torch

from fxweld.engine.program import FIXED_SIZES, NUMBER, Size, Sizes
from fxweld.engine.tracing import torch_private
from fxweld.engine.tracing.layer_index import LayerIndex

_MAY_BE_ZERO = "past", "first_", "kept_"
_SLICES, _SQUEEZES = ("__getitem__", "__setitem__"), ("squeeze", "squeeze_")


class Symbols:
    def __init__(self, sizes: Sizes, fixed: Mapping[str, int]) -> None:
        """The `fixed` sizes get no symbols."""
        self.decisions = torch_private.Decisions()
        self.mode = torch_private.fake_mode(self.decisions)
        self._fixed, self._names = dict(fixed), {}
        self._values: dict[str, int] = dict(fixed)
        self._numbers = {name: n for name, n in sizes.items() if name.startswith(NUMBER)}
        for name, hint in sizes.items():
            if name not in fixed and name not in self._numbers:
                number = self.decisions.symbol(name, hint, name.startswith(_MAY_BE_ZERO))
                self._values[name] = number
                self._names[torch_private.expression(number)] = sympy.Symbol(name, integer=True)
        self._values["total"] = self["past"] + self["tokens"]

    def __getitem__(self, name: str) -> int:
        return self._values[name]

    def number(self, name: str) -> LayerIndex:
        """A stand-in for a `Number`. Once it is read, the trace holds for that value alone."""
        value = self._numbers[name]
        return LayerIndex(value, functools.partial(self._fixed.__setitem__, name, value))

    def size(self, number: torch_private.Number) -> Size:
        return Size(torch_private.printed(torch_private.expression(number), self._names))

    def depends_on_a_length(self, example: object) -> bool:
        examples = example if isinstance(example, list | tuple) else [example]
        sizes = (size for t in examples if isinstance(t, torch.Tensor) for size in t.shape)
        symbolic = (torch_private.expression(s) for s in sizes if isinstance(s, torch.SymInt))
        return any(self._names[s].name not in FIXED_SIZES for e in symbolic for s in e.free_symbols)

    @contextlib.contextmanager
    def in_operation(self, name: str = "") -> Iterator[None]:
        answers, start = self.decisions.answers, len(self.decisions.answers)
        try:
            yield
        finally:
            if name in _SLICES:
                # Where a bound equals the size, it is the same whether it is clamped or not.
                answers[start:] = (f.weak for f in answers[start:] if _compares_sizes(f))
            elif name not in _SQUEEZES:
                del answers[start:]

    def facts(self) -> tuple[str, ...]:
        guards = (each for each in self.decisions.guarded() if not _rules_out_one(each))
        facts = dict.fromkeys((*self.decisions.answers, *guards))
        texts = [torch_private.printed(fact, self._names) for fact in facts]
        texts += (f"{name} == {size}" for name, size in self._fixed.items())
        return tuple(dict.fromkeys(texts))


def _compares_sizes(fact: sympy.Basic) -> bool:
    """Whether it is an inequality of sums of sizes. One about strides has products."""
    if not isinstance(fact, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
        return False
    terms = (fact.lhs - fact.rhs).as_coefficients_dict().items()
    return all(term == 1 or (term.is_Symbol and abs(factor) == 1) for term, factor in terms)


def _rules_out_one(guard: sympy.Basic) -> bool:
    """Whether it says no more than that a size, such as `tokens - 1`, is not 0 or 1."""
    return isinstance(guard, sympy.Ne) and any(side in (0, 1) for side in guard.args)
