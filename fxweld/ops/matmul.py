"""The ops that compute a `Matmul`. This is the one place that flattens it to a schema.

There is an op for each kind of weight, for projections and for a gated MLP, so that a profiler
shows which ran. Each has a `_fused` form, for inference, that also takes a norm, an epilogue and
up to three projections, and returns a list.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.activations import ACTIVATIONS
from fxweld.checks import check_activation, check_operand
from fxweld.formats import dequantize, format_of
from fxweld.operands import (
    AffineClamp,
    Dense,
    Epilogue,
    Gating,
    Matmul,
    Norm,
    Prepacked,
    Projection,
    Quantized,
    T,
    Weight,
)
from fxweld.ops import library
from fxweld.shapes import row_count

GATING = "str activation, float[]? gate_ramp, float[]? up_ramp"
_NORM = "float? eps, bool centered, float offset, Tensor? norm_weight, Tensor? norm_bias"
_EPILOGUE = "float scale, float? cap, Tensor? residual"
# The arguments of one projection. Their names are the fields of its weight, and its own.
_PROJECTION = {
    Dense: "Tensor weight, Tensor? bias",
    Prepacked: "Tensor packed, Tensor weight, Tensor? bias",
    Quantized: "Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, str encoding, "
    "int group, Tensor? bias, str? activations",
}
_MLP, _SEPARATE = ("gate_", "up_", "down_"), ("", "second_", "third_")


def _names(schema: str) -> list[str]:
    return [argument.split()[1] for argument in schema.split(", ")]


_GATING_NAMES, _NORM_NAMES, _EPILOGUE_NAMES = map(_names, (GATING, _NORM, _EPILOGUE))


class MatmulOp:
    """An op, its out variant, and the translation between their arguments and a `Matmul`."""

    def __init__(
        self, name: str, weights: type[Weight], scratch: Sequence[str], inputs: str | None = None
    ) -> None:
        self.weights, self.is_gated, self.is_fused = weights, "mlp" in name, "fused" in name
        self.prefixes = _MLP if self.is_gated else _SEPARATE[: 3 if self.is_fused else 1]
        inputs = inputs or ", ".join(self._inputs())
        self.names = _names(inputs)
        self.op, self.out_op = library.define(name, inputs, scratch, several=self.is_fused)
        torch.library.register_fake(self.op, self._fake, lib=library.LIBRARY)

    def _inputs(self) -> Iterator[str]:
        yield "Tensor x"
        for prefix in self.prefixes:
            for kind, name in map(str.split, _PROJECTION[self.weights].split(", ")):
                is_optional = prefix in _SEPARATE[1:] and not kind.endswith("?")
                yield f"{kind}{'?' * is_optional} {prefix}{name}"
        if self.is_gated:
            yield GATING
        if self.is_fused:
            yield f"bool invariant, {_NORM}, {_EPILOGUE}"

    def read(self, *args: object) -> Matmul[Any]:
        """The matmul that these arguments describe. They may be tensors or nodes."""
        named: dict[str, Any] = dict(zip(self.names, args, strict=True))
        projections = []
        for prefix in self.prefixes:
            weight = self.weights(*(named[prefix + field] for field in self.weights._fields))
            if weight[0] is not None:
                rest = named[f"{prefix}bias"], named.get(f"{prefix}activations")
                projections.append(Projection(weight, *rest))
        gating = Gating(*(named[name] for name in _GATING_NAMES)) if self.is_gated else None
        if not self.is_fused:
            return Matmul(named["x"], projections, gating)
        norm = None if named["eps"] is None else Norm(*(named[name] for name in _NORM_NAMES))
        epilogue = Epilogue(*(named[name] for name in _EPILOGUE_NAMES))
        return Matmul(named["x"], projections, gating, norm, epilogue, named["invariant"])

    def flatten(self, m: Matmul[T]) -> tuple[Any, ...]:
        """Returns the op's arguments for this matmul. It is the inverse of `read`."""
        named: dict[str, object] = {"x": m.x, "invariant": m.batch_invariant}
        for prefix, p in zip(self.prefixes, m.projections, strict=False):
            fields = zip(p.weight._fields, p.weight, strict=True)
            named |= {prefix + name: field for name, field in fields}
            named |= {f"{prefix}bias": p.bias, f"{prefix}activations": p.activations}
        named |= zip(_GATING_NAMES, m.gating or (), strict=False)
        named |= zip(_NORM_NAMES, m.norm or (None, False, 0.0), strict=False)
        named |= zip(_EPILOGUE_NAMES, m.epilogue, strict=True)
        return tuple(named.get(name) for name in self.names)

    def reference(self, *args: object) -> Any:
        """The op in plain torch. It returns a list where the op does."""
        results = reference(self.read(*args))
        return results if self.is_fused else results[0]

    def _fake(self, *args: object) -> Tensor | list[Tensor]:
        check(m := self.read(*args))
        results = [m.x.new_empty(shape) for shape in m.result_shapes]
        return results if self.is_fused else results[0]


