"""Reads a weight that the graph dequantizes in plain torch:

    weight = (codes - zeros) * scales

with any casts, reshapes, transposes, broadcasts and `repeat_interleave` on the way. Codes are int8,
uint8 or fp8, or nibbles that are taken by shifts and masks.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import Node

from fxweld.checks import DTYPES
from fxweld.fx_passes import projections
from fxweld.graph import conditions
from fxweld.graph.addressing import Source, static_shape
from fxweld.graph.calls import (
    Call,
    constant,
    is_plain_arithmetic,
    is_tensor,
    label,
    permutation,
    read,
    value,
)
from fxweld.graph.conditions import require
from fxweld.torch_private import hint

_RESHAPES = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
    *("contiguous", "clone"),
)
_CASTS = (
    *("to", "type", "type_as", "float", "double", "half", "bfloat16"),
    *("char", "short", "int", "long", "byte"),
)
_MOST_NODES = 40


class Term(NamedTuple):
    codes: Source
    zeros: Source | float | None = None
    scales: Source | float | None = None

    def moved(self, move: Callable[[Source], Source]) -> "Term":
        return Term(*(move(part) if isinstance(part, Source) else part for part in self))  # type: ignore[arg-type]


def _is_coded(node: Node) -> bool:
    dtype = value(node).dtype
    return dtype not in (*DTYPES, torch.float64, torch.bool) and not dtype.is_complex


def reads_codes(node: object) -> bool:
    """Whether the node is made from integer or fp8 inputs, and from nothing else of its size.

    A pruned or a fake-quantized weight is not.
    """
    if not is_tensor(node):
        return False
    seen, inputs = [node], []
    for each in seen:
        if len(seen) > _MOST_NODES:
            return False
        if each.op in ("placeholder", "get_attr"):
            inputs.append(each)
        call = read(each)
        operands = [call.input] if call.name.endswith("_as") else each.all_input_nodes
        seen += [operand for operand in operands if is_tensor(operand) and operand not in seen]
    size = hint(value(node).numel())
    large = [each for each in inputs if 8 * hint(value(each).numel()) >= size > 0]
    return any(map(_is_coded, large)) and all(
        _is_coded(each) or hint(value(each).numel()) < size for each in large
    )


class Reader:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # the projection's
        self.nodes: set[Node] = set()  # what has been read through

    def term(self, node: Node) -> Term:
        call, shape = read(node), static_shape(node)
        if call.name in ("mul", "sub") and not call.in_place and is_plain_arithmetic(call):
            own, other = call.input, call.other
            if call.name == "mul" and not reads_codes(own):
                own, other = other, own
            if reads_codes(own):
                self._read_through(node)
                term = self.term(own).moved(lambda source: source.broadcast(shape))
                require(term.scales is None, f"its weight passes through {label(node)} once scaled")
                operand = self._operand(other, shape)
                if call.name == "mul":
                    self._require_unrounded(node)
                    return term._replace(scales=operand)
                require(term.zeros is None, "it subtracts two zero points")
                require(
                    _holds(node, term._replace(zeros=operand)), f"{label(node)} may wrap around"
                )
                return term._replace(zeros=operand)
        if move := _movement(node, call):
            self._read_through(node)
            term = self.term(call.input)
            if term.scales is None:
                require(_holds(node, term), f"{label(node)} may change its codes")
            else:
                self._require_unrounded(node)
            return term.moved(move)
        codes = self._nibbles(node) or Source.of(node)
        stored = codes.stored
        require(projections.is_input(stored), f"its codes pass through {label(stored)}")
        require(_is_coded(stored), "its codes are not integers or fp8")
        return Term(codes)

    def _read_through(self, node: Node) -> None:
        conditions.require_plain([node])
        self.nodes.add(node)

    def _is_unrounded(self, dtype: torch.dtype) -> bool:
        return dtype in (self.dtype, torch.float32, torch.float64)

    def _require_unrounded(self, node: Node) -> None:
        dtype = value(node).dtype
        require(self._is_unrounded(dtype), f"{label(node)} rounds its weight to {dtype}")

    def _operand(self, argument: object, shape: tuple[int, ...]) -> Source | float:
        if is_tensor(argument):
            return self._table(argument).broadcast(shape)
        number = constant(argument)
        require(number is not None, "its scale or zero is a number that is known only at run time")
        return number or 0.0

    def _table(self, node: Node) -> Source:
        """Reads a table of scales or zeros. The nodes that compute it stay in the graph."""
        call = read(node)
        if move := _movement(node, call):
            before, after = value(call.input).dtype, value(node).dtype
            exact = before == after or (before.itemsize == 1 and after.itemsize > 1)
            if exact or (before in DTYPES and self._is_unrounded(after)):
                self._read_through(node)
                return move(self._table(call.input))
        return Source.of(node)

    def _nibbles(self, node: Node) -> Source | None:
        call, shape = read(node), static_shape(node)
        if call.in_place:
            return None
        if call.name == "stack":
            parts = [self.term(each) for each in call.argument(0, "tensors")]
            first = parts[0].codes
            if parts != [Term(replace(first, nibble=i)) for i in range(len(parts))]:
                return None
            self._read_through(node)
            return first.with_axis(call.argument(1, "dim", default=0), len(parts), 1)

        masked = call.name in ("and", "and_", "bitwise_and") and call.other == 15
        shifting = read(call.input) if masked else call
        shifts = shifting.name in ("rshift", "bitwise_right_shift") and not shifting.in_place
        words, amount = (shifting.input, shifting.other) if shifts else (call.input, 0)
        if not (masked or (shifts and amount == 4 and value(node).dtype == torch.uint8)):
            return None
        term = self.term(words) if is_tensor(words) else None
        if term is None or term != Term(term.codes) or term.codes.nibble is not None:
            return None
        width = 8 * value(term.codes.stored).dtype.itemsize
        self.nodes |= {node, call.input} if masked and shifts else {node}
        if isinstance(amount, int) and amount in range(0, width, 4):
            return term.codes.as_nibbles(amount // 4)
        if not isinstance(amount, Node) or term.codes.shape != (*shape[:-1], 1):
            return None
        steps = self._table(amount)
        making = read(steps.stored)
        if (making.name, making.args) != ("arange", (0, width, 4)) or steps.shape[-1] != width // 4:
            return None
        if steps.digits != ((width // 4, 1),):
            return None
        self.nodes.add(steps.stored)
        return term.codes.as_nibbles(0).reshaped(shape[:-1]).with_axis(-1, width // 4, 1)


def _holds(node: Node, term: Term) -> bool:
    """Whether the node's dtype holds every value of codes - zeros."""
    dtype, stored = value(node).dtype, value(term.codes.stored).dtype
    if dtype == stored and term.zeros is None:
        return True
    if dtype in (*DTYPES, torch.float64):
        return term.codes.nibble is not None or stored.itemsize == 1
    if dtype.is_floating_point or stored.is_floating_point or dtype == torch.bool:
        return False
    if term.codes.nibble is None:
        return dtype.is_signed and dtype.itemsize > stored.itemsize
    if term.zeros is None:
        return True
    return dtype.is_signed and (dtype.itemsize > 1 or term.zeros in range(16))


