"""gated_mlp_forward: the gated MLP of training and of LoRA, in chunks of tokens.

    gate = linear(x, gate_weight) + linear(gate_low, gate_b)        and up alike
    hidden = activation(gate) * up
    results = [linear(hidden, down_weight), linear(hidden * down_mask, down_a), gate, up]

The second result is there with `down_a`, and the last two with `keep`. An adapter's other half, its
scaling and any dropout of x are narrow, and stay in the graph. Adapters have a dtype of their own.

quant_gated_mlp_forward is the same op over quantized weights, which get no gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import check_operand
from fxweld.operands import Gating, Matmul, Projection
from fxweld.ops import library, matmul
from fxweld.ops.matmul import GATED_MLP
from fxweld.shapes import Buffer
from fxweld.torch_private import OpOverload

INPUTS = (
    "Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight, "
    "Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, "
    "Tensor? gate_low, Tensor? gate_b, Tensor? up_low, Tensor? up_b, Tensor? down_a, "
    "Tensor? down_mask, str activation, float[]? gate_ramp, float[]? up_ramp"
)
TABLES = matmul.tables_schema("gate_", "up_", "down_")
SCRATCH = "workspace", "chunks", "wide"
OP, OUT_OP = library.define("gated_mlp_forward", f"{INPUTS}, bool keep", SCRATCH, (), several=True)
QUANT_OP, QUANT_OUT_OP = library.define(
    "quant_gated_mlp_forward",
    f"{INPUTS}, bool keep, {TABLES}",
    (*SCRATCH, "dense"),
    (),
    several=True,
)

# This many leading arguments may have gradients.
DIFFERENTIABLE = 12


class Arguments(NamedTuple):
    """The op's arguments, in its order."""

    x: Tensor
    gate_weight: Tensor
    up_weight: Tensor
    down_weight: Tensor
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate_low: Tensor | None = None  # [..., rank]
    gate_b: Tensor | None = None  # [intermediate, rank]
    up_low: Tensor | None = None
    up_b: Tensor | None = None
    down_a: Tensor | None = None  # [rank, intermediate]
    down_mask: Tensor | None = None  # boolean, [..., intermediate]
    activation: str = "silu"
    gate_ramp: Sequence[float] | None = None
    up_ramp: Sequence[float] | None = None
    keep: bool = False
    tables: Sequence[object] = ()  # where the weights are codes, the rest of each

    @classmethod
    def read(cls, *args: Any) -> "Arguments":
        count = len(cls._fields) - 1
        return cls._make((*args[:count], args[count:]))

    @property
    def flat(self) -> tuple[object, ...]:
        return *self[:-1], *self.tables

    @property
    def op(self) -> OpOverload:
        return QUANT_OP if self.tables else OP

    @classmethod
    def of(cls, *args: Any, keep: bool = False) -> "Arguments":
        """Converts the arguments of `gated_mlp`, which has no adapters."""
        return cls(**dict(zip(GATED_MLP.names, args, strict=True)), keep=keep)

    @property
    def gating(self) -> Gating:
        return Gating(self.activation, self.gate_ramp, self.up_ramp)

    @property
    def mlp(self) -> Matmul:
        """The MLP without its adapters."""
        return Matmul(self.x, matmul.with_tables(self[1:4], self[4:7], self.tables), self.gating)

    @property
    def adapter(self) -> Tensor | None:
        """Any one of the adapters' weights."""
        return next((t for t in (self.gate_b, self.up_b, self.down_a) if t is not None), None)

    @property
    def results(self) -> list[Buffer]:
        widths = [(self.down_weight.shape[0], self.x.dtype)]
        if self.down_a is not None:
            widths.append((self.down_a.shape[0], self.down_a.dtype))
        widths += [(self.gate_weight.shape[0], self.x.dtype)] * (2 if self.keep else 0)
        return [Buffer((*self.x.shape[:-1], width), dtype) for width, dtype in widths]


def reference(*args: object) -> list[Tensor]:
    a = Arguments.read(*args)

    def project(x: Tensor, p: Projection, low: Tensor | None, b: Tensor | None) -> Tensor:
        (base,) = matmul.reference(Matmul(x, [p]))
        return base if low is None or b is None else (base + F.linear(low, b)).to(base.dtype)

    first, second, down = a.mlp.projections
    gate, up = project(a.x, first, a.gate_low, a.gate_b), project(a.x, second, a.up_low, a.up_b)
    hidden = matmul.gated(a.gating, gate, up)
    results = [project(hidden, down, None, None)]
    if a.down_a is not None:
        kept = hidden if a.down_mask is None else hidden * a.down_mask
        results.append(F.linear(kept.to(a.down_a.dtype), a.down_a))
    return [*results, gate, up] if a.keep else results


def check(a: Arguments) -> None:
    matmul.check(a.mlp)
    leading, width = a.x.shape[:-1], a.gate_weight.shape[0]
    like = a.x if a.adapter is None else a.adapter
    if like.dtype not in (a.x.dtype, torch.float32) or like.device != a.x.device:
        raise ValueError(f"adapters must be float32 or {a.x.dtype}, on {a.x.device}")
    for name, low, b in (("gate", a.gate_low, a.gate_b), ("up", a.up_low, a.up_b)):
        if (low is None) != (b is None):
            raise ValueError(f"{name}_low and {name}_b must be given together")
        if b is not None:
            check_operand(f"{name}_b", b, like, width, "rank", beside="another adapter")
            check_operand(f"{name}_low", low, b, *leading, b.shape[1], beside=f"{name}_b")
    check_operand("down_a", a.down_a, like, "rank", width, beside="another adapter")
    check_operand("down_mask", a.down_mask, a.x, *leading, width, dtype=torch.bool)


def _fake(a: Arguments) -> list[Tensor]:
    check(a)
    return [a.x.new_empty(shape, dtype=dtype) for shape, dtype in a.results]


for _op in (OP, QUANT_OP):
    library.register_fake(_op, Arguments.read, _fake)
