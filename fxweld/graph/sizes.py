"""Spells a symbolic size as a product of the sizes of a graph's input tensors."""

import functools
import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from fxweld import torch_private
from fxweld.graph import editing, effects
from fxweld.graph.calls import is_tensor, value

Axis = tuple[Node, int]


class InputSizes:
    def __init__(self, graph: Graph) -> None:
        self._axes: dict[object, Axis] = {}
        for node in filter(is_tensor, graph.find_nodes(op="placeholder")):
            example = value(node)
            # A call is given the tensor as one that it only reads.
            is_steady = torch_private.is_plain(example) and not effects.is_written_after(node, node)
            if is_steady and example.is_cpu and example.layout == torch.strided:
                for axis, size in enumerate(example.shape):
                    factor, symbols = torch_private.factors(size) or (0, ())
                    if factor == len(symbols) == 1:
                        self._axes.setdefault(symbols[0], (node, axis))

    def knows(self, sizes: Iterable[int]) -> bool:
        products = map(torch_private.factors, sizes)
        return all(each and self._axes.keys() >= set(each[1]) for each in products)

    def product(self, size: int) -> tuple[int, list[Axis]]:
        """The constant and the axes whose product is this size, which must be known."""
        factors = torch_private.factors(size)
        assert factors
        return factors[0], [self._axes[symbol] for symbol in factors[1]]

    def inputs_for(self, sizes: Iterable[int]) -> list[Node]:
        return [node for size in sizes for node, _ in self.product(size)[1]]

    def node(self, size: int) -> Node | int:
        """Adds the nodes that compute this size, unless it is a constant."""
        factor, axes = self.product(size)
        product: Node | int = factor
        for axis in axes:
            product = _add_product(product, editing.add_call("size", *axis))
        return product

    def reads_from_inputs(self, node: Node) -> bool:
        """If the node asks a tensor for its sizes, takes those from the inputs and says so."""
        example = value(node)
        if node.op != "call_method" or node.target != "size":
            return False
        is_shape = isinstance(example, torch.Size)
        sizes = list(example) if is_shape else [example]
        picks = all(u.target is operator.getitem and type(u.args[1]) is int for u in node.users)
        if example is None or not self.knows(sizes) or (is_shape and not picks):
            return False
        with node.graph.inserting_before(node):
            for old in list(node.users) if is_shape else [node]:
                _substitute(old, self.node(sizes[old.args[1] if is_shape else 0]))  # type: ignore[index]
        if is_shape:
            node.graph.erase_node(node)
        return True


def _add_product(product: Node | int, size: Node) -> Node:
    if not isinstance(product, Node) and product == 1:
        return size
    node = size.graph.call_function(operator.mul, (size, product))
    node.meta["example_value"] = value(size) * value(product)
    return node


def _substitute(old: Node, new: Node | int) -> None:
    swap = functools.partial(torch.fx.node.map_arg, fn=lambda node: new if node is old else node)
    for user in list(old.users):
        user.args, user.kwargs = swap(user.args), swap(user.kwargs)
    old.graph.erase_node(old)
