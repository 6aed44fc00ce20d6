"""The calling convention of every op: a plan names the buffers, and the out variant runs in them.

    plan = lowering.plan(target, *arguments)                once for each shape
    out_op(*arguments, *scratch, results, max_rows)         at each call

Inductor and a `sequence` allocate a plan's buffers in the graph. A direct call allocates them anew.
On a GPU, the out variant's launches are recorded once for each shape too.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.checks import check_activation, check_operand
from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime import recording, targets
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.ops import library
from fxweld.shapes import SMALL_M, Buffer, row_count
from fxweld.torch_private import OpOverload

_Arguments = TypeVar("_Arguments")
_Operand = TypeVar("_Operand")

_MOST_PLANS = 4096
_plans: dict[Hashable, "Plan"] = {}
_replays: dict[Hashable, recording.Replay | None] = {}


class Plan(NamedTuple):
    scratch: Mapping[str, Buffer]  # by their names in the out variant's schema
    results: Sequence[Buffer]
    note: str | None = None  # for the report: what falls back, and whether the tiles are tuned
    max_rows: int | None = None  # a matmul with more rows falls back to ATen's
    fallback: Callable[..., Tensor] | None = None  # if set, it is called instead of the out variant


class Call(NamedTuple):
    """What a launch gets beside the op's own arguments."""

    target: Target | None  # None is the CPU
    scratch: Mapping[str, Tensor]
    results: Sequence[Tensor]
    max_rows: int = 0


