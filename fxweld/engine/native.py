"""Binds a decode step to buffers, so that each run of our ops is one call of a C++ plan.

The first token runs step by step, as a GPU's graph is captured. Each of our ops gets buffers that
stay, and a view of such a buffer or of a weight is then a constant. Any other step stays a torch
call. It moves ahead of the plan that is being built, unless it needs what that plan writes.

Only lengths then vary. A plan takes the cache's buffers at each call, and narrows them itself.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.engine import codegen
from fxweld.engine.program import SLOTS_AXIS, Name, Program, Size, Sizes, Step, leaves, mapped
from fxweld.graph.editing import callable_of
from fxweld.kernels import cpu
from fxweld.lowerings import LOWERINGS
from fxweld.lowerings.lowering import Plan
from fxweld.lowerings.sequence import LAUNCHED_OPS
from fxweld.ops import plans, sequence
from fxweld.shapes import has_even_rows, row_count


class _CompiledPlan:
    def __init__(self, tensors: list[Tensor], text: str, is_one_region: bool) -> None:
        self._handle = plans.PREPARE(tensors, text, is_one_region)
        weakref.finalize(self, plans.RELEASE, self._handle).atexit = False

    def __call__(self, inputs: list[Tensor], numbers: list[int]) -> None:
        plans.RUN(self._handle, inputs, numbers)


@dataclass
class _Run:
    launches: list[tuple[torch_private.OpOverload, list[object]]] = field(default_factory=list)
    written: set[int] = field(default_factory=set)  # by storage
    # ATen's matmul would have one thread inside a parallel region.
    may_call_aten: bool = False


class NativeStep:
    """It owns its buffers, so one thread uses it at a time. Its outputs may be those buffers."""

    def __init__(
        self,
        program: Program,
        constants: Mapping[Name, Tensor],
        given: Mapping[Name, Tensor],
        sizes: Sizes,
    ) -> None:
        cpu.load()
        self._sizes = sizes
        self._values: dict[Name, object] = {**constants, **given}
        self._fixed: dict[Name, object] = dict(constants)
        self._aliases: dict[object, Name] = {}
        self._narrows: dict[Name, Step] = {}
        self._scratch: dict[object, Tensor] = {}
        self._steps: list[Step] = []
        self._emitted: set[Name] = set()
        self._run = _Run()
        for step in program.steps:
            args, kwargs = mapped(self._canonical, (step.args, step.kwargs))
            self._add(step._replace(args=args, kwargs=kwargs))
        self._close_run()
        outputs = mapped(self._canonical, program.outputs)
        self._emit_narrows(list(leaves(outputs)))
        self.first_outputs = mapped(self._value, outputs)
        self.run = codegen.function_of(self._steps, list(given), self._fixed, outputs)
        # These hold the first token's cache.
        self._values.clear()

    def _canonical(self, leaf: object) -> object:
        return self._aliases.get(leaf, leaf) if isinstance(leaf, Name) else leaf

    def _value(self, leaf: object) -> object:
        if isinstance(leaf, Size):
            return codegen.evaluator(leaf.text)(self._sizes)
        return self._values[leaf] if isinstance(leaf, Name) else leaf

    def _add(self, step: Step) -> None:
        spelling = step.is_view and (step.target, repr((step.args, step.kwargs)))
        if spelling in self._aliases:
            self._aliases[step.name] = self._aliases[spelling]
            return
        args, kwargs = mapped(self._value, (step.args, step.kwargs))
        if plan := self._plan(step, args):
            self._launch(step, args, plan)
            return
        result = self._values[step.name] = callable_of(step.target)(*args, **kwargs)
        is_static = not step.has_sizes and all(name in self._fixed for name in step.reads)
        if is_static and not step.writes and len(step.reads) == 1 and _is_alias(result, args):
            self._fixed[step.name] = result
            return
        if spelling:
            self._aliases[spelling] = step.name
        is_narrow = step.target == "narrow" and len(args) == 4 and len(step.reads) == 1
        if is_narrow and step.is_view and args[1] == SLOTS_AXIS:
            self._emit_narrows(step.reads)
            self._narrows[step.name] = step
            return
        if step.writes or (not step.is_view and self._run.written & _storages((args, kwargs))):
            self._close_run()
        self._emit_narrows(step.reads)
        self._steps.append(step)

    def _emit_narrows(self, names: Sequence[object]) -> None:
        for name in names:
            if name in self._narrows and name not in self._emitted:
                self._emitted.add(name)
                self._steps.append(self._narrows[name])

    def _plan(self, step: Step, args: Sequence[object]) -> Plan | None:
        """Returns the step's plan, or None if no C++ plan can launch it."""
        if step.target not in LAUNCHED_OPS or step.kwargs or step.grows or step.has_sizes:
            return None
        lowering = LOWERINGS[step.target]
        plan, named = lowering.plan(None, *args), dict(zip(lowering.names, args, strict=False))
        matrices = (named.get(name) for name in lowering.matrices)
        has_rows = all(has_even_rows(each) for each in matrices if isinstance(each, Tensor))
        is_empty = 0 in plan.results[0].shape
        return plan if has_rows and not is_empty and not plan.fallback else None

    def _launch(self, step: Step, args: Sequence[object], plan: Plan) -> None:
        lowering = LOWERINGS[step.target]
        scratch = []
        for name, (shape, dtype) in plan.scratch.items():
            if (key := (name, tuple(shape), dtype)) not in self._scratch:
                self._scratch[key] = torch.empty(shape, dtype=dtype)
            scratch.append(self._scratch[key])
        results = [torch.empty(shape, dtype=dtype) for shape, dtype in plan.results]
        lowering.out_op(*lowering.out_arguments(plan, args, scratch, results))
        result = results if lowering.returns_several else results[0]
        self._values[step.name] = self._fixed[step.name] = result

        written = torch_private.written_arguments(lowering.op, args)
        self._run.written |= _storages([results, written])
        operands = mapped(self._operand, step.args)
        flat = lowering.out_arguments(plan, operands, scratch, results)
        self._run.launches.append((lowering.out_op, flat))
        if plan.max_rows is not None and isinstance(x := args[0], Tensor):
            self._run.may_call_aten |= row_count(x) > plan.max_rows

    def _operand(self, leaf: object) -> object:
        if isinstance(leaf, Name):
            return self._fixed.get(leaf, leaf)
        return self._value(leaf)

    def _close_run(self) -> None:
        run, self._run = self._run, _Run()
        if not run.launches:
            return
        operands = list(leaves([args for _, args in run.launches]))
        narrows = {each: self._narrows.get(each) for each in operands if isinstance(each, Name)}
        operands += (self._operand(step.args[0]) for step in narrows.values() if step)
        tensors = {id(each): each for each in operands if isinstance(each, Tensor)}
        names = (each for each in operands if isinstance(each, Name) and not narrows.get(each))
        inputs = list(dict.fromkeys(names))
        indices: dict[object, int] = {key: i for i, key in enumerate((*tensors, *inputs))}
        numbers: dict[object, int] = {}

        def index_of(operand: object) -> int:
            return indices[id(operand) if isinstance(operand, Tensor) else operand]

        text = [plans.input_step() for _ in inputs]
        for name, step in narrows.items():
            if step:
                base, _, *bounds = step.args
                places = [numbers.setdefault(bound, len(numbers)) for bound in bounds]
                text.append(plans.narrow_step(index_of(self._operand(base)), SLOTS_AXIS, *places))
                indices[name] = len(indices)
        text += (sequence.launch_step(op, args, index_of) for op, args in run.launches)
        plan = _CompiledPlan(list(tensors.values()), "".join(text), not run.may_call_aten)
        name = Name(f"plan{len(self._steps)}")
        self._steps.append(Step(name, plan, (inputs, list(numbers)), {}, writes=True))


def _storages(tree: object) -> set[int]:
    return {
        torch_private.address_of_storage(each) for each in leaves(tree) if isinstance(each, Tensor)
    }


def _is_alias(result: object, args: Sequence[object]) -> bool:
    own = list(leaves(result))
    return all(isinstance(each, Tensor) for each in own) and _storages(own) <= _storages(args)
