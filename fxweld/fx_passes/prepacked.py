"""A prepacked layer's projection takes the weight's packed copy as a further graph input.

    y = linear(x, w, b)      ->      y = fxweld.packed_linear(x, packed copy of w, w, b)

Where the copy could differ from what the projection reads, the GEMV reads the row-major weight.
"""

from torch.fx import Graph, GraphModule, Node

from fxweld import operands, torch_private
from fxweld.formats.layouts import PACKED_DTYPE, layout_for
from fxweld.fx_passes.projections import Projection
from fxweld.graph import effects
from fxweld.graph.calls import value
from fxweld.graph.conditions import Declined, require
from fxweld.operands import Prepacked
from fxweld.weights.prepack import PrepackedLinear

_COPY_OF = "fxweld_packed_copy_of"
_Layers = dict[Projection, operands.Projection[Node]]


def is_requested(projection: Projection) -> bool:
    stack = projection.nodes[0].meta.get("nn_module_stack") or {}
    return bool(stack) and list(stack.values())[-1][1] is PrepackedLinear


def has_halves(projection: Projection) -> bool:
    """Whether each half of the packed copy is the packed copy of that half of the weight."""
    weight = value(projection.weight)
    return torch_private.known(weight.shape[0] % (2 * layout_for(weight).rows) == 0)


def _prove(projection: Projection) -> None:
    source, weight, out = projection.weight, value(projection.weight), value(projection.result)
    require(
        torch_private.input_source(source) and not projection.transposed,
        "its weight is not an input of the outermost graph",
    )
    require(not out.requires_grad, "it needs gradients")
    require(all(isinstance(n, int) for n in weight.shape), "its weight's size is symbolic")
    require(weight.dtype == out.dtype, "autocast changes its weight's dtype")
    require(not effects.is_written_after(source, source), "the graph may write to its weight")


class PackedInputs:
    """Adds the packed copies of one graph's weights as its last inputs."""

    def __init__(self, graph: Graph) -> None:
        self.inputs = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
        self.added = {node.meta[_COPY_OF]: node for node in self.inputs if _COPY_OF in node.meta}

    def add_to(self, layers: _Layers) -> tuple[_Layers, str | None]:
        """Returns the layers with their packed copies, or as they are with a note of why not."""
        try:
            for layer in layers:
                _prove(layer)
        except Declined as declined:
            return layers, f"not prepacked here: {declined}"
        weights = {each: Prepacked(self._add(each.weight), each.weight) for each in layers}
        return {each: p._replace(weight=weights[each]) for each, p in layers.items()}, None

    def _add(self, source: Node) -> Node:
        weight = value(source)
        position = self.inputs[source]
        if position not in self.added:
            with source.graph.inserting_after(next(reversed(self.inputs))):
                packed = source.graph.placeholder(f"{source.name}_packed")
            with torch_private.fake_mode_of(weight):
                shape = layout_for(weight).packed_shape(weight)
                packed.meta["example_value"] = weight.new_empty(shape, dtype=PACKED_DTYPE)
            packed.meta[_COPY_OF] = position
            torch_private.mark_static_input(packed)
            self.inputs[packed], self.added[position] = len(self.inputs), packed
        return self.added[position]


def added_inputs(module: GraphModule) -> list[tuple[int, Node]]:
    """For each added input, returns the position of the weight that it copies, and its node."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [(node.meta[_COPY_OF], node) for node in inputs if _COPY_OF in node.meta]
