"""Describes an op to the levels of proof, as PyTorch's OpInfo does to its tests."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings.lowering import forget_plans
from fxweld.torch_private import OpOverload

Context = contextlib.AbstractContextManager[object]


@contextlib.contextmanager
def replanning(*patches: Context) -> Iterator[None]:
    """Applies patches that change how ops are planned, and clears the plans before and after."""
    with contextlib.ExitStack() as stack:
        stack.callback(forget_plans)
        for patch in patches:
            stack.enter_context(patch)
        forget_plans()
        yield


class Sizes(Protocol):
    """The sizes and settings from which an op's arguments are made. Each op has its own fields."""

    @property
    def layout(self) -> str: ...


class Case(NamedTuple):
    """One test case."""

    size: Sizes
    dtype: torch.dtype
    choice: Callable[[], Context] = contextlib.nullcontext  # forces tiles and splits
    tf32: bool = False


# This chooses the cases to run. `list` takes them all.
Sample = Callable[[Iterable[Case]], list[Case]]


@dataclass(frozen=True)
class TensorFactory:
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
        """Makes a scalar for an op's `Tensor` overload."""
        return torch.tensor(value, dtype=torch.float32, device=self.device)

    def weight(self, out_features: int, in_features: int) -> Tensor:
        return self.matrix(out_features, in_features, max(in_features, 1) ** -0.5)

    def bias(self, out_features: int) -> Tensor | None:
        return None if self.layout == "plain" else self.matrix(out_features, 2)[:, 0]


@dataclass(frozen=True)
class OpInfo:
    op: OpOverload
    reference: Callable[..., Tensor | Sequence[Tensor]]
    arguments: Callable[[Any, TensorFactory], tuple[Any, ...]]
    # Gives the cases whose values are checked on a device.
    cases: Callable[[torch.device], Iterable[Case]]
    # Gives cases that between them select every tile of a target.
    compile_cases: Callable[[Target], Iterable[Case]]
    # Makes even a small launch split its work, and so need its scratch.
    splitting: Callable[[], Context]
    # Given a width and an inner width, makes a layer [M, width] -> [M, width] that uses the op.
    layer: Callable[[int, int], nn.Module]
    prepare: Callable[[nn.Module], object] = lambda model: None
    # These kinds are disabled, because they would fuse the op into another.
    disable: tuple[str, ...] = ("siblings", "norm", "epilogue", "sequence")
    # Inductor generates this many kernels of its own: by default, each layer's residual addition.
    stock_kernels: int = 3

    def sample(self, size: Sizes, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
        return self.arguments(size, TensorFactory(dtype, device, size.layout))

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
