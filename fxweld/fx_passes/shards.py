"""A projection of DTensors becomes one of their local shards, which the other passes then see.

    y = linear(from_local(x), w).to_local()      ->      y = linear(x, w.to_local())

It is a candidate only where DTensor itself would send nothing, so the collectives stay as they
were. It is for inference.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.graph import conditions, editing, effects
from fxweld.graph.calls import is_tensor, read, value
from fxweld.graph.conditions import Candidate, Settings
from fxweld.torch_private import known

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Shard


def _is_distributed(node: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and is_tensor(node) and type(value(node)) is module.DTensor


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    nodes = list(module.graph.nodes)
    if not any(map(_is_distributed, nodes)):
        return
    shards = _Shards(module.graph.find_nodes(op="placeholder")[-1])
    for node in nodes:
        call = read(node)
        operands = call.input, call.argument(1, "weight"), call.argument(2, "bias")
        if not is_tensor(node) or value(node).requires_grad:
            continue
        if torch_private.dtensor_step(node) == "to_local":
            shards.unwrap(node)
        elif call.name == "linear" and (parts := _summed_parts(node, *operands)):
            yield Candidate(node, functools.partial(shards.rewrite, node, *operands, parts))


def _split(tensor: "DTensor", axis: int) -> str:
    """How a tensor is split over one axis of its mesh."""
    placement = tensor.placements[axis]
    if type(placement).__name__ == "Shard":
        dim = cast("Shard", placement).dim
        return "last" if dim % tensor.dim() == tensor.dim() - 1 else str(dim)
    return "sum" if placement.is_partial("sum") else "whole" if placement.is_replicate() else "?"


def _summed_parts(node: Node, *operands: Node | None) -> int | None:
    """Counts the ranks that the result is summed over. None means DTensor would redistribute."""
    if not all(map(_is_distributed, filter(None, (node, *operands)))):
        return None
    out, x, weight, bias = map(value, (node, *operands))
    tensors = [each for each in (x, weight, bias) if each is not None]
    if weight.dim() != 2 or any(each.device_mesh != out.device_mesh for each in tensors):
        return None
    parts = 1
    for axis, ranks in enumerate(out.device_mesh.shape):
        splits = _split(x, axis), _split(weight, axis), _split(out, axis)
        by_column, by_row = splits == ("whole", "0", "last"), splits == ("last", "last", "sum")
        by_token = splits[1] == "whole" and splits[0] == splits[2] not in ("last", "sum", "?")
        is_bias_right = bias is None or _split(bias, axis) == ("last" if by_column else "whole")
        if not (is_bias_right and (by_column or by_row or by_token)):
            return None
        parts *= ranks if by_row else 1
    return parts


def _wrapping(like: "DTensor") -> Callable[..., "DTensor"]:
    """A mesh cannot be a node's argument in every version of torch, so a closure holds it."""
    kind, mesh, placements = type(like), like.device_mesh, like.placements

    def from_shard(shard: torch.Tensor, *shape: int) -> "DTensor":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return kind.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=strides)

    return from_shard


class _Shards:
    def __init__(self, last_input: Node) -> None:
        self.last_input = last_input
        self.known: dict[Node, Node] = {}  # the shard of each DTensor that was made or read
        self.sizes: dict[Node, list[Node]] = {}  # the symbolic sizes of each that was made

    def find(self, node: Node) -> tuple[Node | None, list[Node]]:
        """The node that already holds this one's shard, and the steps that only wrap it."""
        step, source = torch_private.dtensor_step(node), next(iter(node.args), None)
        if node in self.known:
            return self.known[node], [node, *self.sizes[node]] if node in self.sizes else []
        if node.op == "placeholder":
            with node.graph.inserting_after(self.last_input):
                self.known[node] = editing.add_call("to_local", node)
            return self.known[node], []
        if not isinstance(source, Node) or not is_tensor(source):
            return None, []
        before, after = value(source), value(node)
        if (before.dtype, before.device) != (after.dtype, after.device):
            return None, []
        if step == "from_local" and conditions.are_plain([source]):
            return source, [node]
        if step == "redistribute" and before.placements == after.placements:
            shard, steps = self.find(source)
            return shard, [*steps, node]
        return None, []

    def unwrap(self, node: Node) -> None:
        # Only our results are unwrapped: another shard may need gradients where this does not.
        source = made = node.all_input_nodes[0]
        while torch_private.dtensor_step(made) == "redistribute":
            made = made.all_input_nodes[0]
        if made not in self.sizes:
            return
        shard, steps = self.find(source)
        # Writes are found by the memory of recorded values, and the two nodes' may differ.
        if shard is not None and not effects.is_written_after(node, node):
            node.replace_all_uses_with(shard)
            node.graph.erase_node(node)
            editing.prune(steps)

    def rewrite(self, node: Node, x: Node, weight: Node, bias: Node | None, parts: int) -> Node:
        out, local, wrappers = value(node), [], []
        with node.graph.inserting_before(node):
            for operand in filter(None, (x, weight, bias)):
                shard, steps = self.find(operand)
                local.append(shard or editing.add_call("to_local", operand))
                wrappers += steps
            if bias is not None and parts > 1:
                local[2] = editing.add_call("div", local[2], parts)
            product = editing.add_call(F.linear, *local)
            product.meta = {**node.meta, "example_value": value(product)}
            # Where the tokens are not split, the shard has their sizes, and x need not be kept.
            leading = zip(value(product).shape[:-1], out.shape[:-1], strict=True)
            sized = [product if known(own == whole) else x for own, whole in leading]
            sources = [*((each, axis) for axis, each in enumerate(sized)), (weight, 0)]
            shape = [
                size if isinstance(size, int) else editing.add_call("size", *source)
                for size, source in zip(out.shape, sources, strict=True)
            ]
            wrapped = node.graph.call_function(_wrapping(out), (product, *shape))
        self.sizes[wrapped] = [size for size in shape if isinstance(size, Node)]
        wrapped.meta = dict(node.meta)
        editing.substitute_each([node], {node: wrapped})
        editing.prune(wrappers)
        self.known[wrapped] = product
        return product
