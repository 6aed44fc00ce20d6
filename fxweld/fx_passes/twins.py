"""The projection of a prepacked layer takes the weight's twin as a further input of the graph.

    y = linear(x, w, b)      ->      y = fxweld.packed_linear(x, twin of w, w, b)

Where the twin could differ from what the projection reads, it streams the row-major weight.
"""

from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.fx_passes.calls import is_tensor, may_write, value
from fxweld.fx_passes.projections import Projection
from fxweld.fx_passes.proof import require
from fxweld.weights.layouts import PACKED_DTYPE, layout_for
from fxweld.weights.prepack import PrepackedLinear

_TWIN_OF = "fxweld_twin_of"


def is_requested(projection: Projection) -> bool:
    stack = projection.nodes[0].meta.get("nn_module_stack") or {}
    return bool(stack) and list(stack.values())[-1][1] is PrepackedLinear


def add_twin(projection: Projection) -> Node:
    """The twin's placeholder. Raises Declined where the twin cannot stand in for the weight."""
    weight, graph = value(projection.weight), projection.weight.graph
    inputs = list(graph.find_nodes(op="placeholder"))
    require(
        torch_private.input_source(projection.weight) and not projection.transposed,
        "its weight is not an input of the outermost graph",
    )
    require(not value(projection.result).requires_grad, "it needs gradients")
    require(all(isinstance(size, int) for size in weight.shape), "its weight's size is symbolic")
    require(weight.dtype == value(projection.result).dtype, "autocast changes its weight's dtype")
    written = (each for node in graph.nodes if may_write(node) for each in _tensor_inputs(node))
    require(
        not any(torch_private.share_storage(value(each), weight) for each in written),
        "the graph may write to its weight",
    )

    position = inputs.index(projection.weight)
    for existing in inputs:
        if existing.meta.get(_TWIN_OF) == position:
            return existing
    with graph.inserting_after(inputs[-1]):
        twin = graph.placeholder(f"{projection.weight.name}_twin")
    with torch_private.fake_mode_of(weight):
        shape = layout_for(weight).packed_shape(weight)
        twin.meta["example_value"] = weight.new_empty(shape, dtype=PACKED_DTYPE)
    twin.meta[_TWIN_OF] = position
    torch_private.mark_static_input(twin)
    return twin


def twin_inputs(module: GraphModule) -> list[tuple[int, Node]]:
    """Each input that was added to the graph, after the position of the weight that it twins."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [(node.meta[_TWIN_OF], node) for node in inputs if _TWIN_OF in node.meta]


def _tensor_inputs(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if is_tensor(each)]