_HIDDEN, _FUSED = ("hidden", "spare"), ("normed", "scratch", "dense")
_PACKED_FUSED = "normed", "partials", "shuffled"
LINEAR = MatmulOp("linear", Dense, ["scratch"])
PACKED_LINEAR = MatmulOp("packed_linear", Prepacked, ["shuffled", "partials"])
QUANT_LINEAR = MatmulOp("quant_linear", Quantized, ["scratch", "dense"])
GATED_MLP = MatmulOp(
    "gated_mlp",
    Dense,
    ["scratch", *_HIDDEN],
    "Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight, "
    f"Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, {GATING}",
)
PACKED_GATED_MLP = MatmulOp("packed_gated_mlp", Prepacked, ["shuffled", "partials", *_HIDDEN])
QUANT_GATED_MLP = MatmulOp("quant_gated_mlp", Quantized, ["scratch", "dense", *_HIDDEN])
# The fused form of each.
FUSED = {
    LINEAR: MatmulOp("linear_fused", Dense, _FUSED),
    PACKED_LINEAR: MatmulOp("packed_linear_fused", Prepacked, _PACKED_FUSED),
    QUANT_LINEAR: MatmulOp("quant_linear_fused", Quantized, _FUSED),
    GATED_MLP: MatmulOp("gated_mlp_fused", Dense, [*_FUSED, *_HIDDEN]),
    PACKED_GATED_MLP: MatmulOp("packed_gated_mlp_fused", Prepacked, [*_PACKED_FUSED, *_HIDDEN]),
    QUANT_GATED_MLP: MatmulOp("quant_gated_mlp_fused", Quantized, [*_FUSED, *_HIDDEN]),
}
OPS: dict[object, MatmulOp] = {each.op: each for each in (*FUSED, *FUSED.values())}

for _each in (PACKED_LINEAR, PACKED_GATED_MLP, QUANT_GATED_MLP, *FUSED.values()):
    library.forbid_gradient(_each.op)


def op_for(m: Matmul[T]) -> MatmulOp:
    """The op, in its form without a prologue or an epilogue, that takes m's kind of weights."""
    wanted = type(m.projections[0].weight), m.gating is not None
    return next(each for each in FUSED if (each.weights, each.is_gated) == wanted)


# A training op's quantized form takes the codes in the dense weight's place, and these at its end.
_TABLES = "Tensor scales, Tensor? zeros, Tensor? order, str encoding, int group, str? activations"


def tables_schema(*prefixes: str) -> str:
    arguments = [argument.split() for argument in _TABLES.split(", ")]
    return ", ".join(f"{kind} {prefix}{name}" for prefix in prefixes for kind, name in arguments)


def tables_of(p: Projection[T]) -> tuple[object, ...]:
    return (*p.weight[1:], p.activations) if isinstance(p.weight, Quantized) else ()


def with_tables(
    weights: Sequence[T], biases: Sequence[T | None], tables: Sequence[Any]
) -> list[Projection[T]]:
    """Undoes `tables_of`, for several projections."""
    size, projections = len(tables) // len(weights), []
    for place, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        *own, activations = tables[place * size : (place + 1) * size] or [None]
        projections.append(
            Projection(Quantized(weight, *own) if own else Dense(weight), bias, activations)
        )
    return projections


def check(m: Matmul) -> None:
    check_activation(m.x)
    k: int = m.x.shape[-1]
    n: int | str = "intermediate" if m.gating else "N"
    for prefix, p in zip(_MLP if m.gating else _SEPARATE, m.projections, strict=False):
        format_of(p.weight).check(p, m.x, (n, k), prefix)
        check_operand(f"{prefix}bias", p.bias, m.x, p.out_features)
        if prefix == "gate_":
            n = p.out_features
        elif prefix == "up_":
            n, k = "hidden", p.out_features
    if m.gating:
        check_gating(m.gating)
    if m.norm:
        check_operand("norm_weight", m.norm.weight, m.x, m.x.shape[-1])
        check_operand("norm_bias", m.norm.bias, m.x, m.x.shape[-1])
    if (residual := m.epilogue.residual) is not None:
        for shape in m.result_shapes:
            check_operand("residual", residual, m.x, *shape)
        if row_count(residual) != row_count(m.x):
            raise ValueError("residual must have as many rows as x")


def check_gating(gating: Gating) -> None:
    if gating.activation not in ACTIVATIONS:
        known = list(ACTIVATIONS)
        raise ValueError(f"activation must be one of {known}, not {gating.activation!r}")
    for name, clamp in zip(_GATING_NAMES[1:], gating[1:], strict=True):
        if clamp is not None and len(clamp) != len(AffineClamp._fields):
            raise ValueError(f"{name} must be [scale, shift, low, high], not {clamp}")


def reference(m: Matmul) -> list[Tensor]:
    def project(x: Tensor, p: Projection) -> Tensor:
        return F.linear(x, dequantize(p.weight, x.shape[-1], x.dtype), p.bias)

    x = normalized(m.x, m.norm) if m.norm else m.x
    if m.gating:
        gate, up, down = m.projections
        results = [project(gated(m.gating, project(x, gate), project(x, up)), down)]
    else:
        results = [project(x, p) for p in m.projections]
    return results if m.epilogue.is_empty else [_with_epilogue(y, m.epilogue) for y in results]


def normalized(x: Tensor, norm: Norm) -> Tensor:
    v = x.to(torch.promote_types(x.dtype, torch.float32))
    v = v - v.mean(-1, keepdim=True) if norm.centered else v
    v = v * torch.rsqrt(v.square().mean(-1, keepdim=True) + norm.eps)
    v = v if norm.weight is None else v * (norm.offset + norm.weight.to(v.dtype))
    return (v if norm.bias is None else v + norm.bias).to(x.dtype)


def gated(gating: Gating, gate: Tensor, up: Tensor) -> Tensor:
    def clamped(values: Tensor, by: Sequence[float] | None) -> Tensor:
        return values if by is None else (values * by[0] + by[1]).clamp(by[2], by[3])

    activation = ACTIVATIONS[gating.activation].reference
    return activation(clamped(gate, gating.gate_clamp)) * clamped(up, gating.up_clamp)


def _with_epilogue(y: Tensor, epilogue: Epilogue) -> Tensor:
    scale, cap, residual = epilogue
    y = y * scale if cap is None else cap * torch.tanh(y * scale)
    return y if residual is None else residual + y.reshape(residual.shape)
