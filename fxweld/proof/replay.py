"""The graph-replay stress, written once for simulated graphs and for real ones."""

import random
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from fxweld.proof.accuracy import expect, naming
from fxweld.weights.prepack import refresh

Forward = Callable[[Tensor], Tensor]

# These lie on both sides of the small-M threshold and of each tile height. They rise, so that a
# cached buffer would be reallocated.
BATCH_SIZES = (1, 4, 8, 17, 32, 33, 48)
_UNCAPTURED_BATCH = 96


class Graph(Protocol):
    def replay(self) -> Tensor:
        """Runs on the present contents of the tensor that was captured as the input."""


G = TypeVar("G", bound=Graph)


class Graphs(Protocol[G]):
    """A way to capture and replay."""

    def capture(self, forward: Forward, x: Tensor, *, own_pool: bool = False) -> G: ...

    def churn(self, rng: random.Random) -> Callable[[], bool]:
        """Poisons free memory and allocates sentinels; the result says if they are intact."""

    def replay_on_two_streams(self, first: G, second: G) -> tuple[Tensor, Tensor]: ...


def stress(
    model: nn.Module,
    forward: Forward,
    width: int,
    graphs: Graphs[G],
    replays: int,
    sizes: tuple[int, ...] = BATCH_SIZES,
) -> None:
    """Each replay of `forward`, which runs `model`, must be bit-equal to the uncaptured call."""
    rng, like = random.Random(0), next(model.parameters())
    torch.manual_seed(0)

    def fresh(rows: int) -> Tensor:
        return like.new_empty(rows, width).normal_()

    def expect_uncaptured(replayed: Tensor, x: Tensor) -> None:
        expect(torch.equal(replayed, forward(x)), "the replay differs from the uncaptured call")

    inputs = {rows: fresh(rows) for rows in sizes}
    captured = {rows: graphs.capture(forward, x) for rows, x in inputs.items()}
    pair = [(x, graphs.capture(forward, x, own_pool=True)) for x in (fresh(4), fresh(4))]
    forward(fresh(_UNCAPTURED_BATCH))

    order = list(sizes)  # the graph that was captured last goes first
    for step in range(replays):
        rows = order.pop()
        order = order or rng.sample(sizes, len(sizes))
        # Disturbances are frequent early and rare later, or a long run would be all repacking.
        eventful = step < 2 * len(sizes) or step % 50 == 0
        if eventful and step % 3 == 1:
            _update_weights(model)
        inputs[rows].normal_()
        sentinels_intact = graphs.churn(rng) if eventful or step % 10 == 0 else lambda: True
        with naming(f"replay {step}, {rows} rows"):
            replayed = captured[rows].replay().clone()
            expect(sentinels_intact(), "the replay wrote to memory that it does not own")
            expect_uncaptured(replayed, inputs[rows])
        if eventful and step % 7 == 2:
            for x, _ in pair:
                x.normal_()
            results = graphs.replay_on_two_streams(pair[0][1], pair[1][1])
            with naming(f"two streams, after replay {step}"):
                for (x, _), result in zip(pair, results, strict=True):
                    expect_uncaptured(result, x)


def _update_weights(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.copy_(parameter.roll(1, -1).neg())
    for mask in model.buffers():
        mask.copy_(mask.roll(mask.shape[-1] // 3, -1))
    refresh(model)
