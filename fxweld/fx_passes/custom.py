"""Users' own rewrites. They run before ours, on the graph as Dynamo wrote it."""

import functools
import operator
from collections.abc import Callable, Iterator

import torch
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.errors import DeclinedError
from fxweld.graph import conditions, editing
from fxweld.graph.calls import is_tensor, may_write, read, value
from fxweld.graph.conditions import Candidate, Declined, Settings, require

Rewrite = Callable[[Node], Node | None]


def candidates(rewrite: Rewrite, module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for node in list(module.graph.nodes):
        if node.op == "placeholder" or not is_tensor(node) or torch_private.is_erased(node):
            continue
        previous = node.prev
        found: Node | Declined | None
        try:
            with module.graph.inserting_before(node):
                found = rewrite(node)
        except DeclinedError as declined:
            found = Declined(str(declined))
        added = list(conditions.between(previous.next, node))
        if found is not None:
            yield Candidate(node, functools.partial(_replace, node, found, added))
        editing.prune(added)


def _replace(old: Node, new: Node | Declined, added: list[Node]) -> Node:
    if isinstance(new, Declined):
        raise new
    if new not in added:
        raise TypeError(f"A pass must return None or a node that it added, not {new!r}.")
    conditions.require_plain([old])
    require(not may_write(old), "it may write to a tensor")
    for node in added:
        node.meta = {**old.meta, "example_value": _example(node, value(old))}
    operands = {each for node in added for each in node.all_input_nodes}
    outside = [each for each in {*operands, *old.all_input_nodes} - {*added} if is_tensor(each)]
    for written in filter(is_tensor, (read(node).input for node in added if read(node).in_place)):
        require(
            not any(conditions.shares_memory(written, each) for each in outside),
            "its replacement writes to an operand",
        )
    before, after = value(old), value(new)
    require(
        is_tensor(new)
        and (before.dtype, before.device) == (after.dtype, after.device)
        and conditions.same_shape(before.shape, after.shape),
        "its replacement has another dtype, device or shape",
    )
    require(before.requires_grad == after.requires_grad, "its replacement has no gradient")
    match = _read_only_by(old)
    # The replacement reads its operands here, and the nodes that it stands for read them earlier.
    conditions.require_no_writes({*match, *added, *_readers_of(operands, old)})
    editing.substitute_each(match, {old: new}, also_read=outside)
    return new


def _example(node: Node, replaced: torch.Tensor) -> object:
    mode = torch_private.fake_mode_of(replaced)
    if node.op == "get_attr":
        held = operator.attrgetter(str(node.target))(node.graph.owning_module)
        return mode.from_tensor(held, static_shapes=True)
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
    with mode, torch.set_grad_enabled(replaced.requires_grad):
        return editing.callable_of(node.target)(*args, **kwargs)


def _read_only_by(last: Node) -> set[Node]:
    """The node, and those without effects that nothing needs once it is gone."""
    match, pending = {last}, list(last.all_input_nodes)
    for node in pending:
        is_pure = node.op.startswith("call") and not may_write(node)
        if is_pure and node not in match and node.users.keys() <= match:
            match.add(node)
            pending += node.all_input_nodes
    return match


def _readers_of(operands: set[Node], last: Node) -> set[Node]:
    """The nodes on the way from these to `last` that read them."""
    reached, pending, first = {last}, [last], min(operands, default=last)
    while pending:
        new = {node for node in pending.pop().all_input_nodes if node > first} - reached - operands
        reached |= new
        pending += new
    return {node for node in reached if operands.intersection(node.all_input_nodes)}
