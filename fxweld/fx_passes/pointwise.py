"""Elementwise work beside our ops becomes one op, so that a decode step stays one call.

    hidden = gelu(fxweld.linear(x, w))      ->      hidden = fxweld.pointwise(y, ..., "gelu:0,...")

That is a plain MLP's activation, experts' clamps, a gate or a residual. Each step rounds as eager's
does. Inductor does this job for the plain backend, so the pass runs only under `fxweld.compile`.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import cast

import torch
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.checks import DTYPES
from fxweld.fx_passes import neighbours
from fxweld.graph import conditions, editing, effects
from fxweld.graph.calls import (
    Call,
    constant,
    is_plain_arithmetic,
    is_tensor,
    is_view,
    only_user,
    read,
    value,
)
from fxweld.graph.conditions import Candidate, Settings
from fxweld.graph.spellings import CASTS
from fxweld.ops import pointwise

# A node's work: functions that are applied in turn, each with any further operand.
_Chain = list[tuple[object, ...]]
_ROUNDING_TO = {dtype: name for name, dtype in pointwise.ROUNDINGS.items()}
# A node takes at most five steps.
_MOST_NODES = pointwise.MOST_STEPS // 5


def _power(call: Call) -> _Chain | None:
    exponent = 2 if call.name == "square" else constant(call.other)
    return [("mul", call.input)] * (int(exponent) - 1) if exponent in (2, 3) else None


def _clamp(call: Call) -> _Chain | None:
    bounds = {"maximum": call.argument(1, "min"), "minimum": call.argument(2, "max")}
    return [pair for pair in bounds.items() if pair[1] is not None]


def _gelu(call: Call) -> _Chain | None:
    return [("gelu_tanh" if call.argument(1, "approximate") == "tanh" else "gelu",)]


_SPELLINGS: dict[str, Callable[[Call], _Chain | None]] = {
    "pow": _power,
    "square": _power,
    "clamp": _clamp,
    "gelu": _gelu,
    "relu": lambda call: [("maximum", 0.0)],
    "softplus": lambda call: [("softplus",)] if len(call.args) + len(call.kwargs) == 1 else None,
}


def _chain(node: Node) -> _Chain | None:
    """What the node does to its first operand, if the op can do that."""
    call, chain = read(node), None
    if not is_tensor(node) or not 0 < value(node).dim() <= pointwise.MOST_AXES:
        return None
    if call.name in _SPELLINGS:
        chain = _SPELLINGS[call.name](call)
    elif call.name in pointwise.BINARY and is_plain_arithmetic(call):
        chain = [(call.name, call.other)]
    elif call.name in pointwise.UNARY:
        chain = [(call.name,)]
    elif call.name in CASTS and is_tensor(call.input):
        # One that returns its operand does nothing.
        chain = None if conditions.shares_memory(node, call.input) else []
    if chain is None or value(node).requires_grad:
        return None
    operands = [node, call.input, *(step[1] for step in chain if len(step) > 1)]
    tensors = list(filter(is_tensor, operands))
    holds = (
        all(is_tensor(each) or constant(each) is not None for each in operands)
        and all(value(t).dtype in DTYPES and value(t).device == value(node).device for t in tensors)
        # Eager may round a wider tensor of no axes before it computes.
        and (len(tensors) < 3 or all(value(t).dim() or _fits(t, node) for t in tensors))
        and conditions.are_plain(tensors)
        and (not call.in_place or _is_spent(call.input, node))
    )
    return chain if holds else None


def _fits(operand: Node, result: Node) -> bool:
    return value(result).dtype in (value(operand).dtype, torch.float32)


def _is_spent(target: object, writer: Node) -> bool:
    """Whether nothing but the writer can see this tensor, so that it need not be overwritten."""
    if not is_tensor(target) or only_user(target) is not writer:
        return False
    maker = read(target).input if target.target is operator.getitem else target
    is_result = neighbours.is_ours(maker) and (maker is target or not is_tensor(maker))
    return is_result or _chain(target) is not None


def _tensors(node: Node, chain: _Chain) -> list[Node]:
    operands = read(node).input, *(step[1] for step in chain if len(step) > 1)
    return list(filter(is_tensor, operands))


def _operands(chains: dict[Node, _Chain]) -> list[Node]:
    read_ones = (each for node in sorted(chains) for each in _tensors(node, chains[node]))
    return [each for each in dict.fromkeys(read_ones) if each not in chains]


def _grown(result: Node, chain: _Chain) -> dict[Node, _Chain]:
    """The result, and the steps before it that nothing else reads."""
    chains, refused = {result: chain}, set[Node]()
    while len(chains) < _MOST_NODES and (left := set(_operands(chains)) - refused):
        node = max(left)
        own = _chain(node) if node.users.keys() <= chains.keys() else None
        more = {**chains, node: own or []}
        fits = own is not None and len(_operands(more)) <= pointwise.MOST_OPERANDS
        if fits and not conditions.first_write(more):
            chains = more
        else:
            refused.add(node)
    return chains


def _is_copying_reshape(node: Node) -> bool:
    x = read(node).input
    return (
        read(node).name in ("reshape", "flatten")
        and node.args[:1] == (x,)
        and is_tensor(x)
        and value(x).dtype in DTYPES
        and value(x).dim() <= pointwise.MOST_AXES
        and not (is_view(node) or value(node).requires_grad)
        # With a size of 1 it may be a view after all, and a write would show that.
        and not any(effects.is_written_after(each, node) for each in (x, node))
    )


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    is_busy = settings.runs_eagerly
    for node in filter(_is_copying_reshape, list(module.graph.nodes)) if is_busy else ():
        if settings.is_one_site or neighbours.comes_from_an_op(read(node).input):
            yield Candidate(node, functools.partial(_rewrite_reshape, node))
    # What stands between two rewritten parts is beside an op only once one of them is.
    while is_busy:
        is_busy = False
        for node in reversed(list(module.graph.nodes)):
            if torch_private.is_erased(node) or (chain := _chain(node)) is None:
                continue
            if not conditions.is_dense(value(node), conditions.memory_order(value(node))):
                continue
            chains = _grown(node, chain)
            is_beside = any(map(neighbours.comes_from_an_op, _operands(chains)))
            if is_beside or settings.is_one_site:
                yield Candidate(node, functools.partial(_rewrite, chains))
                is_busy |= torch_private.is_erased(node)


@dataclass
class _Program:
    places: dict[Node, int]
    steps: list[pointwise.Step] = field(default_factory=list)
    constants: list[float] = field(default_factory=list)

    def step(self, name: str, *places: int) -> int:
        self.steps.append((name, places))
        return pointwise.MOST_OPERANDS + len(self.steps) - 1

    def place(self, operand: object) -> int:
        if is_tensor(operand):
            return self.places[operand]
        self.constants.append(cast(float, constant(operand)))
        return self.step(pointwise.CONSTANT, len(self.constants) - 1)

    def add(self, node: Node, chain: _Chain) -> None:
        last = self.place(read(node).input)
        for name, *others in chain:
            last = self.step(str(name), last, *map(self.place, others))
        self.places[node] = self.step(_ROUNDING_TO[value(node).dtype], last)


def _rewrite(chains: dict[Node, _Chain]) -> Node:
    result, operands = max(chains), _operands(chains)
    out = value(result)
    conditions.require_kernels_for(out)
    program = _Program({operand: place for place, operand in enumerate(operands)})
    for node in sorted(chains):
        program.add(node, chains[node])
        if read(node).in_place and (target := read(node).input) in operands:
            # The result no longer takes this tensor's memory.
            with torch_private.fake_mode_of(out):
                target.meta["example_value"] = value(target).clone()
    order = None if conditions.is_dense(out) else conditions.memory_order(out)

    def arranged(node: Node) -> Node:
        whole = editing.add_call(operator.getitem, node, (None,) * (out.dim() - value(node).dim()))
        return editing.add_call("permute", whole, order)

    with result.graph.inserting_before(result):
        given = [arranged(each) if order else each for each in operands]
        absent = [None] * (pointwise.MOST_OPERANDS - len(given))
        args = *given, *absent, pointwise.spelled(program.steps), program.constants
        new = op = editing.add_op(pointwise.OP, args, result)
        if order:
            new = editing.add_call("permute", op, list(map(order.index, range(len(order)))))
    editing.substitute(chains, new)
    return op


def _rewrite_reshape(node: Node) -> Node:
    x = read(node).input
    conditions.require_kernels_for(value(x))
    program = pointwise.spelled([(_ROUNDING_TO[value(x).dtype], (0,))])
    with node.graph.inserting_before(node):
        op = editing.add_op(pointwise.OP, (x, None, None, None, program, []), node)
        reshaped = editing.add_again(node, op)
    editing.substitute([node], reshaped)
    return op
