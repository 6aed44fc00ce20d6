"""One plan of buffers, two ways to run it: as buffers of Inductor's graph, or fresh each call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.checks import check_activation, check_operand
from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime import targets
from fxweld.ops import library
from fxweld.shapes import SMALL_M, Buffer, row_count
from fxweld.torch_private import OpOverload


class Plan(NamedTuple):
    buffers: Sequence[Buffer]  # the out variant's scratch, then its results
    note: str | None  # for the report: what goes to the library, and whether tiles are measured
    # For an op that takes x as rows: more than this go to the library's matmul.
    band: int | None = None
    # If set, the result comes from this call, and not from the out variant.
    by_library: Callable[..., Tensor] | None = None
    # For an op that returns a list: how many of the buffers are in it.
    results: int | None = None
    # For such an op: the places of those arguments that its out variant takes as rows.
    matrices: tuple[int, ...] = ()

    @property
    def settings(self) -> list[int]:
        """The out variant's last arguments."""
        return [] if self.band is None else [self.band]

    def split(self, buffers: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The scratch, and the results."""
        count = len(buffers) - (1 if self.results is None else self.results)
        return buffers[:count], buffers[count:]


@dataclass(frozen=True)
class Lowering:
    op: OpOverload
    out_op: OpOverload
    check: Callable[..., None]
    # From the op's arguments, which may be fake and have symbolic sizes. Adds no guard.
    plan: Callable[..., Plan]
    # From a target, the op's arguments, the buffers and any band. None for an op of the CPU alone.
    launch: Callable[..., None] | None
    # It takes None for a target, too. Otherwise C++ implements the out variant on the CPU.
    serves_cpu: bool = False
    # Its kernels need contiguous rows, so Inductor may not lay its operands out anew.
    keeps_strides: bool = False

    def for_tensors(self) -> "Lowering":
        """The same for the op's `Tensor` overload."""
        op, out_op = (each.overloadpacket.Tensor for each in (self.op, self.out_op))
        return replace(self, op=op, out_op=out_op)

    def register(self) -> None:
        library.LIBRARY.impl(self.op, self._run, "CompositeExplicitAutograd")
        library.LIBRARY.impl(self.out_op, self._run_out, "CompositeExplicitAutograd")

    def _run(self, x: Tensor, *rest: Any) -> Any:
        self.check(x, *rest)
        plan = self.plan(x, *rest)
        if plan.by_library:
            return plan.by_library(x, *rest)
        scratch, planned = plan.split(plan.buffers)
        buffers = [x.new_empty(shape, dtype=dtype) for shape, dtype in scratch]
        if plan.results is not None:
            results = [x.new_empty(shape, dtype=dtype) for shape, dtype in planned]
            args = [x, *rest]
            for place in plan.matrices:
                args[place] = args[place].reshape(row_count(x), args[place].shape[-1])
            self.out_op(*args, *buffers, results, *plan.settings)
            return results
        if plan.band is None:
            out = x.new_empty(plan.buffers[-1].shape)
            self.out_op(x, *rest, *buffers, out)
            return out
        rows, features = plan.buffers[-1].shape
        out = x.new_empty((*x.shape[:-1], features))
        matrix = x.reshape(rows, x.shape[-1])
        self.out_op(matrix, *rest, *buffers, out.view(rows, features), plan.band)
        return out

    def _run_out(self, x: Tensor, *rest: Any) -> None:
        target = targets.target_of(x.device)
        if target is None and not self.serves_cpu:
            check_activation(x)
            # Reached once: from then on the dispatcher prefers the C++ kernels' own registration.
            cpu.load()
            self.out_op(x, *rest)
            return
        self._check_out(x, *rest)
        assert self.launch, f"{self.op} has no GPU kernel"
        with torch.cuda.device(x.get_device()):
            self.launch(target, x, *rest)

    def _check_out(self, x: Tensor, *rest: Any) -> None:
        """What bindings.cpp checks on the CPU: no launch may reach outside its tensors."""
        names = [argument.name for argument in torch_private.schema_arguments(self.out_op)]
        count = len(torch_private.schema_arguments(self.op))
        args = x, *rest
        self.check(*args[:count])
        plan = self.plan(*args[:count])
        if plan.band is not None:
            check_operand("x", x, x, "M", "K")
            if min(len(x), args[-1]) > SMALL_M:
                raise ValueError(f"band must be at most {SMALL_M} on a GPU, not {args[-1]}")
        scratch, results = plan.split(plan.buffers)
        given_buffers = list(args[count : count + len(scratch) + 1])
        if plan.results is not None:
            given_buffers += given_buffers.pop()
        if len(given_buffers) != len(plan.buffers):
            raise ValueError(f"out must have {len(results)} tensors")
        labels = [*names[count:][: len(scratch)], *["out"] * len(results)]
        for name, given, (shape, dtype) in zip(labels, given_buffers, plan.buffers, strict=True):
            # A launch uses flat scratch only as far as it reaches, or fails to view it.
            flat = len(shape) == 1 and name != "out"
            sized = given.dim() == 1 if flat else given.shape == tuple(shape)
            if plan.matrices and name == "out":  # it has the leading axes that x had
                sized = (row_count(given), *given.shape[-1:]) == tuple(shape)
            if not (
                sized and given.is_contiguous() and (given.dtype, given.device) == (dtype, x.device)
            ):
                raise ValueError(f"{name} must be a contiguous {dtype} {list(shape)} on {x.device}")
