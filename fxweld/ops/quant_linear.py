"""quant_linear: x [..., K] times a quantized weight [N, K], plus a bias [N].

`activations` allows the op to round x to that type, in blocks, where that is faster.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import DTYPES, check_activation, check_operand
from fxweld.formats import quantized
from fxweld.formats.quantized import Quantized
from fxweld.ops import library
from fxweld.shapes import row_count

# The weights that each type of activation can meet in one instruction.
ACTIVATIONS = {"int8": ("uint4", "uint8", "int8"), "fp8": ("uint4", "fp8")}


class Layer(NamedTuple):
    """The op's arguments after x."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None
    encoding: str
    group: int
    bias: Tensor | None
    activations: str | None

    @property
    def weight(self) -> Quantized:
        return Quantized(*self[:6])


def schema(prefix: str = "", optional: bool = False) -> str:
    types: Any = "Tensor", "Tensor", "Tensor?", "Tensor?", "str", "int", "Tensor?", "str?"
    types = [f"{each.rstrip('?')}?" for each in types] if optional else types
    return ", ".join(f"{t} {prefix}{name}" for t, name in zip(types, Layer._fields, strict=True))


OP, OUT_OP = library.define("quant_linear", f"Tensor x, {schema()}", ("scratch", "dense"))


def reference(x: Tensor, *args: Any) -> Tensor:
    layer = Layer(*args)
    return F.linear(x, layer.weight.dequantize(x.shape[-1], x.dtype), layer.bias)


def check(x: Tensor, *args: Any) -> None:
    check_activation(x)
    check_layer(Layer(*args), x, "N", x.shape[-1])


def check_layer(layer: Layer, x: Tensor, features: Any, depth: Any, prefix: str = "") -> None:
    encodings, groups = list(quantized.ENCODINGS), (quantized.BY_CHANNEL, *quantized.GROUPS)
    if layer.encoding not in encodings:
        raise ValueError(f"{prefix}encoding must be one of {encodings}, not {layer.encoding!r}")
    if layer.group not in groups:
        raise ValueError(f"{prefix}group must be one of {groups}, not {layer.group}")
    check_rounding(layer.activations, layer.encoding)
    if layer.encoding == "fp8" and layer.zeros is not None:
        raise ValueError(f"{prefix}zeros must be None with fp8 codes")

    def check_table(name: str, table: Tensor | None, *shape: Any) -> None:
        if table is None:
            return
        floats = name == "scales"
        if table.dtype not in DTYPES if floats else table.dtype.itemsize != 1:
            wanted = "float32, float16 or bfloat16" if floats else "of a one-byte dtype"
            raise ValueError(f"{prefix}{name} must be {wanted}, not {table.dtype}")
        check_operand(prefix + name, table, x, *shape, dtype=table.dtype)
        if table.stride(1) != 1 and table.shape[1] > 1 and len(table):
            raise ValueError(f"{prefix}{name} must have contiguous rows")

    check_table("codes", layer.codes, features, quantized.row_bytes(depth, layer.encoding))
    features, count = layer.codes.shape[0], quantized.group_count(depth, layer.group)
    check_table("scales", layer.scales, features, count)
    check_table("zeros", layer.zeros, features, count)
    check_operand(f"{prefix}order", layer.order, x, depth, dtype=torch.int32)
    check_operand(f"{prefix}bias", layer.bias, x, features)


def check_rounding(activations: str | None, encoding: str) -> None:
    if activations is not None and activations not in ACTIVATIONS:
        raise ValueError(f"activations must be None, 'int8' or 'fp8', not {activations!r}")
    if activations is not None and encoding not in ACTIVATIONS[activations]:
        weights = encoding.removeprefix("u")
        raise ValueError(f"activations={activations!r} does not go with {weights} weights")


@torch.library.register_fake(OP, lib=library.LIBRARY)
def _fake(x: Tensor, *args: Any) -> Tensor:
    check(x, *args)
    return x.new_empty((*x.shape[:-1], args[0].shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, layer = inputs[0], Layer(*inputs[1:])
    if layer.scales.requires_grad or layer.codes.requires_grad:
        raise RuntimeError("fxweld::quant_linear has no gradient for its codes or scales")
    ctx.save_for_backward(*layer[:4])
    ctx.format, ctx.depth = layer[4:6], x.shape[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * (1 + len(Layer._fields))
    bias = 1 + Layer._fields.index("bias")
    with library.without_autocast(grad):
        if ctx.needs_input_grad[0]:
            weight = Quantized(*ctx.saved_tensors, *ctx.format)
            grads[0] = grad @ weight.dequantize(ctx.depth, grad.dtype)
        if ctx.needs_input_grad[bias]:
            grads[bias] = grad.reshape(row_count(grad), grad.shape[-1]).sum(0)
    return tuple(grads)


torch.library.register_autograd(OP, _backward, setup_context=_save, lib=library.LIBRARY)
