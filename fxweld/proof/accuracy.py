"""The standard of accuracy: against fp64, at most twice eager's error in the same dtype."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import Argument, map_aggregate


class Mismatch(AssertionError):
    """Something that fxweld promises does not hold."""


def expect(condition: object, failure: str) -> None:
    if not condition:
        raise Mismatch(failure)


@contextlib.contextmanager
def naming(case: str) -> Iterator[None]:
    """Says in which case a mismatch, or any other error, arose."""
    try:
        yield
    except Mismatch as mismatch:
        raise Mismatch(f"{case}: {mismatch}") from mismatch
    except Exception as error:
        error.add_note(f"In the case: {case}")
        raise


def in_fp64(args: Sequence[Argument]) -> tuple[Argument, ...]:
    def widen(arg: Argument) -> Argument:
        return arg.double() if isinstance(arg, Tensor) and arg.is_floating_point() else arg

    return map_aggregate(tuple(args), widen)


def expect_close(
    actual: Tensor, eager: Tensor, oracle: Tensor, computed_in: torch.dtype | None = None
) -> None:
    """Pass the operands' dtype as `computed_in` where the result, such as a loss, is wider."""
    found, wanted = ((t.shape, t.dtype, t.device) for t in (actual, eager))
    expect(found == wanted, f"the result is {found}, and eager's is {wanted}")
    if not (actual.numel() and actual.is_floating_point()):
        expect(torch.equal(actual, eager), "the result is not eager's")
        return
    # A NaN is right just where eager has one, as in a softmax over nothing but -inf.
    undefined = eager.isnan() & oracle.isnan()
    expect(actual[undefined].isnan().all(), "the result has a number where eager has NaN")
    actual, eager, oracle = (t.masked_fill(undefined, 0) for t in (actual, eager, oracle))
    error, eager_error = (float((t.double() - oracle).abs().max()) for t in (actual, eager))
    # Eager may be exact by luck: allow for a few roundings at the results' own scale.
    dtype = computed_in or actual.dtype
    roundings = 8 if dtype == torch.float32 else 1
    floor = roundings * torch.finfo(dtype).eps * max(float(oracle.abs().max()), 1.0)
    expect(
        error <= 2 * eager_error + floor, f"error {error:.3g}, against eager's {eager_error:.3g}"
    )


def expect_like_reference(
    actual: Tensor | Sequence[Tensor], reference: Callable[..., Any], *args: Any
) -> None:
    with torch.no_grad():
        eager, oracle = reference(*args), reference(*in_fp64(args))
    if isinstance(actual, Tensor):
        expect_close(actual, eager, oracle)
        return
    for place, results in enumerate(zip(actual, eager, oracle, strict=True)):
        with naming(f"result {place}"):
            expect_close(*results, computed_in=args[0].dtype)
