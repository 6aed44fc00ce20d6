"""What the chunked ops share: their matmuls, and gradients that are added up over the chunks."""

import functools
import math
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from fxweld.formats import format_of
from fxweld.formats.format import joined, may_fall_back
from fxweld.kernels import cpu
from fxweld.kernels.cpu.training import steps as cpu_steps
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings.lowering import Call
from fxweld.operands import Matmul, Projection, Quantized
from fxweld.ops.matmul import op_for
from fxweld.shapes import SMALL_M, Buffer, row_count, sym_max
from fxweld.torch_private import known


def least_length(target: Target | None) -> int:
    """The shortest chunk. With a shorter one, a matmul is bound by the sums that it adds to."""
    return 4096 if target else 1024


def spans(total: int, longest: int) -> Iterator[slice]:
    """Cuts a length into chunks of about one size. A length of 0 gives one empty chunk."""
    count = max(-(-total // max(longest, 1)), 1)
    # A multiple of 128 fills the tiles of a GPU's matmul, and keeps rows aligned.
    length = min(-(-total // (count * 128)) * 128, longest) or 1
    return (slice(first, min(first + length, total)) for first in range(0, total or 1, length))


def matrix_in(scratch: Tensor, *shape: int) -> Tensor:
    return scratch[: math.prod(shape)].view(shape)


def _on_our_matmul(target: Target | None, dtype: torch.dtype) -> bool:
    return target is None and cpu.gemm_is_faster(dtype)


def scratch_for(target: Target | None, m: Matmul, is_backward: bool) -> dict[str, Buffer]:
    """Plans the scratch of a `Multiplier`. `dense` holds one quantized weight at a time."""
    pairs = list(zip(m.projections, m.in_features, strict=True))
    route = joined([format_of(p.weight).route(target, m.x, p, k, False) for p, k in pairs])
    is_ours = _on_our_matmul(target, m.x.dtype)
    floats = sym_max(route.floats, torch.get_num_threads() * cpu.PRODUCT_WORKSPACE * is_ours)
    size = 0
    if is_backward or may_fall_back(m.x, min(route.max_rows, SMALL_M)):
        size = functools.reduce(sym_max, (p.out_features * k for p, k in pairs))
    return {"workspace": Buffer((floats,), torch.float32), "dense": Buffer((size,), m.x.dtype)}


def note(target: Target | None, x: Tensor) -> str | None:
    rows = row_count(x)
    if known(rows <= SMALL_M):
        return f"untuned on {target.name}" if target else None
    above = "" if known(rows > SMALL_M) else f" above {SMALL_M} rows"
    return None if _on_our_matmul(target, x.dtype) else f"ATen fallback{above}"


def steps_for(target: Target | None) -> ModuleType:
    if target is None:
        cpu.load()
        return cpu_steps
    from fxweld.kernels.gpu.training import steps

    return steps


class Multiplier:
    """Matmuls that write only to their `out` and to the op's scratch."""

    def __init__(self, call: Call) -> None:
        self.target, self.workspace = call.target, call.scratch["workspace"]
        self.dense = call.scratch.get("dense", self.workspace)

    def __call__(self, a: Tensor, b: Tensor, out: Tensor, addend: Tensor | None = None) -> None:
        if _on_our_matmul(self.target, a.dtype):
            cpu_steps.multiply(a, b, addend, self.workspace, out)
        elif addend is None:
            torch.mm(a, b, out=out)
        else:
            torch.addmm(addend, a, b, out=out)

    def matrix(self, p: Projection, k: int) -> Tensor:
        """The weight as [N, K]. It is valid until the next call, or the next projection."""
        return format_of(p.weight).matrix(self.target, p.weight, k, self.dense)

    def project(self, x: Tensor, p: Projection, out: Tensor) -> None:
        # A layer that rounds its activations does so in its own op, whatever the rows.
        if len(x) <= SMALL_M or p.activations:
            op = op_for(m := Matmul(x, [p]))
            max_rows = format_of(p.weight).route(self.target, x, p, x.shape[1], False).max_rows
            scratch = [self.workspace, self.dense][: 1 + isinstance(p.weight, Quantized)]
            op.out_op(*op.flatten(m), *scratch, out, max_rows)
        else:
            bias = None if p.bias is None else p.bias.expand(out.shape)
            self(x, self.matrix(p, x.shape[1]).t(), out, bias)


class Total:
    """A gradient to which each chunk adds a part. In 16 bits, the running sum is kept in fp32."""

    def __init__(self, multiply: Multiplier, out: Tensor, sums: Tensor | None, parts: int) -> None:
        self.multiply, self.out, self.left, self.started = multiply, out, parts, False
        self.sums = out if sums is None else matrix_in(sums, *out.shape)

    @staticmethod
    def sums_size(like: Tensor) -> int:
        return 0 if like.dtype == torch.float32 else like.numel()

    def add_product(self, a: Tensor, b: Tensor) -> None:
        if self.sums is self.out or _on_our_matmul(self.multiply.target, a.dtype):
            out = self.out if self.left == 1 else self.sums
            self.multiply(a, b, out, self.sums if self.started else None)
            self.left, self.started = self.left - 1, True
        else:
            self.multiply(a, b, self.out)
            self._add(self.out)

    def add_rows(self, a: Tensor) -> None:
        if self.sums is self.out and self.started:
            self.out.add_(a.sum(0))
        else:
            self._add(torch.sum(a, 0, out=self.out))

    def _add(self, part: Tensor) -> None:
        if self.sums is not self.out:
            self.sums.add_(part) if self.started else self.sums.copy_(part)
            if self.left == 1:
                self.out.copy_(self.sums)
        self.left, self.started = self.left - 1, True


def totals(
    multiply: Multiplier, outs: dict[str, Tensor], sums: Tensor, parts: int
) -> dict[str, Total]:
    """Shares out `sums`, which has `Total.sums_size` for each, unless there is but one part."""
    found = {}
    for name, out in outs.items():
        size = Total.sums_size(out) if parts > 1 else 0
        found[name] = Total(multiply, out, sums if size else None, parts)
        sums = sums[size:]
    return found
