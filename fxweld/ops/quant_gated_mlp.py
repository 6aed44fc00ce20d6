"""quant_gated_mlp: gated_mlp over quantized weights. It is for inference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxweld.checks import check_activation
from fxweld.ops import gated_mlp, library, quant_linear
from fxweld.ops.quant_linear import Layer

_LAYERS = ", ".join(map(quant_linear.schema, ("gate_", "up_", "down_")))
OP, OUT_OP = library.define(
    "quant_gated_mlp",
    f"Tensor x, {_LAYERS}, {gated_mlp.GATING}",
    ("scratch", "dense", "hidden", "spare"),
)


class Arguments(NamedTuple):
    x: Tensor
    gate: Layer
    up: Layer
    down: Layer
    activation: str
    gate_ramp: Sequence[float] | None
    up_ramp: Sequence[float] | None

    @classmethod
    def of(cls, x: Tensor, *rest: Any) -> "Arguments":
        size = len(Layer._fields)
        gate, up, down = (Layer(*rest[i * size : (i + 1) * size]) for i in range(3))
        return cls(x, gate, up, down, *rest[3 * size :])


def reference(*args: Any) -> Tensor:
    a = Arguments.of(*args)
    gate, up = (quant_linear.reference(a.x, *layer) for layer in (a.gate, a.up))
    return quant_linear.reference(gated_mlp.gating(a, gate, up), *a.down)


def check(*args: Any) -> None:
    a = Arguments.of(*args)
    check_activation(a.x)
    quant_linear.check_layer(a.gate, a.x, "intermediate", a.x.shape[-1], "gate_")
    width = a.gate.codes.shape[0]
    quant_linear.check_layer(a.up, a.x, width, a.x.shape[-1], "up_")
    quant_linear.check_layer(a.down, a.x, "hidden", width, "down_")
    gated_mlp.check_gating(a)


@torch.library.register_fake(OP, lib=library.LIBRARY)
def _fake(*args: Any) -> Tensor:
    check(*args)
    a = Arguments.of(*args)
    return a.x.new_empty((*a.x.shape[:-1], a.down.codes.shape[0]))


library.forbid_gradient(OP)
