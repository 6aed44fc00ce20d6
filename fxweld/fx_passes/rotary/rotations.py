"""Recognises the rotation of one tensor.

y = x * cos + cat((-x[..., h:], x[..., :h]), -1) * sin                        half-split
y = x * cos + stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin       interleaved
y = cat((a * cos - b * sin, b * cos + a * sin), -1), for x's halves a, b      half by half
y = the same, for x's even and odd columns a, b                               DeepSeek's
y = view_as_real(view_as_complex(x.unflatten(-1, (-1, 2))) * turns)           complex
y = cat((rotation of x[..., :r], x[..., r:]), -1)                             partial
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fxweld.checks import DTYPES
from fxweld.graph import conditions
from fxweld.graph.calls import Call, is_tensor, read, value
from fxweld.graph.spellings import Reader, columns_of
from fxweld.ops import rotary
from fxweld.torch_private import fixed, known


@dataclass(frozen=True)
class Rotation:
    source: Node
    result: Node
    cos: Node
    sin: Node
    interleaved: bool
    has_half_tables: bool = False  # each half of x meets the whole of cos and of sin
    gathers_pairs: bool = False  # x's even columns become the first half, and the odd the second
    is_complex: bool = False  # cos and sin are both the complex table
    nodes: frozenset[Node] = frozenset()


def find(last: Node) -> Rotation | None:
    """The rotation that has this addition or join, if nothing else reads its intermediates."""
    name = read(last).name
    if name not in _SPELLINGS or not is_tensor(last) or value(last).dim() != 4:
        return None
    result = _after_cast(last)
    reader = Reader(value(result))
    if (found := _SPELLINGS[name](reader, last, result)) is None:
        return None
    found = found if found.gathers_pairs else _with_rest(reader, found)
    operands = found.source, found.cos, found.sin
    x, cos, sin, out = map(value, (*operands, found.result))
    nodes = reader.nodes_between(operands, found.result)
    real_dtypes, is_halved = (x.dtype, torch.float32), found.has_half_tables or found.is_complex
    real = [n for n in (*operands, *nodes) if not is_tensor(n) or value(n).dtype != torch.complex64]
    holds = (
        x.dtype == out.dtype in DTYPES
        and cos.dtype == sin.dtype in ([torch.complex64] if found.is_complex else real_dtypes)
        and conditions.same_shape(x.shape, out.shape)
        and conditions.same_shape(cos.shape, sin.shape)
        and cos.dim() > 0
        and known(cos.shape[-1] * (1 + is_halved) == value(last).shape[-1])
        and known(x.shape[3] <= rotary.MAX_HEAD_DIM)
        and not (cos.requires_grad or sin.requires_grad)
        and reader.are_precise(real)
        and conditions.are_plain(operands)
        and cos.device == x.device
        and all(user in nodes for node in nodes - {found.result} for user in node.users)
    )
    return replace(found, nodes=frozenset(nodes)) if holds else None


def _after_cast(node: Node) -> Node:
    user = next(iter(node.users), None)
    is_cast = user and read(user).name in ("to", "type_as", "half", "bfloat16", "float")
    return user if user and is_cast and len(node.users) == 1 and read(user).input is node else node


def _rotation(reader: Reader, addition: Node, result: Node) -> Rotation | None:
    for plain, rotated in reader.operands(addition, "add"):
        for x, cos in reader.operands(plain, "mul"):
            for swapped, sin in reader.operands(rotated, "mul"):
                if not all(map(is_tensor, (x, cos, swapped, sin))):
                    continue
                interleaved = _pairing(reader, swapped, reader.source(x))
                if interleaved is not None:
                    return Rotation(reader.source(x), result, cos, sin, interleaved)
    return None


def _half_by_half(reader: Reader, join: Node, result: Node) -> Rotation | None:
    def factors(sum_: Node, name: str) -> Iterator[tuple[Node, ...]]:
        for terms in reader.operands(sum_, name):
            for left, right in itertools.product(*(reader.operands(t, "mul") for t in terms)):
                if all(map(is_tensor, (*left, *right))):
                    yield *left, *right

    parts = _joined(read(join), "cat", 4)
    for a, cos, b, sin in factors(parts[0], "sub") if parts else ():
        first, second = columns_of(a), columns_of(b)
        if not parts or not first or not second or (b, cos, a, sin) not in factors(parts[1], "add"):
            continue
        x, half = reader.source(first.whole), first.width
        is_whole = reader.source(second.whole) is x and known(value(x).shape[-1] == 2 * half)
        for gathers in (False, True) if is_whole else ():
            if [first[1:], second[1:]] == _columns_of_pairs(half, gathers):
                return Rotation(x, result, cos, sin, False, True, gathers)
    return None


def _columns_of_pairs(half: int, interleaved: bool) -> list[tuple[int, int, int]]:
    return [(0, 2, half), (1, 2, half)] if interleaved else [(0, 1, half), (half, 1, half)]


def _complex(reader: Reader, flat: Node, result: Node) -> Rotation | None:
    real = read(read(flat).input) if is_tensor(read(flat).input) else Call("")
    product = read(real.input) if real.name == "view_as_real" else Call("")
    if product.name != "mul" or product.in_place:
        return None
    for numbers, turns in ((product.input, product.other), (product.other, product.input)):
        if not (is_tensor(numbers) and is_tensor(turns)) or read(numbers).name != "view_as_complex":
            continue
        pairs = read(numbers).input
        if read(pairs).name not in _RESHAPES or value(turns).is_conj():
            continue
        x = reader.source(read(pairs).input)
        shapes = (value(each).shape[:-1] for each in (x, numbers, real.input))
        if all(conditions.same_shape(shape, value(flat).shape[:-1]) for shape in shapes):
            return Rotation(x, result, turns, turns, interleaved=True, is_complex=True)
    return None


_RESHAPES = "flatten", "unflatten", "reshape", "view"
_SPELLINGS = {"add": _rotation, "cat": _half_by_half} | dict.fromkeys(_RESHAPES, _complex)


def _joined(call: Call, name: str, rank: int) -> list[Node] | None:
    """The two tensors that the call joins along its last axis."""
    parts = call.argument(0, "tensors")
    is_last = call.argument(1, "dim") in (-1, rank - 1)
    is_pair = isinstance(parts, list | tuple) and len(parts) == 2
    return list(parts) if call.name == name and is_last and is_pair else None


def _pairing(reader: Reader, swapped: Node, x: Node) -> bool | None:
    """Whether the pairs are interleaved. Returns None unless `swapped` is x's `rotate_half`."""
    shape, call = value(x).shape, reader.call(swapped)
    if not conditions.same_shape(value(swapped).shape, shape) or len(shape) != 4:
        return None
    interleaved = call.name in ("flatten", "reshape", "view")
    parts = _joined(reader.call(call.input), "stack", 5) if interleaved else _joined(call, "cat", 4)
    if not parts or (negation := reader.call(parts[0])).name != "neg":
        return None
    first, second = columns_of(parts[1]), columns_of(negation.input)
    if not first or not second or not known(shape[3] == 2 * first.width):
        return None
    expected = _columns_of_pairs(first.width, interleaved)
    is_of_x = all(reader.source(each.whole) is x for each in (first, second))
    return interleaved if is_of_x and [first[1:], second[1:]] == expected else None


def _with_rest(reader: Reader, found: Rotation) -> Rotation:
    """Extends a partial rotation over the other columns, where they are joined on again."""
    user = next(iter(found.result.users), None)
    parts = user and len(found.result.users) == 1 and _joined(read(user), "cat", 4)
    if not user or not parts or parts[0] is not found.result:
        return found
    part, rest = columns_of(found.source), columns_of(parts[1])
    if not part or not rest or part.whole is not rest.whole:
        return found
    left = (fixed(value(part.whole).shape[3]) or 0) - part.width
    is_rest = part[1:3] == (0, 1) and rest[1:] == (part.width, 1, left)
    return replace(found, source=part.whole, result=user) if is_rest else found