def _movement(node: Node, call: Call) -> Callable[[Source], Source] | None:
    """What the node does to its operand's elements, if it only moves or casts them."""
    if call.in_place or not is_tensor(call.input) or value(call.input).device != value(node).device:
        return None
    shape, rank = static_shape(node), value(call.input).dim()
    if call.name in _CASTS or (
        call.name in _RESHAPES and value(node).dtype == value(call.input).dtype
    ):
        return lambda source: source.reshaped(shape)
    if call.name == "getitem":
        index = call.other if isinstance(call.other, tuple) else (call.other,)
        adds_axes = all(each in (None, ..., slice(None)) for each in index)
        return (lambda source: source.reshaped(shape)) if adds_axes else None
    if call.name in ("expand", "expand_as", "broadcast_to"):
        return lambda source: source.broadcast(shape)
    if call.name == "repeat_interleave":
        times, axis = call.argument(1, "repeats"), call.argument(2, "dim")
        if isinstance(times, int) and isinstance(axis, int):
            return lambda source: source.with_axis(axis % rank + 1, times, 0).reshaped(shape)
    if order := permutation(node):
        return lambda source: source.permuted(order)
    # Transposing a vector moves nothing.
    return (lambda source: source) if rank < 2 and call.name in ("t", "T") else None
