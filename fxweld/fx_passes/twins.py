"""The projection of a prepacked layer takes the weight's twin as a further input of the graph.

    y = linear(x, w, b)      ->      y = fxweld.packed_linear(x, twin of w, w, b)

Where the twin could differ from what the projection reads, it streams the row-major weight.
"""

from torch.fx import Graph, GraphModule, Node

from fxweld import torch_private
from fxweld.formats.layouts import PACKED_DTYPE, layout_for
from fxweld.fx_passes.projections import Projection
from fxweld.graph import effects
from fxweld.graph.calls import value
from fxweld.graph.conditions import require
from fxweld.weights.prepack import PrepackedLinear

_TWIN_OF = "fxweld_twin_of"


def is_requested(projection: Projection) -> bool:
    stack = projection.nodes[0].meta.get("nn_module_stack") or {}
    return bool(stack) and list(stack.values())[-1][1] is PrepackedLinear


class Twins:
    """Adds the twins of one graph's weights as its last inputs."""

    def __init__(self, graph: Graph) -> None:
        self.inputs = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
        self.added = {node.meta[_TWIN_OF]: node for node in self.inputs if _TWIN_OF in node.meta}

    def add(self, projection: Projection) -> Node:
        """The twin's placeholder. Raises Declined where it cannot stand in for the weight."""
        source, weight = projection.weight, value(projection.weight)
        require(
            torch_private.input_source(source) and not projection.transposed,
            "its weight is not an input of the outermost graph",
        )
        out = value(projection.result)
        require(not out.requires_grad, "it needs gradients")
        require(all(isinstance(n, int) for n in weight.shape), "its weight's size is symbolic")
        require(weight.dtype == out.dtype, "autocast changes its weight's dtype")
        require(not effects.is_written_after(source, source), "the graph may write to its weight")

        position = self.inputs[source]
        if position not in self.added:
            with source.graph.inserting_after(next(reversed(self.inputs))):
                twin = source.graph.placeholder(f"{source.name}_twin")
            with torch_private.fake_mode_of(weight):
                shape = layout_for(weight).packed_shape(weight)
                twin.meta["example_value"] = weight.new_empty(shape, dtype=PACKED_DTYPE)
            twin.meta[_TWIN_OF] = position
            torch_private.mark_static_input(twin)
            self.inputs[twin], self.added[position] = len(self.inputs), twin
        return self.added[position]


def twin_inputs(module: GraphModule) -> list[tuple[int, Node]]:
    """Each input that was added to the graph, after the position of the weight that it twins."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [(node.meta[_TWIN_OF], node) for node in inputs if _TWIN_OF in node.meta]
