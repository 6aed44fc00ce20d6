"""One reading of a call of any op that streams weights, for the passes that add neighbours."""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from fxweld.graph import conditions, editing
from fxweld.graph.calls import value
from fxweld.ops import fused
from fxweld.shapes import SMALL_M, row_count
from fxweld.torch_private import known

_FORMS = {op: form for form in fused.FORMS for op in (form.op, form.base.OP)}


@dataclass(frozen=True)
class Matmul:
    node: Node
    form: fused.Form
    args: fused.Arguments  # as nodes
    results: list[Node]

    @property
    def nodes(self) -> set[Node]:
        return {self.node, *self.results}


def find(node: Node) -> Matmul | None:
    """None for one that needs gradients."""
    if node.op != "call_function" or node.target not in _FORMS or node.kwargs or not node.users:
        return None
    form = _FORMS[node.target]
    if node.target is form.op:
        found = Matmul(node, form, form.read(*node.args), sorted(node.users))
    else:
        found = Matmul(node, form, form.read_base(*node.args), [node])
    x = value(found.args.x)
    # There, Inductor's own fusions serve the neighbours of the library's matmul better.
    is_gpu_prompt = x.is_cuda and known(row_count(x) > SMALL_M)
    trains = any(value(result).requires_grad for result in found.results)
    return (
        found
        if not (trains or is_gpu_prompt) and conditions.are_plain(node.all_input_nodes)
        else None
    )


def each_in(graph: Graph) -> Iterator[Matmul]:
    """Each is read only when its turn comes, because a rewrite may change its operands."""
    return filter(None, map(find, list(graph.nodes)))


def replace(
    form: fused.Form,
    args: fused.Arguments,
    nodes: Collection[Node],
    results: Sequence[Node],
    place: Node,
) -> Node:
    """Puts the form's op before `place`, in the stead of a match that has these results."""
    with place.graph.inserting_before(place):
        op = editing.add_call(form.op, *form.flatten(args))
        new = [editing.add_call(operator.getitem, op, i) for i in range(len(results))]
    op.meta = {**min(results).meta, **op.meta}
    editing.substitute_each(nodes, dict(zip(results, new, strict=True)))
    return op
