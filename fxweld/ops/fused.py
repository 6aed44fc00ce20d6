"""The projections and gated MLPs, dense and quantized, with their neighbours. For inference.

    x = norm(x)                                              if there is an eps
    y = layer(x) for up to three sibling layers, or y = mlp(x)
    y = residual + scale * y, or residual + cap * tanh(scale * y)

Each op takes the layers of its base op, and returns a list.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxweld.checks import check_operand
from fxweld.ops import gated_mlp, library, linear, quant_gated_mlp, quant_linear
from fxweld.shapes import row_count
from fxweld.torch_private import OpOverload

MOST_LAYERS = 3


class Norm(NamedTuple):
    """v -> (v - mean, if centered) / sqrt(mean square + eps) * (offset + weight) + bias"""

    eps: float | None = None  # None: there is no norm
    centered: bool = False
    offset: float = 0.0
    weight: Any = None
    bias: Any = None

    def apply(self, x: Tensor) -> Tensor:
        if self.eps is None:
            return x
        v = x.to(torch.promote_types(x.dtype, torch.float32))
        v = v - v.mean(-1, keepdim=True) if self.centered else v
        v = v * torch.rsqrt(v.square().mean(-1, keepdim=True) + self.eps)
        v = v if self.weight is None else v * (self.offset + self.weight.to(v.dtype))
        return (v if self.bias is None else v + self.bias).to(x.dtype)


class Tail(NamedTuple):
    scale: float = 1.0
    cap: float | None = None
    residual: Any = None  # it has the result's rows and columns, and gives it its shape

    def apply(self, y: Tensor) -> Tensor:
        y = y * self.scale if self.cap is None else self.cap * torch.tanh(y * self.scale)
        return y if self.residual is None else self.residual + y.reshape(self.residual.shape)


class Arguments(NamedTuple):
    x: Any
    layers: Sequence[Sequence[Any]]  # each is (weight, bias), or quant_linear's Layer
    gating: Sequence[Any] = ()  # of an MLP: its activation and its ramps
    norm: Norm = Norm()
    tail: Tail = Tail()
    invariant: bool = False  # inside the band, a row's result does not depend on the other rows


@dataclass(frozen=True)
class Form:
    base: Any  # the module of the op that has no neighbours
    op: OpOverload
    out_op: OpOverload

    @property
    def is_gated(self) -> bool:
        return self.base in (gated_mlp, quant_gated_mlp)

    @property
    def is_quantized(self) -> bool:
        return self.base in (quant_linear, quant_gated_mlp)

    @property
    def _layer_size(self) -> int:
        return len(quant_linear.Layer._fields) if self.is_quantized else 2

    def flatten(self, a: Arguments) -> tuple[Any, ...]:
        absent = [None] * self._layer_size * (MOST_LAYERS - len(a.layers))
        fields = (field for layer in a.layers for field in layer)
        return a.x, *fields, *absent, *a.gating, a.invariant, *a.norm, *a.tail

    def read(self, x: Any, *rest: Any) -> Arguments:
        size, tail = self._layer_size, -len(Tail._fields)
        norm = tail - len(Norm._fields)
        layers = [rest[i * size : (i + 1) * size] for i in range(MOST_LAYERS)]
        given = [layer for layer in layers if layer[0] is not None]
        *gating, invariant = rest[MOST_LAYERS * size : norm]
        return Arguments(x, given, gating, Norm(*rest[norm:tail]), Tail(*rest[tail:]), invariant)

    def read_base(self, x: Any, *rest: Any) -> Arguments:
        if self.base is gated_mlp:
            return Arguments(x, list(zip(rest[:3], rest[3:6], strict=True)), rest[6:])
        if self.base is quant_gated_mlp:
            a = quant_gated_mlp.Arguments.of(x, *rest)
            return Arguments(x, a[1:4], a[4:])
        return Arguments(x, [rest])

    def base_calls(self, a: Arguments) -> list[tuple[Any, ...]]:
        """The base op's arguments, for each result."""
        if not self.is_gated:
            return [(a.x, *layer) for layer in a.layers]
        groups: Any = a.layers if self.is_quantized else zip(*a.layers, strict=True)
        return [(a.x, *(field for group in groups for field in group), *a.gating)]

    def result_shapes(self, a: Arguments) -> list[Sequence[Any]]:
        leading = (a.x if a.tail.residual is None else a.tail.residual).shape[:-1]
        last = a.layers[-1:] if self.is_gated else a.layers
        return [(*leading, layer[0].shape[0]) for layer in last]

    def reference(self, *args: Any) -> list[Tensor]:
        a = self.read(*args)
        calls = self.base_calls(a._replace(x=a.norm.apply(a.x)))
        return [a.tail.apply(self.base.reference(*call)) for call in calls]

    def check(self, *args: Any) -> None:
        a = self.read(*args)
        for call in self.base_calls(a):
            self.base.check(*call)
        check_operand("norm_weight", a.norm.weight, a.x, a.x.shape[-1])
        check_operand("norm_bias", a.norm.bias, a.x, a.x.shape[-1])
        for shape in () if a.tail.residual is None else self.result_shapes(a):
            check_operand("residual", a.tail.residual, a.x, *shape)
            if row_count(a.tail.residual) != row_count(a.x):
                raise ValueError("residual must have as many rows as x")


_NEIGHBOURS = (
    "bool invariant, float? eps, bool centered, float offset, Tensor? norm_weight, "
    "Tensor? norm_bias, float scale, float? cap, Tensor? residual"
)


def _fake(form: Form, *args: Any) -> list[Tensor]:
    form.check(*args)
    return [args[0].new_empty(shape) for shape in form.result_shapes(form.read(*args))]


def _define(name: str, base: Any, layers: Sequence[str], *scratch: str) -> Form:
    inputs = ", ".join(("Tensor x", *layers, _NEIGHBOURS))
    scratch = "normed", "scratch", "dense", *scratch
    form = Form(base, *library.define(f"{name}_fused", inputs, scratch, several=True))
    torch.library.register_fake(form.op, functools.partial(_fake, form), lib=library.LIBRARY)
    library.forbid_gradient(form.op)
    return form


def _dense_schema(prefix: str = "", optional: bool = False) -> str:
    return f"Tensor{'?' * optional} {prefix}weight, Tensor? {prefix}bias"


def _siblings(schema: Any) -> list[str]:
    return [schema(), schema("second_", optional=True), schema("third_", optional=True)]


def _mlp(schema: Any) -> list[str]:
    return [*map(schema, ("gate_", "up_", "down_")), gated_mlp.GATING]


LINEAR = _define("linear", linear, _siblings(_dense_schema))
QUANT_LINEAR = _define("quant_linear", quant_linear, _siblings(quant_linear.schema))
GATED_MLP = _define("gated_mlp", gated_mlp, _mlp(_dense_schema), "hidden", "spare")
QUANT_GATED_MLP = _define(
    "quant_gated_mlp", quant_gated_mlp, _mlp(quant_linear.schema), "hidden", "spare"
)
FORMS = LINEAR, QUANT_LINEAR, GATED_MLP, QUANT_GATED_MLP
