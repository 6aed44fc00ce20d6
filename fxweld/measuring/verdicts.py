"""Keeps each verdict in the user's cache folder, so that a site is measured once on a card."""

import contextlib
import json
import warnings
from collections.abc import Callable

from filelock import FileLock

from fxweld import cache
from fxweld.graph.regions import Verdict
from fxweld.kernels.gpu.matmul import tiles
from fxweld.lowerings.lowering import forget_plans
from fxweld.measuring import torch_private


class UnmeasuredError(Exception):
    """The original itself could not be run, as for lack of memory. A later process tries again."""


def find(card: str, key: str, measure: Callable[[], Verdict]) -> Verdict:
    own = json.dumps(_on_this_machine(card, key, measure))
    return Verdict(*json.loads(torch_private.first_among_ranks(key, own)))


def _on_this_machine(card: str, key: str, measure: Callable[[], Verdict]) -> Verdict:
    path = cache.folder_for(card) / "verdicts" / f"{key}.json"
    with contextlib.ExitStack() as stack:
        is_kept = True
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                # One process measures at a time, so that none disturbs another's clock.
                stack.enter_context(FileLock(path.parent / "lock"))
        except OSError as error:
            is_kept = False
            message = (
                f"fxweld measures in every process, until FXWELD_CACHE_DIR is writable: {error}"
            )
            warnings.warn(message, stacklevel=2)
        # Another process may have measured tiles meanwhile.
        tiles.forget_tables()
        forget_plans()
        with contextlib.suppress(OSError, ValueError, TypeError):
            return Verdict(*json.loads(path.read_bytes()))
        try:
            verdict = measure()
        except UnmeasuredError as error:
            return Verdict(False, f"it could not be measured: {error}")
        if is_kept and not verdict.is_fault:
            cache.write(path, json.dumps(verdict).encode())
        return verdict
