"""Times peers in turn, round after round, so that a machine's drift falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from fxweld.kernels.gpu.runtime import graphs

Work = Callable[[], object]
Clock = Callable[[], float]

# A copy of this size measures a GPU's bandwidth.
_COPIED_BYTES = 1 << 30
# This is several times any GPU's last-level cache but an MI300's, which it fills.
_FLUSH_BYTES = 1 << 28


def interleaved(
    peers: Mapping[str, Work], rounds: int, device: torch.device, captured: bool = True
) -> dict[str, float]:
    """Returns each peer's median milliseconds. A GPU is timed with a cold L2."""
    if device.type != "cuda":
        return wall_clock(peers, rounds, device)
    with torch.cuda.device(device):
        flush = torch.zeros(_FLUSH_BYTES // 4, device=device)
        ms = medians({n: _device_clock(w, flush, captured) for n, w in peers.items()}, rounds)
        # Nothing else gives back the pools of the graphs.
        torch.cuda.empty_cache()
    return ms


def can_be_captured(work: Work, device: torch.device) -> bool:
    return device.type != "cuda" or not graphs.Capturer(device).warm_up_and_watch(work)[1]


def wall_clock(peers: Mapping[str, Work], rounds: int, device: torch.device) -> dict[str, float]:
    """Returns each peer's median milliseconds as a caller sees them, with Python and launches."""

    def clock_for(work: Work) -> Clock:
        def clock() -> float:
            start = time.perf_counter()
            work()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            return (time.perf_counter() - start) * 1e3

        return clock

    return medians({name: clock_for(work) for name, work in peers.items()}, rounds)


def medians(clocks: dict[str, Clock], rounds: int) -> dict[str, float]:
    """The first round compiles and warms up, and is not counted."""
    times = [{name: clock() for name, clock in clocks.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in clocks}


def _device_clock(work: Work, flush: torch.Tensor, captured: bool) -> Clock:
    if captured:
        capturer = graphs.Capturer(flush.device)
        for _ in range(2):
            capturer.warm_up(work)
        work, _ = capturer.capture(work)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def clock() -> float:
        # Reading leaves no dirty lines to write back, and lasts until a replay is queued.
        flush.sum()
        if not captured:
            # The device then waits for each launch, so the host's time counts.
            torch.cuda.synchronize()
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return clock


def reading(weights: Sequence[torch.Tensor]) -> Work:
    """Returns work that only reads each weight once. Its time is the floor on a CPU."""
    words = [weight.reshape(-1).view(torch.int64) for weight in weights]
    return lambda: [each.sum() for each in words]


def copy_bandwidth(device: torch.device) -> float:
    """Measures a GPU's bandwidth with a large copy, in bytes read and written per millisecond."""
    source = torch.randn(_COPIED_BYTES // 4, device=device)
    copy = torch.empty_like(source)
    return 2 * source.nbytes / interleaved({"copy": lambda: copy.copy_(source)}, 20, device)["copy"]
