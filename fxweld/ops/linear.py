"""`fxweld.linear`, and the gradients of one projection by a dense or a quantized weight."""

from torch import Tensor

from fxweld import torch_private
from fxweld.checks import check_types
from fxweld.formats import dequantize
from fxweld.operands import Dense, Matmul, Projection, Quantized
from fxweld.ops import library, matmul
from fxweld.ops.matmul import LINEAR, QUANT_LINEAR
from fxweld.shapes import row_count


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
            None if weight is None else grad @ weight,
            None if x is None else flat.t() @ x.reshape(rows, x.shape[-1]),
            flat.sum(0) if ctx.needs_input_grad[2] else None,
        )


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
            grads["x"] = grad @ dequantize(weight, in_features, grad.dtype)
        if needed["bias"]:
            grads["bias"] = grad.reshape(row_count(grad), grad.shape[-1]).sum(0)
    return tuple(map(grads.get, needed))


library.register_autograd(LINEAR.op, _save, _backward)
library.register_autograd(QUANT_LINEAR.op, _save_quantized, _backward_quantized)