@dataclass(frozen=True, eq=False)
class Lowering(Generic[_Arguments]):
    op: OpOverload
    out_op: OpOverload
    read: Callable[..., _Arguments]
    check: Callable[[_Arguments], None]
    # The arguments may be fake and have symbolic sizes. It adds no guard.
    make_plan: Callable[[Target | None, _Arguments], Plan]
    launch: Callable[[_Arguments, Call], None] | None  # None for an op of the CPU alone
    # Whether `launch` serves the CPU too. Otherwise C++ implements the out variant there.
    serves_cpu: bool = False
    # Its kernels need contiguous rows, so Inductor may not lay its operands out anew.
    keeps_strides: bool = False
    # The out variant takes these arguments with their leading axes flattened.
    matrices: tuple[str, ...] = ()

    @functools.cached_property
    def names(self) -> list[str]:
        """The out variant's argument names: the op's own, the scratch, `out`, and any `band`."""
        return [formal.name for formal in torch_private.schema_arguments(self.out_op)]

    @functools.cached_property
    def input_count(self) -> int:
        return len(torch_private.schema_arguments(self.op))

    @functools.cached_property
    def scratch_names(self) -> list[str]:
        return self.names[self.input_count : self.names.index("out")]

    @functools.cached_property
    def returns_several(self) -> bool:
        out = torch_private.schema_arguments(self.out_op)[self.names.index("out")]
        return isinstance(out.type, torch.ListType)

    def plan(self, target: Target | None, *args: object) -> Plan:
        """Plans a call. The scratch has each name of the schema in order, empty if unused."""
        plan = self.make_plan(target, self.read(*args))
        unused = Buffer((0,), torch.float32)
        return plan._replace(scratch={n: plan.scratch.get(n, unused) for n in self.scratch_names})

    def out_arguments(
        self,
        plan: Plan,
        args: Sequence[object],
        scratch: Sequence[_Operand],
        results: Sequence[_Operand],
        as_matrix: Callable[[_Operand], _Operand] = lambda operand: operand,
    ) -> list[object]:
        """The out variant's arguments, from tensors, nodes or Inductor's buffers."""
        flat: list = [*args, *scratch, list(results) if self.returns_several else results[0]]
        for place in map(self.names.index, self.matrices):
            flat[place] = None if flat[place] is None else as_matrix(flat[place])
        return flat if plan.max_rows is None else [*flat, plan.max_rows]

    def for_tensors(self) -> "Lowering[_Arguments]":
        """Returns this lowering for the op's `Tensor` overload."""
        op, out_op = (each.overloadpacket.Tensor for each in (self.op, self.out_op))
        return replace(self, op=op, out_op=out_op)

    def register(self) -> None:
        library.LIBRARY.impl(self.op, self._run, "CompositeExplicitAutograd")
        library.LIBRARY.impl(self.out_op, self._run_out, "CompositeExplicitAutograd")

    @functools.cached_property
    def _kinds(self) -> tuple[list[bool], list[bool], list[int]]:
        """Which of the out variant's arguments are tensors, which are scalars, and its lists."""
        kinds = [str(formal.type) for formal in torch_private.schema_arguments(self.out_op)]
        tensors = ["Tensor" in kind and "List" not in kind for kind in kinds]
        scalars = ["Tensor" not in kind and "List" not in kind for kind in kinds]
        return tensors, scalars, [place for place, kind in enumerate(kinds) if "List" in kind]

    def _signature(self, target: Target | None, args: Sequence) -> tuple[Hashable, list[Tensor]]:
        """All that a plan may depend on, and the tensors. `args` may be the out variant's."""
        are_tensors, are_scalars, lists = self._kinds
        given, scalars = (
            [*itertools.compress(args, are_tensors)],
            [*itertools.compress(args, are_scalars)],
        )
        for place in lists:
            own = (args[place] if place < len(args) else None) or ()
            (given if self.names[place] == "out" else scalars).extend(own)
            scalars.append(place < len(args) and args[place] is not None and (len(own),))
        traits = [t is not None and (t.shape, t.stride(), t.dtype, t.device) for t in given]
        key = self, target, torch.get_num_threads(), *traits, *scalars
        return key, [each for each in given if each is not None]

    def _checked_plan(self, target: Target | None, args: Sequence[object], key: Hashable) -> Plan:
        """Checks and plans once for each signature."""
        if (plan := _plans.get(key)) is None:
            inputs = args[: self.input_count]
            self.check(self.read(*inputs))
            plan = self.plan(target, *inputs)
            if len(args) > len(inputs):
                self._check_buffers(plan, args)
            if max(len(_plans), len(_replays)) >= _MOST_PLANS:
                forget_plans()
            _plans[key] = plan
        return plan

    def _run(self, x: Tensor, *rest: object) -> Tensor | list[Tensor]:
        target, args = targets.target_of(x.device), (x, *rest)
        plan = self._checked_plan(target, args, self._signature(target, args)[0])
        if plan.fallback:
            return plan.fallback(*args)
        scratch, results = (
            [x.new_empty(shape, dtype=dtype) for shape, dtype in buffers]
            for buffers in (plan.scratch.values(), plan.results)
        )
        self.out_op(*self.out_arguments(plan, args, scratch, results, _as_matrix))
        return results if self.returns_several else results[0]

    def _run_out(self, x: Tensor, *rest: object) -> None:
        target, args = targets.target_of(x.device), (x, *rest)
        if target is None and not self.serves_cpu:
            check_activation(x)
            # This is reached once: from then on the dispatcher prefers the C++ kernels.
            cpu.load(cpu.part_of(self.op.name()))
            self.out_op(*args)
            return
        key, tensors = self._signature(target, args)
        if self.serves_cpu:
            self._checked_plan(target, args, key)
            with torch.cuda.device(x.get_device()):
                return self._launch(target, args)
        addresses = [tensor.data_ptr() for tensor in tensors]
        precision = x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision
        whole = key, recording.traits_of(addresses), precision
        with torch.cuda.device(x.get_device()):
            if replay := _replays.get(whole):
                return replay(addresses)
            self._checked_plan(target, args, key)
            launch = functools.partial(self._launch, target, args)
            if whole in _replays:
                return launch()
            scratch = list(self._call(target, args).scratch.values())
            _replays[whole] = recording.record(launch, tensors, scratch)

    def _launch(self, target: Target | None, args: Sequence[object]) -> None:
        assert self.launch, f"{self.op} has no GPU kernel"
        self.launch(self.read(*args[: self.input_count]), self._call(target, args))

    def _call(self, target: Target | None, args: Sequence) -> Call:
        named = dict(zip(self.names, args, strict=True))
        results = named["out"] if self.returns_several else [named["out"]]
        scratch = {name: named[name] for name in self.scratch_names}
        return Call(target, scratch, results, named.get("band", 0))

    def _check_buffers(self, plan: Plan, args: Sequence) -> None:
        """Keeps a launch from reaching outside its tensors, as the C++ bindings do on the CPU."""
        x, call = args[0], self._call(None, args)
        if plan.max_rows is not None:
            check_operand("x", x, x, "M", "K")
            if min(len(x), call.max_rows) > SMALL_M:
                raise ValueError(f"band must be at most {SMALL_M} on a GPU, not {call.max_rows}")
        if len(call.results) != len(plan.results):
            raise ValueError(f"out must have {len(plan.results)} tensors")
        pairs = [(name, call.scratch[name], buffer) for name, buffer in plan.scratch.items()]
        pairs += [("out", *pair) for pair in zip(call.results, plan.results, strict=True)]
        for name, given, (shape, dtype) in pairs:
            if name != "out" and len(shape) == 1:
                # A launch uses flat scratch only as far as it reaches, or fails to view it.
                fits = given.dim() == 1 and (given.dtype == dtype or not given.numel())
            else:
                # A result keeps the leading axes that x had before it was flattened.
                own = _as_matrix(given).shape if self.matrices and name == "out" else given.shape
                fits = own == tuple(shape) and given.dtype == dtype
            if not (fits and given.is_contiguous() and given.device == x.device):
                raise ValueError(f"{name} must be a contiguous {dtype} {list(shape)} on {x.device}")


def forget_plans() -> None:
    """Drops the cached plans. The tuner calls this when it changes the tile tables."""
    _plans.clear()
    _replays.clear()


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(row_count(tensor), tensor.shape[-1])
