"""The rotary embedding of a query and a key becomes one op, with its norms and cache update.

    q = rotate(rms_norm(q), cos, sin)      k = rotate(rms_norm(k), cos, sin)
    keys[:, :, slots] = k                  values[:, :, slots] = v

        ->      q, k = fxweld.rotary(q, k, cos, sin, ...)

rotations.py recognises the rotation, and cache.py the update. The norms and the update are each
fused where they can be, and otherwise stay in the graph. A rotation that has no partner runs as a
query, beside a key of no heads. An update that follows no rotation runs as one of no columns.
"""

import functools
import itertools
import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxweld.checks import DTYPES
from fxweld.fx_passes import neighbours, norms
from fxweld.fx_passes.rotary import cache, rotations
from fxweld.fx_passes.rotary.rotations import Rotation
from fxweld.graph import conditions, editing
from fxweld.graph.calls import is_tensor, permutation, read, value
from fxweld.graph.conditions import Candidate, Settings
from fxweld.ops import rotary
from fxweld.torch_private import is_erased, known


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    waiting: dict[tuple[object, ...], Node] = {}
    single: list[Node] = []
    for node in list(module.graph.nodes):
        second = None if is_erased(node) else rotations.find(node)
        if second is None:
            continue
        if value(second.result).requires_grad:
            single += [node] * settings.runs_eagerly
            continue
        spelling = second.interleaved, second.gathers_pairs, second.has_half_tables
        tables = second.cos, second.sin, *spelling
        # It is read again, because an earlier op may since have become its input.
        first = rotations.find(waiting[tables]) if tables in waiting else None
        if first and (tokens_first := _shared_layout(first, second)) is not None:
            single.remove(waiting.pop(tables))
            yield Candidate(node, functools.partial(_rewrite, first, second, tokens_first))
        else:
            waiting[tables] = node
            single.append(node)
    for node in single:
        alone = rotations.find(node)
        if (
            alone
            and not conditions.first_write(alone.nodes)
            and (layout := _layout([alone])) is not None
        ):
            yield Candidate(node, functools.partial(_rewrite_alone, alone, layout))
    for node in list(module.graph.nodes):
        if not is_erased(node) and (update := _lone_update(node, settings)):
            yield Candidate(min(update.writes), functools.partial(_rewrite_update, node, update))


def _lone_update(key: Node, settings: Settings) -> cache.Update | None:
    """The update that stores this key, if the key follows one of our ops."""
    out = value(key)
    if not is_tensor(key) or out.dim() != 4 or out.dtype not in DTYPES:
        return None
    for update in cache.find(key) if known(out.shape[3] <= rotary.MAX_HEAD_DIM) else ():
        is_beside = settings.is_one_site or neighbours.follows_an_op(key)
        if is_beside and _can_write_last(update, update.nodes, [key]):
            return update
    return None


def _shared_layout(a: Rotation, b: Rotation) -> bool | None:
    """Whether both results lie tokens first. None if one op cannot make both."""
    results = value(a.result), value(b.result)
    alike = results[0].dtype == results[1].dtype and known(
        results[0].shape[3] == results[1].shape[3]
    )
    if not alike or not _can_wait(a.nodes | b.nodes, [a.result, b.result]):
        return None
    return _layout([a, b])


def _layout(found: Collection[Rotation]) -> bool | None:
    results = [value(each.result) for each in found]
    if all(map(conditions.is_dense, results)):
        return False
    return all(conditions.is_dense(each, order=(0, 2, 1, 3)) for each in results) or None


def _can_wait(nodes: Collection[Node], results: Collection[Node]) -> bool:
    """Whether no result is read before the match ends, not even by the other rotation."""
    last, users = max(nodes), (user for result in results for user in result.users)
    return all(user > last or (user in nodes and read(user).in_place) for user in users)


def _norm_before(source: Node, reader: Collection[Node]) -> tuple[norms.Found, list[Node]] | None:
    """An RMSNorm with a weight, and any change of the heads' axes that follows it."""
    order = permutation(source)
    views = [source] if order and order[3] == 3 and len(read(source).input.users) == 1 else []
    found = norms.find(read(source).input if views else source)
    if found and not found.norm.centered and found.norm.weight and not found.norm.bias:
        return (found, views) if set(source.users) <= set(reader) else None
    return None


def _can_write_last(update: cache.Update, nodes: Collection[Node], operands: list[Node]) -> bool:
    """The op writes where the match ends, and reads its other operands as it does so."""
    written = list(update.writes.values())
    read_only = [*operands, *filter(None, [update.fields["value"], update.fields["positions"]])]
    amid = (n for n in conditions.between(min(update.writes), max(nodes)) if n not in nodes)
    read_only += (each for node in amid for each in node.all_input_nodes if is_tensor(each))
    pairs = [*itertools.combinations(written, 2), *itertools.product(written, read_only)]
    return (
        not any(itertools.starmap(conditions.shares_memory, pairs))
        and not conditions.first_write(nodes)
        and update.fields["value"] not in nodes
    )


def _can_delay(update: cache.Update, nodes: set[Node], pair: list[Rotation]) -> bool:
    return (
        _can_write_last(update, nodes, [pair[0].source, pair[1].source, pair[0].cos, pair[0].sin])
        and _can_wait(nodes, [each.result for each in pair])
        and not any(user in update.writes for user in pair[0].result.users)
    )


