"""product: `addend + a @ b`, for matrices of any strides, and its gradients.

On a CPU, 16-bit operands take our GEMM: torch's is scalar where the type is not native, and copies
the addend first. Elsewhere it is torch's own.
"""

import torch
from torch import Tensor

from fxweld.kernels import cpu
from fxweld.kernels.cpu.training import steps
from fxweld.kernels.gpu.runtime import targets
from fxweld.ops import library

library.LIBRARY.define("product(Tensor a, Tensor b, Tensor? addend) -> Tensor")
OP = torch.ops.fxweld.product.default


def is_ours(a: Tensor) -> bool:
    return a.is_cpu and not targets.target_of(a.device) and cpu.gemm_is_faster(a.dtype)


def _multiply(a: Tensor, b: Tensor, addend: Tensor | None) -> Tensor:
    out = _fake(a, b, addend)
    if not is_ours(a):
        return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
    cpu.load()
    workspace = a.new_empty(torch.get_num_threads() * cpu.PRODUCT_WORKSPACE, dtype=torch.float32)
    steps.multiply(a, b, addend, workspace, out)
    return out


def _fake(a: Tensor, b: Tensor, addend: Tensor | None) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """For a backward. Where the kernel would be torch's, a compiler gets to see that."""
    return OP(a, b, None) if is_ours(a) and not library.needs_plain_backward(a, b) else a @ b


def _save(ctx: library.Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    (a, b, _), needed = inputs, ctx.needs_input_grad
    ctx.save_for_backward(a if needed[1] else None, b if needed[0] else None)


def _backward(ctx: library.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    with library.without_autocast(grad):
        return (
            None if b is None else multiply(grad, b.t()),
            None if a is None else multiply(a.t(), grad),
            grad if ctx.needs_input_grad[2] else None,
        )


library.LIBRARY.impl(OP, _multiply, "CompositeExplicitAutograd")
torch.library.register_fake(OP, _fake, lib=library.LIBRARY)
library.register_autograd(OP, _save, _backward)
