"""`fxweld.gated_mlp`, and the gradients of the gated MLP's forward ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.checks import check_types
from fxweld.ops import gated_mlp_backward, gated_mlp_forward, library, matmul
from fxweld.ops.gated_mlp_forward import DIFFERENTIABLE, Arguments
from fxweld.ops.matmul import GATED_MLP


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    recompute: bool = True,
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, with weights laid out as `torch.nn.Linear`'s.

    The activation is a name such as "silu", "gelu" or "gelu_tanh". Backward computes gate(x) and
    up(x) again; with `recompute=False` they are saved, which is faster and takes more memory.
    """
    required = {
        "x": x,
        "gate_weight": gate_weight,
        "up_weight": up_weight,
        "down_weight": down_weight,
    }
    biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    check_types(required, biases)
    tensors = library.autocast(*required.values(), *biases.values())
    args = *tensors, activation, None, None
    matmul.check(GATED_MLP.read(*args))
    # A custom op would drop tangents, and has no batching rule.
    if torch_private.in_transform():
        return GATED_MLP.reference(*args)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return gated_mlp_forward.OP(*Arguments.of(*args, keep=not recompute).flat)[0]
    return GATED_MLP.op(*args)


def _save(ctx: library.Context, inputs: tuple[object, ...], output: list[Tensor]) -> None:
    a = Arguments.read(*inputs)
    frozen = (*a[1:4], *a.tables) if a.tables else ()
    if any(isinstance(each, Tensor) and each.requires_grad for each in frozen):
        raise RuntimeError(f"{a.op.name()} has no gradient for its codes or scales")
    kept = output[-2:] if a.keep else []
    library.save_arguments(ctx, [*inputs, *(kept or (None, None))])
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)  # otherwise zeros are made for the kept gate and up


def _gradients(
    ctx: library.Context, given: Sequence[Tensor | None], needed: list[bool]
) -> list[Tensor | None]:
    *args, gate, up = library.saved_arguments(ctx)
    a = Arguments.read(*args)._replace(keep=False)
    if all(grad is None for grad in given):
        return [None] * len(needed)
    grads = [
        a.x.new_zeros(shape, dtype=dtype) if grad is None else grad
        for grad, (shape, dtype) in zip(given, a.results, strict=False)
    ]
    if library.needs_plain_backward(*grads):
        found = library.differentiate(gated_mlp_forward.reference, a.flat, needed, grads)
    else:
        low_grad = None if a.down_a is None else grads[1]
        b = gated_mlp_backward.Arguments(a, grads[0], low_grad, gate, up, needed)
        found = b.op(*b.flat)
    return library.in_places(found, needed)


def _backward(ctx: library.Context, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    found = _gradients(ctx, grads, list(ctx.needs_input_grad[:DIFFERENTIABLE]))
    return *found, *[None] * (len(ctx.needs_input_grad) - DIFFERENTIABLE)


def _save_plain(ctx: library.Context, inputs: tuple[object, ...], output: Tensor) -> None:
    _save(ctx, Arguments.of(*inputs).flat, [output])


def _backward_plain(ctx: library.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    needed = [*ctx.needs_input_grad[:7], *[False] * (DIFFERENTIABLE - 7)]
    return *_gradients(ctx, [grad], needed)[:7], None, None, None


library.register_autograd(gated_mlp_forward.OP, _save, _backward)
library.register_autograd(gated_mlp_forward.QUANT_OP, _save, _backward)
library.register_autograd(GATED_MLP.op, _save_plain, _backward_plain)
