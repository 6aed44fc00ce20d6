"""`fxweld.linear`, and the gradients of one projection by a dense or a quantized weight."""

from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.checks import check_types
from fxweld.formats import dequantize, format_of
from fxweld.formats.quantized import select_rows
from fxweld.kernels.gpu.runtime import targets
from fxweld.operands import Dense, Matmul, Projection, Quantized
from fxweld.ops import library, matmul, product
from fxweld.ops.matmul import LINEAR, QUANT_LINEAR
from fxweld.shapes import row_count

# A backward dequantizes so many elements at once.
_CHUNK = 1 << 24


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, which reads the weight once where x has at most 32 rows."""
    check_types({"x": x, "weight": weight}, {"bias": bias})
    x, weight, bias = library.autocast(x, weight, bias)
    matmul.check(m := Matmul(x, [Projection(Dense(weight), bias)]))
    # A custom op would drop tangents, and has no batching rule.
    return matmul.reference(m)[0] if torch_private.in_transform() else LINEAR.op(x, weight, bias)


def _save(ctx: library.Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    (x, weight, _), needed = inputs, ctx.needs_input_grad
    ctx.save_for_backward(x if needed[1] else None, weight if needed[0] else None)


def _backward(ctx: library.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    rows = row_count(grad)
    flat = grad.reshape(rows, grad.shape[-1])
    with library.without_autocast(grad):
        return (
            None
            if weight is None
            else product.multiply(flat, weight).view(*grad.shape[:-1], weight.shape[1]),
            None if x is None else product.multiply(flat.t(), x.reshape(rows, x.shape[-1])),
            flat.sum(0) if ctx.needs_input_grad[2] else None,
        )


# As an op, it is out of a compiler's reach, which might save the dense weight instead.
@torch.library.custom_op(
    "fxweld::quant_linear_backward",
    mutates_args=(),
    schema="(Tensor grad, Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, str encoding, "
    "int group, SymInt in_features) -> Tensor",
)
def quantized_gradient(grad: Tensor, *rest: Any) -> Tensor:
    """`grad @ weight`. It dequantizes a chunk of the weight's rows at a time."""
    weight, k = Quantized(*rest[:-1]), rest[-1]
    flat, rows = grad.reshape(row_count(grad), grad.shape[-1]), max(_CHUNK // max(k, 1), 1)
    space, target = grad.new_empty(min(rows, len(weight.codes)) * k), targets.target_of(grad.device)
    total = None
    for first in range(0, len(weight.codes) or 1, rows):
        own = slice(first, first + rows)
        matrix = format_of(weight).matrix(target, select_rows(weight, itemgetter(own)), k, space)
        part = product.OP(flat[:, own], matrix, None)
        total = part if total is None else total.float() + part
    return cast(Tensor, total).to(grad.dtype).view(*grad.shape[:-1], k)


quantized_gradient.register_fake(lambda grad, *rest: grad.new_empty((*grad.shape[:-1], rest[-1])))


def _save_quantized(ctx: library.Context, inputs: tuple[object, ...], output: Tensor) -> None:
    m = QUANT_LINEAR.read(*inputs)
    weight = m.projections[0].weight
    assert isinstance(weight, Quantized)
    if weight.scales.requires_grad or weight.codes.requires_grad:
        raise RuntimeError("fxweld::quant_linear has no gradient for its codes or scales")
    ctx.save_for_backward(weight.codes, weight.scales, weight.zeros, weight.order)
    ctx.constants = weight.encoding, weight.group, m.x.shape[-1]


def _backward_quantized(ctx: library.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    needed, grads = dict(zip(QUANT_LINEAR.names, ctx.needs_input_grad, strict=True)), {}
    with library.without_autocast(grad):
        if needed["x"]:
            *settings, in_features = ctx.constants
            weight = Quantized(*ctx.saved_tensors, *settings)
            if library.needs_plain_backward(grad):
                grads["x"] = grad @ dequantize(weight, in_features, grad.dtype)
            else:
                grads["x"] = quantized_gradient(grad, *weight, in_features)
        if needed["bias"]:
            grads["bias"] = grad.reshape(row_count(grad), grad.shape[-1]).sum(0)
    return tuple(map(grads.get, needed))


library.register_autograd(LINEAR.op, _save, _backward)
library.register_autograd(QUANT_LINEAR.op, _save_quantized, _backward_quantized)