def _rewrite(query: Rotation, key: Rotation, tokens_first: bool) -> Node:
    conditions.require_kernels_for(value(query.result))
    pair = [key, query] if cache.find(query.result) and not cache.find(key.result) else [query, key]
    nodes, results = {*query.nodes, *key.nodes}, [each.result for each in pair]
    conditions.require_no_writes(nodes)
    fields: dict[str, Any] = {"interleaved": query.interleaved, "tokens_first": tokens_first}
    writes, remarks = {}, []
    for update in cache.find(results[1]):
        if _can_delay(update, nodes | update.nodes, pair):
            nodes, fields, writes = nodes | update.nodes, {**fields, **update.fields}, update.writes
            remarks.append("the cache's update")
            break

    last = max(nodes)
    before = [found for each in pair if (found := _norm_before(each.source, each.nodes))]
    normed = {node for found, views in before for node in (*found.nodes, *views)}
    own = [found.norm for found, _ in before]
    takes_norms = len(own) == 2 and own[0][:3] == own[1][:3] and not query.gathers_pairs
    with last.graph.inserting_before(last):
        if (
            takes_norms
            and not conditions.first_write(nodes | normed)
            and not _reads_written_memory(normed, writes)
        ):
            sources = [_viewed(found.source, views) for found, views in before]
            fields |= {"query_norm": own[0].weight, "key_norm": own[1].weight}
            fields |= {"eps": own[0].eps, "offset": own[0].offset}
            nodes |= normed
            remarks.insert(0, "the norms")
        else:
            sources = list(map(_source, pair))
        cos, sin = _tables(query)
        fields |= {"query": sources[0], "key": sources[1], "cos": cos, "sin": sin}
        args: tuple[Any, ...] = rotary.Arguments(**fields)
        op = editing.add_call(rotary.OP, *args)
        new = [editing.add_call(operator.getitem, op, i) for i in range(2)]
        new = [editing.add_call("transpose", each, 1, 2) for each in new] if tokens_first else new
    note = f"with {' and '.join(remarks)}" if remarks else None
    op.meta = {**results[1].meta, **op.meta, editing.NOTE: note}
    editing.substitute_each(nodes, dict(zip(results, new, strict=True)) | writes)
    editing.prune([scalar for found, _ in before for scalar in found.scalars])
    return op


def _rewrite_alone(found: Rotation, tokens_first: bool) -> Node:
    conditions.require_kernels_for(value(found.result))
    with found.result.graph.inserting_before(found.result):
        cos, sin = _tables(found)
        query, settings = _source(found), (cos, sin, found.interleaved, tokens_first)
        if value(found.result).requires_grad:
            new = op = editing.add_call(rotary.ROTATE_OP, query, *settings)
        else:
            key = editing.add_call(operator.getitem, query, rotary.without_heads(value(cos)))
            given: tuple[Any, ...] = query, key, *settings
            args: tuple[Any, ...] = rotary.Arguments(*given)
            op = editing.add_call(rotary.OP, *args)
            new = editing.add_call(operator.getitem, op, 0)
        new = editing.add_call("transpose", new, 1, 2) if tokens_first else new
    op.meta = {**found.result.meta, **op.meta}
    editing.substitute_each(found.nodes, {found.result: new})
    return op


def _rewrite_update(key: Node, update: cache.Update) -> Node:
    conditions.require_kernels_for(value(key))
    last = max(update.nodes)
    with last.graph.inserting_before(last):
        table = editing.add_empty(key, (1, 1, 1, 0), value(key).dtype)
        query = editing.add_call(operator.getitem, key, (slice(None), slice(1)))
        fields: dict[str, Any] = {"query": query, "key": key, "cos": table, "sin": table}
        fields.update(update.fields)
        args: tuple[Any, ...] = rotary.Arguments(**fields)
        op = editing.add_call(rotary.OP, *args)
    op.meta = {**last.meta, **op.meta, editing.NOTE: "only the cache's update"}
    editing.substitute_each(update.nodes, update.writes)
    return op


def _source(found: Rotation) -> Node:
    if not found.gathers_pairs:
        return found.source
    pairs = editing.add_call("unflatten", found.source, 3, (-1, 2))
    halves = editing.add_call("contiguous", editing.add_call("transpose", pairs, 3, 4))
    return editing.add_call("flatten", halves, 3)


def _tables(found: Rotation) -> list[Node]:
    if found.is_complex:
        parts = (editing.add_call(f, _with_four_axes(found.cos)) for f in (torch.real, torch.imag))
        return [editing.add_call("repeat_interleave", part, 2, 3) for part in parts]
    tables = map(_with_four_axes, (found.cos, found.sin))
    return [
        editing.add_call("repeat", t, 1, 1, 1, 2) if found.has_half_tables else t for t in tables
    ]


def _reads_written_memory(nodes: Collection[Node], writes: dict[Node, Node]) -> bool:
    inputs = (each for node in nodes for each in node.all_input_nodes if is_tensor(each))
    return any(
        itertools.starmap(conditions.shares_memory, itertools.product(inputs, writes.values()))
    )


def _viewed(node: Node, views: list[Node]) -> Node:
    return editing.add_call("permute", node, permutation(views[0])) if views else node


def _with_four_axes(table: Node) -> Node:
    missing = 4 - value(table).dim()
    return editing.add_call(operator.getitem, table, (None,) * missing) if missing else table
