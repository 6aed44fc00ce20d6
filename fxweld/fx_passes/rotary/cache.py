"""Recognises the update of a static cache.

slots = arange(tokens) + length;  length.add_(tokens)          or any other slots
keys.index_copy_(2, slots, key);  values.index_copy_(2, slots, value)
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fxweld import torch_private
from fxweld.graph import conditions
from fxweld.graph.calls import is_plain_arithmetic, is_tensor, read, value
from fxweld.torch_private import known


@dataclass(frozen=True)
class Update:
    nodes: frozenset[Node]
    writes: dict[Node, Node]  # each writing node's tensor, which is also its result
    fields: Mapping[str, Node | None]  # the op's arguments, by name


def _copy_along_slots(node: Node) -> tuple[Node, Node, Node] | None:
    """Returns (cache, slots, rows) if the node is an `index_copy_` along a cache's slots."""
    call = read(node)
    if call.name != "index_copy" or not call.in_place or call.argument(1, "dim") not in (2, -2):
        return None
    cache, slots, rows = call.input, call.argument(2, "index"), call.argument(3, "source")
    is_whole = value(cache).dim() == 4 and not torch_private.is_view(value(cache))
    return (cache, slots, rows) if is_whole and value(slots).dim() == 1 else None


def find(key: Node) -> list[Update]:
    """Returns the ways to fuse the update that stores this key, the largest match first."""
    for first in key.users:
        keys, slots, rows = _copy_along_slots(first) or (key, key, None)
        for second in slots.users if rows is key else ():
            values, own_slots, new = _copy_along_slots(second) or (key, None, key)
            if second is first or own_slots is not slots or new is key:
                continue
            alike = (
                value(new).dtype == value(key).dtype
                and conditions.same_shape(value(keys).shape[:3], value(values).shape[:3])
                and conditions.are_plain([keys, values, new, slots])
                and not any(value(each).requires_grad for each in (first, second))
            )
            if alike and value(slots).dtype == torch.int64:
                fields = {"value": new, "keys": keys, "values": values, "positions": slots}
                plain = Update(frozenset((first, second)), {first: keys, second: values}, fields)
                return [*_with_length(plain, slots), plain]
    return []


def _with_length(update: Update, slots: Node) -> list[Update]:
    call, tokens = read(slots), value(slots).shape[0]
    if call.name != "add" or call.in_place or not is_plain_arithmetic(call):
        return []
    for counting, length in ((call.input, call.other), (call.other, call.input)):
        if not (is_tensor(counting) and is_tensor(length)) or set(slots.users) != update.nodes:
            continue
        arange, counter = read(counting), value(length)
        is_counter = (
            (arange.name, len(arange.args), len(counting.users)) == ("arange", 1, 1)
            and arange.kwargs.keys() <= {"device", "dtype"}
            and (counter.dtype, counter.device) == (torch.int64, value(slots).device)
            and known(counter.numel() == 1)
            and known(value(counting).shape[0] == tokens)
            and conditions.are_plain([length])
            and not torch_private.is_view(counter)
        )
        for user in length.users if is_counter else ():
            step = read(user)
            advances = step.name == "add" and step.in_place and is_plain_arithmetic(step)
            by_tokens = not is_tensor(step.other) and known(value(step.other) == tokens)
            if advances and by_tokens and user > slots:
                fields = {**update.fields, "positions": None, "length": length}
                nodes = update.nodes | {counting, slots, user}
                writes = update.writes | {user: length}
                return [replace(update, nodes=nodes, writes=writes, fields=fields)]
    return []
