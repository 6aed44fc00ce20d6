"""The routing around experts becomes three ops. ops/routing.py has their meaning.

    weights, ids = topk(softmax(logits), k);  weights /= weights.sum(-1, keepdim=True)
    (or a softmax of the topk)                                      ->      fxweld.route

    ids, order = sort(ids);  rows = x[order // k]
    offsets = cumsum(histc(ids, experts, 0, experts - 1))           ->      fxweld.dispatch

    rows = empty_like(rows).index_copy_(0, order, rows)
    y = (rows.view(tokens, k, -1) * weights[..., None]).sum(1)      ->      fxweld.combine

A bias that is gathered by the sorted ids then moves into its `grouped_linear`.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.checks import DTYPES
from fxweld.graph import conditions, editing
from fxweld.graph.calls import (
    Call,
    is_plain_arithmetic,
    is_tensor,
    only_user,
    preserves_values,
    read,
    value,
)
from fxweld.graph.conditions import Candidate, Settings, require
from fxweld.graph.spellings import Reader
from fxweld.ops import grouped_linear, routing
from fxweld.torch_private import OpOverload, fixed, known

_Rewrite = Callable[[], Node]


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    finders = {"topk": _route, "sort": _dispatch, "index_copy": _combine}
    nodes = list(module.graph.nodes)
    # A `topk` is as likely to sample a token, unless there are experts.
    has_experts = any("grouped" in (name := read(n).name) or "experts" in name for n in nodes)
    for node in nodes if has_experts or settings.is_one_site else ():
        call = Call("") if torch_private.is_erased(node) else read(node)
        if call.name in finders and (rewrite := finders[call.name](node, call)):
            yield Candidate(node, rewrite)


def _item(node: Node, place: int) -> Node | None:
    items = [u for u in node.users if u.target is operator.getitem and u.args[1] == place]
    return items[0] if len(items) == 1 else None


def _user(node: Node | None, *names: str) -> Node | None:
    """The first call of one of these names that takes the node as its input."""
    users = node.users if node else ()
    return next((u for u in users if read(u).name in names and read(u).input is node), None)


def _is_along(node: Node, axis: int, place: int = 1, default: int | None = None) -> bool:
    given = read(node).argument(place, "dim", default=default)
    return given in (axis, axis - value(read(node).input).dim())


def _replace(
    op: OpOverload, args: Sequence[object], nodes: set[Node], results: Sequence[Node]
) -> Node:
    operands = list(filter(is_tensor, args))
    conditions.require_plain([*operands, *filter(is_tensor, nodes)])
    conditions.require_kernels_for(value(operands[0]))
    conditions.require_private(nodes, *results)
    conditions.require_no_writes(nodes)
    # One result may be read before another is made.
    place = min([max(nodes), *(u for each in results for u in each.users if u not in nodes)])
    require(max(operands) < place, "one of its results is read before an operand is made")
    with place.graph.inserting_before(place):
        call = editing.add_call(op, operands[0], *args[1:])
        several = range(len(results) * (len(results) > 1))
        new = [editing.add_call(operator.getitem, call, i) for i in several] or [call]
    call.meta = {**results[0].meta, **call.meta}
    editing.substitute_each(nodes, dict(zip(results, new, strict=True)))
    return call


def _route(node: Node, call: Call) -> _Rewrite | None:
    count, weights, ids = call.argument(1, "k"), _item(node, 0), _item(node, 1)
    is_plain = value(call.input).dim() == 2 and call.argument(3, "largest", default=True) is True
    is_plain = is_plain and call.argument(4, "sorted", default=True) is True
    if not (weights and ids and is_plain and type(count) is int and _is_along(node, 1, 2, -1)):
        return None
    logits, nodes, normalize = call.input, {node, weights, ids}, True
    if read(logits).name == "softmax" and _is_along(logits, 1):
        # Rounded shares would tie where their logits do not.
        if value(logits).dtype != torch.float32:
            return None
        nodes, logits = nodes | {logits}, read(logits).input
        total, shares = _user(weights, "sum"), _user(weights, "div")
        normalize = bool(total and shares and _normalizes(shares, total))
        if total and shares and normalize:
            nodes, weights = nodes | {total, shares}, shares
    elif (shares := _user(weights, "softmax")) and _is_along(shares, 1):
        nodes, weights = nodes | {shares}, shares
    else:
        return None
    reader = Reader(value(read(logits).input if read(logits).name == "float" else logits))
    if read(logits).name == "float" and only_user(logits) in nodes:
        nodes, logits = nodes | {logits}, read(logits).input
    if cast := reader.cast_of(weights):
        nodes, weights = nodes | {cast}, cast
    experts, dtype = fixed(value(logits).shape[1]), value(weights).dtype
    holds = (
        0 < count <= (experts or 0) <= routing.MOST_EXPERTS
        and value(logits).dtype in DTYPES
        and dtype in (value(logits).dtype, torch.float32)
        and reader.are_precise(nodes - {ids})
        and not value(weights).requires_grad
    )
    args = logits, count, normalize, dtype == torch.float32
    return (
        functools.partial(_replace, routing.ROUTE, args, nodes, [weights, ids]) if holds else None
    )


def _normalizes(shares: Node, total: Node) -> bool:
    is_sum = _is_along(total, 1) and read(total).argument(2, "keepdim") is True
    return is_sum and read(shares).other is total and is_plain_arithmetic(read(shares))


def _dispatch(node: Node, call: Call) -> _Rewrite | None:
    ids, ordered, order = call.input, _item(node, 0), _item(node, 1)
    cast = _user(ordered, "float", "int")
    counts, tokens = _user(cast, "histc"), _user(order, "floordiv")
    offsets, rows = _user(counts, "cumsum"), tokens and only_user(tokens)
    if not (ordered and order and cast and counts and offsets and tokens and rows):
        return None
    experts, low, high = (read(counts).argument(*a) for a in enumerate(("bins", "min", "max"), 1))
    x, count = read(rows).input, read(tokens).other
    holds = (
        (value(ids).dim(), value(ids).dtype) == (1, torch.int64)
        and not call.argument(2, "descending")
        and type(experts) is type(count) is int
        and 1 < experts <= routing.MOST_EXPERTS
        and (low, high) == (0, experts - 1)
        and value(offsets).dtype == torch.int32
        and (read(rows).name, read(rows).other) == ("getitem", tokens)
        and value(x).dim() == 2
        and (value(x).dtype in DTYPES and value(x).device == value(ids).device)
        and known(value(x).shape[0] * count == value(ids).shape[0])
        and not any(read(each).in_place for each in (tokens, offsets))
        and not value(rows).requires_grad
    )
    nodes, results = {node, cast, counts, tokens}, [rows, offsets, ordered, order]

    def rewrite() -> Node:
        op = _replace(routing.DISPATCH, (x, ids, count, experts), nodes | set(results), results)
        if _are_chosen(ids, experts):
            _move_biases(op, experts)
        return op

    return rewrite if holds else None


def _are_chosen(ids: Node, experts: int) -> bool:
    """Whether they are places among so many experts, and so each is counted in the offsets."""
    while preserves_values(read(ids)) and len(ids.users) == 1:
        ids = read(ids).input
    if ids.target is not operator.getitem or ids.args[1] != 1 or len(ids.users) != 1:
        return False
    call = read(choice := read(ids).input)
    is_choice = call.name == "fxweld::route" or (
        call.name == "topk" and _is_along(choice, 1, 2, -1)
    )
    return is_choice and conditions.same_shape(value(call.input).shape[1:], [experts])


def _move_biases(op: Node, experts: int) -> None:
    offsets, ordered = _item(op, 1), _item(op, 2)
    for gathered in list(ordered.users) if ordered else ():
        table, addition = read(gathered).input, only_user(gathered)
        if (read(gathered).name, read(gathered).other) != ("getitem", ordered) or not addition:
            continue
        call = read(addition)
        product = call.input if call.other is gathered else call.other
        nodes = {gathered, product, addition}
        holds = (
            call.name == "add"
            and is_plain_arithmetic(call)
            and is_tensor(product)
            and product.target is grouped_linear.OP
            and product.args[2:] == (offsets, None)
            and only_user(product) is addition
            and (call.input is product or not call.in_place)
            and conditions.same_shape(value(table).shape, (experts, value(product).shape[1]))
            and (value(table).dtype, value(table).device)
            == (value(product).dtype, value(product).device)
            and conditions.are_plain([table])
            and not value(addition).requires_grad
            and not conditions.first_write({*nodes, op})
        )
        if holds:
            editing.replace(nodes, grouped_linear.OP, (*product.args[:3], table))


def _combine(node: Node, call: Call) -> _Rewrite | None:
    order, rows, view = call.argument(2, "index"), call.argument(3, "source"), only_user(node)
    product = view and only_user(view)
    total = product and only_user(product)
    if not (view and product and total) or read(call.input).name not in (
        "empty_like",
        "zeros_like",
    ):
        return None
    reader, shape = Reader(value(rows)), value(view).shape
    weights = next((w for own, w in reader.operands(product, "mul") if own is view), None)
    result = reader.cast_of(total) or total
    holds = (
        call.argument(1, "dim") == 0
        and (value(rows).dim(), len(shape)) == (2, 3)
        and conditions.same_shape(value(node).shape, value(rows).shape)
        and known(shape[2] == value(rows).shape[1])
        and (value(order).dim(), value(order).dtype) == (1, torch.int64)
        and read(view).name in ("view", "reshape", "unflatten")
        and is_tensor(weights)
        and conditions.same_shape(value(weights).shape, (*shape[:2], 1))
        and value(weights).dtype in (value(rows).dtype, torch.float32)
        and (read(total).name, value(total).dim()) == ("sum", 2)
        and _is_along(total, 1)
        and value(result).dtype == value(view).dtype == value(rows).dtype in DTYPES
        and reader.are_precise([weights, product, total])
        and conditions.is_dense(value(result))
        and not value(result).requires_grad
    )
    nodes = {call.input, node, view, product, total, result}
    rewrite = functools.partial(_replace, routing.COMBINE, (rows, order, weights), nodes, [result])
    return rewrite if holds else None
