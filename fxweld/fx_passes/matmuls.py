"""Reads and replaces a call of any of our matmul ops, for the passes that fuse more into one."""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from fxweld.graph import conditions, editing
from fxweld.graph.calls import value
from fxweld.operands import Matmul
from fxweld.ops.matmul import FUSED, OPS, MatmulOp
from fxweld.shapes import SMALL_M, row_count
from fxweld.torch_private import known


@dataclass(frozen=True)
class Found:
    node: Node
    op: MatmulOp
    matmul: Matmul[Node]
    results: list[Node]

    @property
    def nodes(self) -> set[Node]:
        return {self.node, *self.results}

    def replace(
        self, matmul: Matmul[Node], nodes: Collection[Node], results: Sequence[Node], place: Node
    ) -> Node:
        """Puts the op's fused form before `place`, instead of a match that has these results."""
        fused = FUSED.get(self.op, self.op)
        with place.graph.inserting_before(place):
            call = editing.add_call(fused.op, *fused.flatten(matmul))
            new = [editing.add_call(operator.getitem, call, i) for i in range(len(results))]
        call.meta = {**min(results).meta, **call.meta}
        editing.substitute_each(nodes, dict(zip(results, new, strict=True)))
        return call


def find(node: Node) -> Found | None:
    """Reads a call of a matmul op. Returns None if nothing more should be fused into it."""
    if node.op != "call_function" or node.target not in OPS or node.kwargs or not node.users:
        return None
    op = OPS[node.target]
    found = Found(node, op, op.read(*node.args), sorted(node.users) if op.is_fused else [node])
    x = value(found.matmul.x)
    # With a large M, cuBLAS multiplies, and Inductor fuses the surrounding work better.
    is_gpu_prompt = x.is_cuda and known(row_count(x) > SMALL_M)
    trains = any(value(result).requires_grad for result in found.results)
    is_plain = conditions.are_plain(node.all_input_nodes)
    return found if is_plain and not (trains or is_gpu_prompt) else None


def each_in(graph: Graph) -> Iterator[Found]:
    """Reads each call lazily, because an earlier rewrite may change its operands."""
    return filter(None, map(find, list(graph.nodes)))
