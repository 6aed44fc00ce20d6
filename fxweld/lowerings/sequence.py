"""On a CPU, a run of our ops becomes one call, so that no Python lies between their launches.

    q, k, v = linear_fused(x, ...)
    q, k = rotary(q.view(...), ...)      ->     buffers = empty(...), empty(...), ...
    y = attention(q, ...)                       sequence_out(inputs, buffers, program)

The program names each op's out variant and the views between them. Its buffers are the graph's, and
one is used again once its last reader has run. The inner compiler sees one node for all the layers.

A run goes on past another node if that reads nothing which the run makes or writes, and itself
writes nothing. A symbolic size must be a product of sizes of the graph's inputs.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.graph import conditions, editing
from fxweld.graph.calls import is_tensor, is_view, may_be_view, may_write, value
from fxweld.graph.conditions import Candidate, Settings
from fxweld.graph.sizes import InputSizes
from fxweld.kernels.gpu.runtime import targets
from fxweld.lowerings import LOWERINGS
from fxweld.lowerings.lowering import Plan
from fxweld.ops import (
    add_lora,
    attention,
    causal_conv,
    experts,
    gated_delta,
    grouped_linear,
    matmul,
    norm,
    pointwise,
    quant_grouped_linear,
    rotary,
    routing,
    selective_update,
    sequence,
)
from fxweld.shapes import Buffer, has_even_rows
from fxweld.torch_private import known

LAUNCHED_OPS = (
    *(each.op for each in matmul.FUSED.values()),
    *(each.OP for each in (attention, rotary, norm, pointwise, add_lora)),
    *(each.OP for each in (causal_conv, gated_delta, selective_update)),
    *(each.OP for each in (experts, grouped_linear, quant_grouped_linear)),
    *(routing.ROUTE, routing.DISPATCH, routing.COMBINE),
)


@dataclass(eq=False)
class _Result:
    buffer: Buffer
    whole: Tensor  # a fake of it
    node: Node | None = None


@dataclass
class _Run:
    sizes: InputSizes
    plans: dict[Node, Plan] = field(default_factory=dict)
    results: dict[Node, list[_Result]] = field(default_factory=dict)
    # Each node that is a result or a view of one: which, and a fake that has the view's geometry.
    views: dict[Node, tuple[_Result, Tensor]] = field(default_factory=dict)
    # The tensors from outside, by their memory.
    read: dict[int, set[Node]] = field(default_factory=lambda: defaultdict(set))
    written: dict[int, Node] = field(default_factory=dict)
    # Those written tensors of which the program can take views.
    caches: dict[Node, _Result] = field(default_factory=dict)

    def owns(self, node: Node) -> bool:
        return node in self.plans or node in self.views

    def accepts(self, op: Node) -> bool:
        """Written memory must be one argument: functionalization would take an alias as a copy."""
        outside = [each for each in op.all_input_nodes if not self.owns(each)]
        return all(self.written.get(_memory(n), n) is n for n in outside) and all(
            not self.owns(n) and self.read[_memory(n)] <= {n} for n in _written_by(op)
        )

    def add_op(self, op: Node, plan: Plan) -> None:
        for each in op.all_input_nodes:
            if not self.owns(each):
                self.read[_memory(each)].add(each)
        self.written |= {_memory(each): each for each in _written_by(op)}
        like = value(op.all_input_nodes[0])
        with torch_private.fake_mode_of(like):
            results = [_Result(b, like.new_empty(b.shape, dtype=b.dtype)) for b in plan.results]
            for each in _written_by(op):
                shape, dtype = value(each).shape, value(each).dtype
                if self.sizes.knows(shape) and conditions.is_dense(value(each)):
                    whole = like.new_empty(shape, dtype=dtype)
                    self.caches.setdefault(each, _Result(Buffer(shape, dtype), whole))
        self.plans[op], self.results[op] = plan, results
        if not LOWERINGS[op.target].returns_several:
            self._name(results[0], op)

    def _name(self, result: _Result, node: Node) -> None:
        result.node, self.views[node] = node, (result, result.whole)

    def add_view(self, node: Node) -> bool:
        source = node.args[0] if node.args else None
        if not isinstance(source, Node):
            return False
        if node.target is operator.getitem and source in self.plans and source not in self.views:
            result = self.results[source][node.args[1]]  # type: ignore[index]
            if result.node is None:
                self._name(result, node)
            return result.node is node
        if not may_be_view(node) or list(filter(is_tensor, node.all_input_nodes)) != [source]:
            return False
        if source in self.caches:
            result, fake = self.caches[source], self.caches[source].whole
        elif source in self.views:
            result, fake = self.views[source]
        else:
            return False
        # The view is run again, because a rewrite keeps the recorded values of replaced nodes.
        with torch_private.fake_mode_of(result.whole):
            args, kwargs = torch.fx.node.map_arg((node.args[1:], node.kwargs), value)
            viewed = editing.callable_of(node.target)(fake, *args, **kwargs)
        for each in viewed if isinstance(viewed, list | tuple) else [viewed]:
            is_alias = torch_private.share_storage(each, result.whole)
            if not (is_alias and each.dtype == result.whole.dtype and known(each.numel() > 0)):
                return False
            if not all(map(self.sizes.knows, _geometry(each))):
                return False
        self.views[node] = result, viewed
        return True

    def lets_pass(self, node: Node) -> bool:
        inputs = node.all_input_nodes
        touches = any(self.owns(n) or (is_tensor(n) and _memory(n) in self.written) for n in inputs)
        return not touches and not may_write(node)

    def results_read_by(self, op: Node) -> list[_Result]:
        return [self.views[each][0] for each in op.all_input_nodes if each in self.views]

    def escapes(self, node: Node) -> bool:
        users = (user for user in node.users if user not in self.plans)
        return any(user not in self.views or self.escapes(user) for user in users)


def _memory(node: Node) -> int:
    return torch_private.storage_id(value(node))


def _written_by(op: Node) -> list[Node]:
    written = torch_private.written_arguments(LOWERINGS[op.target].op, op.args)
    return [arg for arg in written if isinstance(arg, Node)]


def _plan_of(node: Node, sizes: InputSizes) -> Plan | None:
    """Returns the node's plan, or None if no sequence can run it."""
    inputs = node.all_input_nodes
    if node.target not in LAUNCHED_OPS or node.kwargs or not all(map(is_tensor, inputs)):
        return None
    if not conditions.are_plain(inputs) or targets.target_of(value(inputs[0]).device):
        return None
    if is_tensor(node) and value(node).requires_grad:
        return None
    examples: Any = torch.fx.node.map_arg(node.args, value)
    lowering = LOWERINGS[node.target]
    plan, named = lowering.plan(None, *examples), dict(zip(lowering.names, examples, strict=False))
    is_known = all(sizes.knows(each.shape) for each in (*plan.scratch.values(), *plan.results))
    if plan.fallback or not is_known or not value(inputs[0]).is_cpu:
        return None
    is_empty = not all(known(size > 0) for size in plan.results[0].shape)
    has_rows = all(
        named.get(name) is None or has_even_rows(named[name]) for name in lowering.matrices
    )
    return plan if has_rows and not is_empty else None


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    run = _Run(sizes := InputSizes(module.graph))
    for node in [] if settings.is_nested else list(module.graph.nodes):
        if torch_private.is_erased(node):
            continue
        plan = _plan_of(node, sizes)
        if run.plans and not (run.accepts(node) if plan else _continues(run, node)):
            if len(run.plans) > 1:
                yield Candidate(min(run.plans), functools.partial(_rewrite, run))
            run = _Run(sizes)
        if plan and run.accepts(node):
            run.add_op(node, plan)


