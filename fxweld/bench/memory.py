"""Peak memory: of one call, and of a process that builds a model, compiles it and decodes."""

import itertools
import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from fxweld import torch_private
from fxweld.backend import Backend
from fxweld.bench import decode
from fxweld.bench.results import Ratio, Row
from fxweld.measuring import timing


def allocated_by(work: timing.Work, device: torch.device) -> int:
    """Returns the most bytes that a call holds at once, by torch's allocator."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    return max(itertools.accumulate(torch_private.allocation_changes(profile)))


def _peak(name: str, peer: str, device: torch.device) -> float:
    with torch.no_grad():
        model = decode.build(name, device)
        backend = Backend(strict=True) if peer == "fxweld" else peer
        step = decode.stepper(model, decode.compiled(model, backend), batch=1)
        for _ in range(32):
            step()
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved() / 2**20
    return peak_resident()


def peak_resident() -> float:
    """Returns this process's peak RSS in MiB. getrusage would include the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


def peaks(device: torch.device) -> Iterator[Row]:
    name, figures = decode.MODELS[device.type][0], {}
    # Each runs twice, so that the compile cache is warm and the compiler's own peak is left out.
    for peer in ("inductor", "fxweld") * 2:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            figures[peer] = fresh_process.submit(_peak, name, peer, device).result()
    ratio = Ratio("/ Inductor", figures["fxweld"] / figures["inductor"], at_most=1.05)
    yield Row(f"{name}, batch 1", figures, [ratio], unit="MiB")
