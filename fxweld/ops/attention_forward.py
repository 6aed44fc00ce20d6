"""attention_forward: SDPA in training on the CPU, whose gradients are attention_backward's.

It takes attention's arguments, and returns its result and each row's logsumexp, as
[batch, tokens, heads]. On a GPU, torch's own pair of kernels is left in place.
"""

import torch
from torch import Tensor

from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime import targets
from fxweld.ops import attention, attention_backward, library
from fxweld.ops.attention import Arguments
from fxweld.shapes import Buffer
from fxweld.torch_private import known, same_size

OP, OUT_OP = library.define(
    "attention_forward", attention.INPUTS, ("workspace", "partials"), (), several=True
)


def serves(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether eager runs its flash kernel here, and ours is the faster one.

    Elsewhere eager saves no result, and has other gradients for a row that a finite mask hides.
    """
    operands = query, key, value
    if not query.is_cpu or targets.target_of(query.device) or cpu.has_matrix_unit(query.dtype):
        return False
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and all(t.dim() == 4 and known(t.stride(3) == 1) and known(t.numel() > 0) for t in operands)
        and all(
            same_size(t.shape[axis], query.shape[axis])
            for t in operands
            for axis in ((0, 3) if grouped else (0, 1, 3))
        )
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
    )


def check(a: Arguments) -> None:
    attention.check(a)
    if not (a.is_sdpa and a.query.device.type == "cpu" and a.query.shape[3] == a.value.shape[3]):
        raise ValueError(
            "attention_forward takes plain SDPA on the CPU, with value_dim == head_dim"
        )


def results(a: Arguments) -> list[Buffer]:
    batch, heads, tokens, _ = a.query.shape
    return [Buffer(a.result_shape, a.query.dtype), Buffer((batch, tokens, heads), torch.float32)]


def _fake(a: Arguments) -> list[Tensor]:
    check(a)
    return [a.query.new_empty(shape, dtype=dtype) for shape, dtype in results(a)]


def _save(ctx: library.Context, inputs: tuple[object, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.constants = inputs[5:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: library.Context, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *tensors, result, logsumexp = ctx.saved_tensors
    a, needed, grad = Arguments(*tensors, *ctx.constants), ctx.needs_input_grad, grads[0]
    if library.needs_plain_backward(grad) or needed[3]:
        found = library.differentiate(lambda *args: [attention.reference(*args)], a, needed, [grad])
        return tuple(library.in_places(found, needed))
    if a.tokens_first:
        grad, result = grad.transpose(1, 2), result.transpose(1, 2)
    rows = (t if known(t.stride(3) == 1) else t.contiguous() for t in (grad, *a[:3], result))
    arguments = *rows, logsumexp.mT[..., None], a.mask, a.factor, a.causal
    with library.without_autocast(grad):
        found = attention_backward.gradients(attention_backward.Arguments._make(arguments))
    return *found, *[None] * (len(a) - 3)


library.register_fake(OP, Arguments, _fake)
library.register_autograd(OP, _save, _backward)
