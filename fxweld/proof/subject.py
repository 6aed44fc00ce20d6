"""What the levels of proof need to know of an op."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings.lowering import forget_plans
from fxweld.torch_private import OpOverload

Context = contextlib.AbstractContextManager[Any]


@contextlib.contextmanager
def replanning(*patches: Context) -> Iterator[None]:
    """Applies patches that change how ops are planned, and keeps no plan from the other side."""
    with contextlib.ExitStack() as stack:
        stack.callback(forget_plans)
        for patch in patches:
            stack.enter_context(patch)
        forget_plans()
        yield


class Trial(NamedTuple):
    size: Any  # what the subject makes arguments from; it has a `layout`
    dtype: torch.dtype
    choice: Callable[[], Context] = contextlib.nullcontext  # of tiles and splits
    tf32: bool = False


# Chooses the trials to run. `list` takes them all.
Sample = Callable[[Iterable[Trial]], list[Trial]]


@dataclass(frozen=True)
class Maker:
    """Makes random operands."""

    dtype: torch.dtype
    device: torch.device
    layout: str

    def matrix(self, rows: int, columns: int, scale: float = 1.0) -> Tensor:
        values = (scale * torch.randn(rows, columns, device=self.device)).to(self.dtype)
        if self.layout == "transposed":
            return values.t().contiguous().t()
        if self.layout == "sliced":  # amid NaNs that no kernel may read
            return F.pad(values, (3, 2, 1, 1), value=math.nan)[1:-1, 3:-2]
        return values

    def number(self, value: float) -> Tensor:
        """For an op's `Tensor` overload."""
        return torch.tensor(value, dtype=torch.float32, device=self.device)

    def weight(self, features: int, depth: int) -> Tensor:
        return self.matrix(features, depth, max(depth, 1) ** -0.5)

    def bias(self, features: int) -> Tensor | None:
        return None if self.layout == "plain" else self.matrix(features, 2)[:, 0]


@dataclass(frozen=True)
class Subject:
    op: OpOverload
    reference: Callable[..., Any]
    arguments: Callable[[Any, Maker], tuple[Any, ...]]
    # From a device: the cases whose values are checked.
    trials: Callable[[torch.device], Iterable[Trial]]
    # Cases that between them select every tile of a target.
    builds: Callable[[Target], Iterable[Trial]]
    # Makes even a small launch split its work, and so need its scratch.
    splitting: Callable[[], Context]
    # From (width, inner width): a layer, [M, width] -> [M, width], that compiles to the op.
    layer: Callable[[int, int], nn.Module]
    prepare: Callable[[nn.Module], object] = lambda model: None
    # The kinds that would take its op into another.
    disable: tuple[str, ...] = ("siblings", "norm", "epilogue", "sequence")
    # Inductor's own, for its model and the logits: by default, each layer's residual addition.
    stock_kernels: int = 3

    def sample(self, size: Any, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
        return self.arguments(size, Maker(dtype, device, size.layout))

    def model(self, width: int, inner: int, dtype: torch.dtype, device: torch.device) -> "Residual":
        model = Residual(self.layer(width, inner) for _ in range(3))
        self.prepare(model.to(device, dtype).requires_grad_(False))
        return model


class Residual(nn.Module):
    def __init__(self, layers: Iterator[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x)
        return x