def _continues(run: _Run, node: Node) -> bool:
    if node.op == "output":
        return False
    return run.add_view(node) or run.lets_pass(node) or run.sizes.reads_from_inputs(node)


def _spelling(node: Node) -> object:
    """Returns a key that views share if written alike. It is text, since True == 1."""
    return (node.target, repr((node.args, node.kwargs))) if is_view(node) else node


def _geometry(view: Tensor) -> tuple[Sequence[int], ...]:
    return (cast(int, view.storage_offset()),), view.shape, view.stride()


def _sizes_in(run: _Run) -> Iterator[int]:
    """The numbers that the program's views are made of."""
    views = (view for _, view in run.views.values() if isinstance(view, Tensor))
    return (size for view in views for each in _geometry(view) for size in each)


class _Program:
    """Numbers the tensors, and hands out buffers."""

    def __init__(self, run: _Run) -> None:
        self.run = run
        self.written = list(run.written.values())
        unwritten = set[Node]().union(*run.read.values()).difference(self.written)
        firsts: dict[object, Node] = {}
        # Views that are written alike are passed once.
        self.canonical = {
            node: firsts.setdefault(_spelling(node), node) for node in sorted(unwritten)
        }
        self.read = sorted({*self.canonical.values(), *run.sizes.inputs_for(_sizes_in(run))})
        self.free: dict[tuple[str, torch.dtype], list[Node]] = defaultdict(list)
        self.homes = {result: node for node, result in run.caches.items()}
        self.launches: list[tuple[torch_private.OpOverload, list[object]]] = []

    def take(self, buffer: Buffer, fresh: bool = False) -> Node:
        free = self.free[str(tuple(buffer.shape)), buffer.dtype]
        if free and not fresh:
            return free.pop()
        like = next(iter(self.run.plans)).all_input_nodes[0]
        shape = list(map(self.run.sizes.node, buffer.shape))
        self.written.append(editing.add_empty(like, shape, buffer.dtype))
        return self.written[-1]

    def release(self, node: Node) -> None:
        self.free[str(tuple(value(node).shape)), value(node).dtype].append(node)

    def add(self, op: Node, last_reader: dict[_Result, Node]) -> None:
        run, plan = self.run, self.run.plans[op]
        scratch = [self.take(buffer) for buffer in plan.scratch.values()]
        for result in run.results[op]:
            self.homes[result] = self.take(result.buffer, fresh=result not in last_reader)
        outs = [self.homes[result] for result in run.results[op]]
        lowering = LOWERINGS[op.target]
        self.launches.append(
            (lowering.out_op, lowering.out_arguments(plan, op.args, scratch, outs))
        )
        used = dict.fromkeys((*run.results_read_by(op), *run.results[op]))
        done = (self.homes[result] for result in used if last_reader.get(result) is op)
        for node in (*scratch, *done):
            self.release(node)

    def text(self) -> str:
        indices: dict[object, int] = {node: i for i, node in enumerate((*self.read, *self.written))}
        steps = []

        def word(size: int) -> str:
            factor, axes = self.run.sizes.product(size)
            return sequence.size_word(factor, [(indices[node], axis) for node, axis in axes])

        def index_of(node: Node) -> int:
            if node not in self.run.views:
                return indices[self.canonical.get(node, node)]
            result, fake = self.run.views[node]
            offset, shape, strides = (tuple(map(word, each)) for each in _geometry(fake))
            view = indices[self.homes[result]], offset[0], shape, strides
            if view not in indices:
                indices[view] = len(indices)
                steps.append(sequence.view_step(*view))
            return indices[view]

        for out_op, args in self.launches:
            launch = sequence.launch_step(out_op, args, index_of)
            steps.append(launch)
        return "".join(steps)


def _rewrite(run: _Run) -> Node:
    ops, graph = sorted(run.plans), min(run.plans).graph
    # This is the last op to read each result that stays inside the run.
    last_reader = {
        r: op for op in ops for r in run.results[op] if not (r.node and run.escapes(r.node))
    }
    for op in ops:
        last_reader |= {result: op for result in run.results_read_by(op) if result in last_reader}

    program = _Program(run)
    with graph.inserting_before(ops[-1]):
        for op in ops:
            program.add(op, last_reader)
        call = graph.call_function(sequence.OUT_OP, (program.read, program.written, program.text()))
    call.meta = {**ops[0].meta, "example_value": None, editing.NOTE: f"{len(ops)} ops in one call"}

    named = {r.node: home for r, home in program.homes.items() if r.node}
    for view in sorted(run.views.keys() - named.keys(), reverse=True):
        # A later view stays, since it may need a size that is computed after the call.
        if view < call:
            call.append(view)
    for node, home in named.items():
        node.replace_all_uses_with(home)
        home.meta["example_value"] = value(node)
    for node in (*(n for n in named if n not in run.plans), *reversed(ops)):
        graph.erase_node(node)
    editing.prune([*(run.views.keys() - named.keys()), *filter(is_view, program.canonical)])
    return call
