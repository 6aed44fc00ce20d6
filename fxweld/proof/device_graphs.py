"""Real CUDA and HIP graphs: a user's own `torch.cuda.graph`, and mode="reduce-overhead"."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxweld.proof import torch_private
from fxweld.proof.accuracy import expect
from fxweld.proof.replay import Forward
from fxweld.proof.torch_private import POISON


@dataclass(frozen=True)
class DeviceGraph:
    replay: Callable[[], Tensor]


class _OnDevice:
    concurrent = True

    def __init__(self) -> None:
        torch.cuda.empty_cache()
        self.streams = torch.cuda.Stream(), torch.cuda.Stream()

    def churn(self, rng: random.Random) -> Callable[[], bool]:
        torch.cuda.synchronize()
        for block in torch_private.free_device_blocks():
            block.fill_(POISON)
        sizes = [rng.randrange(1, 2 ** rng.randrange(9, 23)) for _ in range(16)]
        blocks = [torch.full((size,), POISON, dtype=torch.uint8, device="cuda") for size in sizes]
        sentinels = rng.sample(blocks, len(blocks) // 2)
        return lambda: bool(torch.cat(sentinels).eq(POISON).all())

    def replay_on_two_streams(
        self, first: DeviceGraph, second: DeviceGraph
    ) -> tuple[Tensor, Tensor]:
        results = []
        torch.cuda.synchronize()
        for graph, stream in zip((first, second), self.streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(graph.replay().clone())
            if not self.concurrent:
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        return results[0], results[1]


class UserGraphs(_OnDevice):
    def __init__(self) -> None:
        super().__init__()
        self.pool = torch.cuda.graph_pool_handle()

    def capture(self, forward: Forward, x: Tensor, *, own_pool: bool = False) -> DeviceGraph:
        # cuBLAS keeps a workspace for each stream, so concurrent graphs need two.
        stream = torch.cuda.Stream() if own_pool else self.streams[0]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            forward(x)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=None if own_pool else self.pool, stream=stream):
            output = forward(x)

        def replay() -> Tensor:
            graph.replay()
            return output

        return DeviceGraph(replay)


class InductorGraphs(_OnDevice):
    # All of Inductor's graphs share one pool, so two streams may only take turns.
    concurrent = False

    def __init__(self, compiled: Forward) -> None:
        """`compiled` is the uncaptured call's model and passes, under mode="reduce-overhead"."""
        super().__init__()
        self.compiled = compiled

    def capture(self, forward: Forward, x: Tensor, *, own_pool: bool = False) -> DeviceGraph:
        def replay() -> Tensor:
            torch.compiler.cudagraph_mark_step_begin()
            return self.compiled(x)

        before = torch_private.recorded_graph_count()
        for _ in range(3):  # warm up, record, replay
            replay()
        # The graphs for two streams have a batch size that is recorded already.
        expect(own_pool or torch_private.recorded_graph_count() > before, "no graph was recorded")
        return DeviceGraph(replay)
