"""What the chunked ops share: their matmuls, and gradients that are added up over the chunks."""

import functools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.kernels import cpu
from fxweld.kernels.cpu.training import steps as cpu_steps
from fxweld.kernels.gpu.runtime.targets import Target, target_of
from fxweld.lowerings import routing
from fxweld.ops import linear
from fxweld.shapes import SMALL_M, Buffer, row_count
from fxweld.torch_private import known


def least_length(x: Tensor) -> int:
    """Of a chunk. With less, a matmul would wait for the sums that it adds to."""
    return 1024 if target_of(x.device) is None else 4096


def spans(total: int, longest: int) -> Iterator[slice]:
    """Even chunks; one, even of nothing."""
    count = max(-(-total // max(longest, 1)), 1)
    # Whole tiles of a GPU's matmul, and so aligned rows.
    length = min(-(-total // (count * 128)) * 128, longest) or 1
    return (slice(first, min(first + length, total)) for first in range(0, total or 1, length))


def matrix_in(scratch: Tensor, *shape: int) -> Tensor:
    return scratch[: math.prod(shape)].view(shape)


@functools.cache
def _library_is_faster(dtype: torch.dtype) -> bool:
    on_arm = cpu.instruction_set().startswith("neon") and torch_private.library_is_native(dtype)
    return dtype == torch.float32 or on_arm or cpu.has_matrix_unit(dtype)


def _on_our_matmul(x: Tensor) -> bool:
    return target_of(x.device) is None and not _library_is_faster(x.dtype)


def workspace_for(x: Tensor, *weights: Tensor) -> Buffer:
    """For a `Multiplier`."""
    streaming = routing.scratch_for(*(routing.route(x, weight) for weight in weights)).shape[0]
    blocks = torch.get_num_threads() * cpu.PRODUCT_WORKSPACE if _on_our_matmul(x) else 0
    return Buffer((torch.sym_max(streaming, blocks),), torch.float32)


def note(x: Tensor) -> str | None:
    target, rows = target_of(x.device), row_count(x)
    if known(rows <= SMALL_M):
        return f"untuned on {target.name}" if target else None
    above = "" if known(rows > SMALL_M) else f" above {SMALL_M} rows"
    return None if _on_our_matmul(x) else f"the library's matmul{above}"


def steps_for(target: Target | None) -> ModuleType:
    if target is None:
        cpu.load()
        return cpu_steps
    from fxweld.kernels.gpu.training import steps

    return steps


class Multiplier:
    """Matmuls that write only to their `out` and to the op's workspace."""

    def __init__(self, workspace: Tensor) -> None:
        self.workspace = workspace

    def __call__(self, a: Tensor, b: Tensor, out: Tensor, addend: Tensor | None = None) -> None:
        if _on_our_matmul(a):
            cpu_steps.multiply(a, b, addend, self.workspace, out)
        elif addend is None:
            torch.mm(a, b, out=out)
        else:
            torch.addmm(addend, a, b, out=out)

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if len(x) <= SMALL_M:
            band = min(routing.route(x, weight).band, SMALL_M)
            linear.OUT_OP(x, weight, bias, self.workspace, out, band)
        else:
            self(x, weight.t(), out, None if bias is None else bias.expand(out.shape))


class Total:
    """A gradient to which each chunk adds a part. In 16 bits, the running sum is kept in fp32."""

    def __init__(self, multiply: Multiplier, out: Tensor, sums: Tensor | None, parts: int) -> None:
        self.multiply, self.out, self.left, self.started = multiply, out, parts, False
        self.sums = out if sums is None else matrix_in(sums, *out.shape)

    @staticmethod
    def sums_size(like: Tensor) -> Any:
        return 0 if like.dtype == torch.float32 else like.numel()

    def add_product(self, a: Tensor, b: Tensor) -> None:
        if self.sums is self.out or _on_our_matmul(a):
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
