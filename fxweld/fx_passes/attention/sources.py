"""Looks behind K and V for the tensors that can be read in place.

    k[:, :, None].expand(b, h, n, s, d).reshape(b, h * n, s, d).transpose(2, 3) * c     ->     k

Only the interleaved order of heads is undone: in it, query head i reads KV head i // n.
"""

from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fxweld import torch_private
from fxweld.fx_passes.attention.products import Operand
from fxweld.graph import conditions, effects
from fxweld.graph.calls import (
    Call,
    constant,
    is_plain_arithmetic,
    is_tensor,
    permutation,
    read,
    value,
)
from fxweld.torch_private import known, same_size

_CASTS = ("contiguous", "clone", "to", "type", "type_as", "float", "half", "bfloat16")
_EXPANSIONS = ("expand", "expand_as", "broadcast_to", "repeat")
_UNSQUEEZES = ("unsqueeze", "getitem", "view", "reshape")


@dataclass(frozen=True)
class Source:
    operand: Operand
    scale: float = 1.0
    passed: tuple[Node, ...] = ()  # the nodes that were looked behind, the last one first
    unrepeated: bool = False


def sources(operand: Operand, heads: str | None, match: set[Node], scales: bool) -> list[Source]:
    """The operand, then each tensor behind it that holds the same values when the match ends."""
    found = [Source(operand)]
    while earlier := _behind(found[-1], heads, scales):
        nodes = [*earlier.passed, earlier.operand.node]
        if (
            not all(torch_private.is_plain(value(node)) for node in nodes)
            or conditions.first_write({*match, *earlier.passed})
            or effects.are_reshaped(nodes)
        ):
            break
        found.append(earlier)
    return found


def _behind(source: Source, heads: str | None, scales: bool) -> Source | None:
    node, axes = source.operand.node, source.operand.axes
    call, passed = read(node), (*source.passed, node)
    if call.in_place:
        return None
    if scales and (scaled := _scaled(call)):
        return Source(Operand(scaled[0], axes), source.scale * scaled[1], passed, source.unrepeated)
    if not is_tensor(call.input):
        return None
    if order := permutation(node):
        earlier = tuple(axes[order.index(axis)] for axis in range(len(axes)))
        return replace(source, operand=Operand(call.input, earlier), passed=passed)
    before, after = value(call.input), value(node)
    if call.name in _CASTS:
        widens = before.is_floating_point() and after.dtype in (before.dtype, torch.float32)
        if widens and before.dtype != torch.float64 and before.device == after.device:
            return replace(source, operand=Operand(call.input, axes), passed=passed)
    if heads in axes and (path := _unrepeated(node, call, axes.index(heads))):
        return Source(Operand(path[-1], axes), source.scale, (*passed, *path[:-1]), unrepeated=True)
    return None


def _scaled(call: Call) -> tuple[Node, float] | None:
    if call.name not in ("mul", "div") or not is_plain_arithmetic(call):
        return None
    leads = is_tensor(call.input)
    tensor, factor = (call.input, call.other) if leads else (call.other, call.input)
    number = constant(factor)
    if not number or not value(tensor).is_floating_point() or (call.name == "div" and not leads):
        return None
    return tensor, number if call.name == "mul" else 1 / number


def _unrepeated(node: Node, call: Call, axis: int) -> list[Node] | None:
    """The path to the tensor whose heads this node repeats, each one several times in a row."""
    shape = value(node).shape

    def differs_only_in_heads(other: Node, count: int = 1) -> bool:
        own = value(other).shape
        rest = (*own[:axis], *own[axis + count :]), (*shape[:axis], *shape[axis + 1 :])
        return len(own) == len(shape) + count - 1 and conditions.same_shape(*rest)

    if call.name == "repeat_interleave":
        along = call.argument(2, "dim")
        evenly = not is_tensor(call.argument(1, "repeats")) and isinstance(along, int)
        return [call.input] if evenly and along % len(shape) == axis else None
    if call.name in _EXPANSIONS:
        lone = differs_only_in_heads(call.input) and known(value(call.input).shape[axis] == 1)
        return [call.input] if lone else None
    if call.name not in ("reshape", "view", "flatten") or not differs_only_in_heads(call.input, 2):
        return None

    path = [call.input]
    while read(path[-1]).name in ("contiguous", "clone"):
        path.append(read(path[-1]).input)
    for names in (_EXPANSIONS, _UNSQUEEZES):
        if read(path[-1]).name not in names or read(path[-1]).in_place:
            return None
        path.append(read(path[-1]).input)
        if not is_tensor(path[-1]) or value(path[-1]).dtype != value(node).dtype:
            return None
    repeated, single, base = map(value, path[-3:])
    holds = (
        differs_only_in_heads(path[-2], 2)
        and differs_only_in_heads(path[-1])
        and known(single.shape[axis + 1] == 1)
        and same_size(single.shape[axis], repeated.shape[axis])
        and same_size(base.shape[axis], repeated.shape[axis])
        # Indexing by a tensor makes a copy, which may be in any order.
        and torch_private.share_storage(single, base)
    )
    return path if holds else None
