"""Follows each projection's output, or each slice of its columns, through elementwise work."""

from dataclasses import dataclass, replace

from torch import Size, Tensor
from torch.fx import Graph, Node

from fxweld import torch_private
from fxweld.fx_passes import adapters, projections
from fxweld.fx_passes.projections import Projection
from fxweld.graph.calls import is_tensor, preserves_values, read, value
from fxweld.graph.conditions import same_shape
from fxweld.shapes import row_count
from fxweld.torch_private import known, same_size

_VIEWS = (
    *("chunk", "split", "split_with_sizes", "tensor_split", "unbind", "getitem", "narrow"),
    *("slice", "select", "view", "reshape", "unflatten"),
)


@dataclass(frozen=True)
class Branch:
    node: Node
    projection: Projection
    whole: Node  # the projection's result, with its LoRA's if it has one
    views: tuple[Node, ...] = ()  # from there to a slice of its columns

    def columns(self) -> tuple[int, int, int] | None:
        """Reads (start, step, count) from the view's strides, however it is written."""
        whole, part = value(self.whole), value(self.node)
        row_stride = whole.shape[-1]
        for size, stride in zip(part.shape[-2::-1], part.stride()[-2::-1], strict=True):
            if not (known(size == 1) or known(stride == row_stride)):
                return None
            row_stride = row_stride * size
        return part.storage_offset() - whole.storage_offset(), part.stride(-1), part.shape[-1]


class Branches:
    def __init__(self, graph: Graph) -> None:
        self.by_matmul = {n: p for n in graph.nodes if (p := projections.find(n))}
        self.starts: dict[Node, Branch] = {}
        for projection in self.by_matmul.values():
            whole = (adapters.find(projection) or projection).result
            self.starts[whole] = Branch(whole, projection, whole)
        # The branches that each node is an elementwise function of.
        self.origins: dict[Node, frozenset[Node]] = {}
        views = dict(self.starts)
        for node in graph.nodes:
            call = read(node)
            parent = views.get(call.input) if isinstance(call.input, Node) else None
            if parent and call.name in _VIEWS and not call.in_place:
                views[node] = replace(parent, node=node, views=(*parent.views, node))
                if _is_column_slice(value(node), value(parent.whole)):
                    inherited = self._inherited(node)
                    if not inherited:
                        self.starts[node] = views[node]
            if node in self.starts:
                self.origins[node] = frozenset([node])
            elif node not in self.by_matmul and (origins := self._inherited(node)):
                self.origins[node] = origins

    def _inherited(self, node: Node) -> frozenset[Node]:
        if not is_tensor(node):
            return frozenset()
        call = read(node)
        if preserves_values(call):
            inputs = [call.input] if _same_matrix_shape(value(node), value(call.input)) else []
        else:
            inputs = node.all_input_nodes
            inputs = [i for i in inputs if i in self.origins and same_shape(*_shapes(node, i))]
        return frozenset().union(*(self.origins.get(each, ()) for each in inputs))

    def region(self, last: Node) -> set[Node]:
        """The nodes after the branches' starts, up to `last`."""
        region, pending = set(), [last]
        while pending:
            node = pending.pop()
            follows = node in self.origins and self.origins[node] <= self.origins[last]
            if follows and node not in self.starts and node not in region:
                region.add(node)
                call = read(node)
                pending += [call.input] if preserves_values(call) else node.all_input_nodes
        return region


def _shapes(*nodes: Node) -> list[Size]:
    return [value(node).shape for node in nodes]


def _same_rows(a: Tensor, b: Tensor) -> bool:
    both = all(isinstance(t, Tensor) and t.dim() > 0 for t in (a, b))
    return both and same_size(row_count(a), row_count(b))


def _same_matrix_shape(a: Tensor, b: Tensor) -> bool:
    return _same_rows(a, b) and same_size(a.shape[-1], b.shape[-1])


def _is_column_slice(part: Tensor, whole: Tensor) -> bool:
    return (
        _same_rows(part, whole)
        and all(map(torch_private.is_plain, (part, whole)))
        and torch_private.share_storage(part, whole)
        and part.dtype == whole.dtype
    )
