"""Captures work as a CUDA or HIP graph.

`torch.cuda.graph` would also synchronise and empty the allocator's cache, which a decode loop
would feel at every capture.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from fxweld import collector, torch_private

_Result = TypeVar("_Result")
# torch allows one capture at a time in a process.
_lock = threading.Lock()


class Capturer:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        # Each graph takes over the last one's memory, whose pool lives as long as a graph does.
        self._pool = torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)

    def warm_up(self, work: Callable[[], _Result]) -> _Result:
        """Runs the work, so that its kernels are built and loaded."""
        with self._on_own_stream():
            return work()

    def warm_up_and_watch(self, work: Callable[[], _Result]) -> tuple[_Result, bool]:
        """Also says whether the host waited for the device, which would end a capture in error."""
        before = torch.cuda.get_sync_debug_mode()
        with _lock, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.warm_up(work)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return result, any("called a synchronizing" in str(each.message) for each in caught)

    def capture(self, work: Callable[[], _Result]) -> tuple[Callable[[], object], _Result]:
        """Returns a replay, and the results that it fills. An earlier replay is then spoilt."""
        graph = torch.cuda.CUDAGraph()
        with (
            _lock,
            self._on_own_stream(),
            # Destroying another graph, as the collector might, would end a capture in error.
            collector.paused(),
            torch_private.own_cublas_workspace(),
        ):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                graph.capture_end()
        self._last = graph
        return graph.replay, results
