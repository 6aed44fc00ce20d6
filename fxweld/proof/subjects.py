"""The ops under proof. An op that is listed in SUBJECTS is put through every level."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.ops import gated_mlp, linear, packed_linear
from fxweld.torch_private import OpOverload
from fxweld.weights.layouts import layout_for
from fxweld.weights.prepack import prepack


class Size(NamedTuple):
    rows: int
    features: int
    depth: int
    # "plain": contiguous and without extras. The others have biases and strided operands.
    layout: str = "plain"


# Ragged against every tile, on both sides of the band, and with nothing to do.
AWKWARD = (
    Size(1, 67, 72, "sliced"),
    Size(5, 20, 300, "transposed"),
    Size(17, 33, 130, "sliced"),
    Size(32, 16, 64),
    Size(33, 19, 24, "transposed"),
    Size(0, 16, 8),
    Size(2, 5, 0, "sliced"),
)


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

    def weight(self, features: int, depth: int) -> Tensor:
        return self.matrix(features, depth, max(depth, 1) ** -0.5)

    def bias(self, features: int) -> Tensor | None:
        return None if self.layout == "plain" else self.matrix(features, 2)[:, 0]


@dataclass(frozen=True)
class Subject:
    op: OpOverload
    reference: Callable[..., Tensor]
    arguments: Callable[[Size, Maker], tuple[Any, ...]]
    # From (width, inner width): a layer, [M, width] -> [M, width], that compiles to the op.
    layer: Callable[[int, int], nn.Module]
    prepare: Callable[[nn.Module], object] = lambda model: None

    def sample(self, size: Size, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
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


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int, **settings: Any) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, inner, **settings) for _ in range(2))
        self.down = nn.Linear(inner, width, **settings)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def _two_linears(width: int, inner: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, inner), nn.Linear(inner, width, bias=False))


def _linear(size: Size, make: Maker) -> tuple[Any, ...]:
    x = make.matrix(size.rows, size.depth)
    return x, make.weight(size.features, size.depth), make.bias(size.features)


def _packed_linear(size: Size, make: Maker) -> tuple[Any, ...]:
    x, weight, bias = _linear(size, make)
    return x, layout_for(weight).pack(weight), weight, bias


_GATINGS = {
    "plain": ("silu", None, None),
    "sliced": ("gelu", [1.5, 0.0, -math.inf, 1.0], None),
    "transposed": ("gelu_tanh", None, [-1.0, 0.5, -0.5, 2.0]),
}


def _gated_mlp(size: Size, make: Maker) -> tuple[Any, ...]:
    rows, features, depth, layout = size
    shapes = (features, depth), (features, depth), (depth, features)
    weights, biases = [make.weight(*s) for s in shapes], [make.bias(s[0]) for s in shapes]
    return make.matrix(rows, depth), *weights, *biases, *_GATINGS[layout]


SUBJECTS = {
    "linear": Subject(linear.OP, linear.reference, _linear, _two_linears),
    "packed_linear": Subject(
        packed_linear.OP,
        packed_linear.reference,
        _packed_linear,
        _two_linears,
        prepare=lambda model: prepack(model, layers="*"),
    ),
    "gated_mlp": Subject(gated_mlp.OP, gated_mlp.reference, _gated_mlp, Mlp),
}
