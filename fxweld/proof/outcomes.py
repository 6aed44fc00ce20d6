"""Runs checks so that one which fails, or whose process dies, costs its own outcome alone."""

import contextlib
import multiprocessing
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import torch

from fxweld import errors
from fxweld.proof import simulation
from fxweld.proof.accuracy import Mismatch

_SECONDS_TO_EXIT = 10


class Check(NamedTuple):
    op: str
    level: str
    prove: Callable[[], str]


class Outcome(NamedTuple):
    passed: bool
    summary: str  # one line
    traceback: str = ""  # is empty for a mismatch, whose summary says it all

    @classmethod
    def of_error(cls, error: BaseException) -> "Outcome":
        if isinstance(error, Mismatch):
            return cls(False, f"MISMATCH: {error}")
        summary = f"FAILED: {errors.summary(error)}"
        return cls(False, summary, "".join(traceback.format_exception(error)))


def attempt(prove: Callable[[], str]) -> Outcome:
    try:
        with torch.no_grad():
            return Outcome(True, f"ok: {prove()}")
    except Exception as error:  # noqa: BLE001 (it is reported in full, as a failure)
        return Outcome.of_error(error)


def in_workers(
    checks: Iterable[Check], count: int, *, interpret: bool
) -> Generator[tuple[Check, Outcome], None, None]:
    """Yields each outcome as it arrives. Closing the generator ends the workers at once.

    A pool would not do: when one of its processes dies, it fails every check that is left.
    """
    waiting = deque(checks)
    idle: list[_Worker] = []
    busy: dict[_Worker, Check] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                worker = idle.pop() if idle else _Worker(interpret)
                busy[worker] = waiting.popleft()
                worker.begin(busy[worker].prove)
            ready = wait([worker.pipe for worker in busy])
            worker = next(worker for worker in busy if worker.pipe in ready)
            outcome = worker.outcome()
            yield busy[worker], outcome
            del busy[worker]
            if outcome.passed:
                idle.append(worker)
            else:  # After a fault on a GPU, every later call of the same process fails too.
                worker.end(_SECONDS_TO_EXIT)
    finally:
        for worker in busy:
            worker.end(0)
        for worker in idle:
            worker.end(_SECONDS_TO_EXIT)


class _Worker:
    def __init__(self, interpret: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, interpret))
        self.process.start()
        other_end.close()

    def begin(self, prove: Callable[[], str]) -> None:
        # If the process has died, `outcome` says so.
        with contextlib.suppress(ConnectionError):
            self.pipe.send(prove)

    def outcome(self) -> Outcome:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
        status = self.process.exitcode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Outcome(False, f"FAILED: its process died ({how})")

    def end(self, timeout: float) -> None:
        """Kills the process unless it exits in time, which lets it remove its temporary files."""
        self.pipe.close()
        self.process.join(timeout)
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection, interpret: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    simulation.prepare_process(interpret)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            pipe.send(attempt(pipe.recv()))
