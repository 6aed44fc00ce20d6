"""Runs each stage in a process of its own, so that a fault or a hang costs that stage alone."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import torch

from fxweld import cache
from fxweld.bench import results
from fxweld.bench.results import Failure
from fxweld.bench.survey import journal
from fxweld.bench.survey.journal import BEGUN, CUT_SHORT, DONE, FAILED, Journal
from fxweld.bench.survey.stages import Survey, stages
from fxweld.proof.outcomes import Outcome

# A process takes about this long to start.
_LEAST_SECONDS = 10


def run(survey: Survey, folder: Path, minutes: float) -> int:
    """Returns the exit status, which is 1 if a stage failed."""
    deadline = time.monotonic() + 60 * minutes
    with survey.setting():
        shares = {name: stage.share for name, stage in stages(survey).items()}
    machine = f"{results.machine(survey.device)}, fxweld {cache.source_digest()[:8]}"
    states = journal.begin(folder, machine).states
    print(machine, flush=True)
    # Untried stages come first. One that overran its share then gets all that is left.
    queue = sorted((n for n in shares if states.get(n) != DONE), key=states.__contains__)
    try:
        for name in queue:
            if (left := deadline - time.monotonic()) < _LEAST_SECONDS:
                break
            limit = left if name in states else min(left, 60 * minutes * shares[name])
            state = _in_a_process(survey, folder, name, limit)
            queue += [name] * (state == CUT_SHORT and name not in states)
            states[name], now = state, Journal(folder)
            lines = f"{name}: {state}", journal.tables(now.rows[name].values()), *now.failures[name]
            print(*filter(None, lines), sep="\n", flush=True)
            journal.write_page(folder, shares)
    except KeyboardInterrupt:
        return results.INTERRUPTED
    finally:
        journal.write_page(folder, shares)
        print(f"The figures are in {folder / journal.PAGE}.")
        if left_over := sum(states.get(name) != DONE for name in shares):
            print(
                f"{left_over} of {len(shares)} stages are not done. Run it again to resume. "
                "A stage that was cut short starts anew, so it may need more --minutes."
            )
    return int(FAILED in states.values())


def _in_a_process(survey: Survey, folder: Path, name: str, seconds: float) -> str:
    journal.add_state(folder, name, BEGUN)
    process = multiprocessing.get_context("spawn").Process(
        target=_stage, args=(survey, folder, name)
    )
    process.start()
    assert process.pid
    try:
        process.join(seconds)
        status = process.exitcode
    finally:
        # Its group has the compilers' workers too.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    if status:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        journal.add_result(
            folder, name, Failure(name, Outcome(False, f"FAILED: its process died ({how})"))
        )
    state = FAILED if Journal(folder).failures[name] else CUT_SHORT if status is None else DONE
    journal.add_state(folder, name, state)
    return state


def _stage(survey: Survey, folder: Path, name: str) -> None:
    os.setsid()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    with survey.setting(), torch.no_grad():
        try:
            for result in stages(survey)[name].run():
                journal.add_result(folder, name, result)
        except Exception as error:  # noqa: BLE001 (it is reported in full, as a failure)
            journal.add_result(folder, name, Failure.of(name, error))


def _end_with_the_parent() -> None:
    """A stage that outlived a dropped connection would hold the GPU through the next run."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
