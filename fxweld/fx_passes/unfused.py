"""Gives a reason for each matmul with a weight that no pass has taken or declined."""

from collections.abc import Collection, Iterator

from torch import nn
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.fx_passes import experts, linear, projections
from fxweld.graph import effects
from fxweld.graph.calls import GROUPED_MATMULS, is_tensor, label, read, value
from fxweld.graph.conditions import Settings

KIND = "matmul"
# These take a weight, however it was made.
_LAYERS = (
    *("linear", "bilinear", *GROUPED_MATMULS, "_scaled_grouped_mm", "scaled_grouped_mm"),
    *("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"),
    *("multi_head_attention_forward", "_native_multi_head_attention"),
    *("_transformer_encoder_layer_fwd", "lstm", "gru", "lstm_cell", "gru_cell"),
)
_PRODUCTS = (
    *("matmul", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm", "einsum", "tensordot", "inner"),
    *("linalg_multi_dot", "chain_matmul", "_int_mm", "_scaled_mm", "scaled_mm"),
)
_LOOKUPS = "embedding", "embedding_bag", "getitem", "index_select", "gather"


def reasons(
    module: GraphModule, settings: Settings, declined: Collection[Node]
) -> Iterator[tuple[Node, str]]:
    weights: set[Node] = set()
    for node in module.graph.nodes:
        name = read(node).name
        if _is_weight(node, weights):
            weights.add(node)
        elif node not in declined and (
            name in _LAYERS or (name in _PRODUCTS and _reads_a_weight(node, weights))
        ):
            yield node, _reason(node, weights, settings)


def _is_weight(node: Node, weights: set[Node]) -> bool:
    """Whether it is a module's matrix, or is computed from such matrices and from no activation."""
    if node.op in ("placeholder", "get_attr"):
        return is_tensor(node) and value(node).dim() > 1 and _is_stored(node)
    inputs = node.all_input_nodes
    if weights.isdisjoint(inputs):
        return False
    call = read(node)
    if call.name.endswith("_as"):
        return call.input in weights
    others = [value(each) for each in inputs if is_tensor(each) and each not in weights]
    if others and call.name in _LOOKUPS:
        # Rows of a table are activations, and matrices of a stack are experts.
        return call.input in weights and value(call.input).dim() > 2
    is_product = call.name in (*_LAYERS, *_PRODUCTS) or "::" in call.name
    return all(not is_product and (t.dim() < 2 or not t.is_floating_point()) for t in others)


def _is_stored(node: Node) -> bool:
    """A buffer that the graph writes to is a cache."""
    is_buffer = "._buffers[" in torch_private.input_source(node)
    return isinstance(value(node), nn.Parameter) or (
        is_buffer and not effects.is_written_after(node, node)
    )


def _reads_a_weight(node: Node, weights: set[Node]) -> bool:
    # A function's weights are plain arguments, which it multiplies from the right.
    last = next(filter(is_tensor, reversed(node.all_input_nodes)), None)
    is_argument = last is not None and value(last).dim() == 2 and projections.is_input(last)
    return is_argument or not weights.isdisjoint(node.all_input_nodes)


def _reason(node: Node, weights: set[Node], settings: Settings) -> str:
    kind: str | None
    if read(node).name in GROUPED_MATMULS:
        kind, reason = (
            "experts",
            experts.obstacle(node) or "the MLP that it is part of was declined",
        )
    elif projection := projections.find(node):
        kind, reason = linear.kind_of(projection), "it has more than 32 rows, and torch multiplies"
    else:
        return _unread(node, weights)
    return f"the kind `{kind}` is disabled" if kind in settings.disable else reason


def _unread(node: Node, weights: set[Node]) -> str:
    own = [each for each in node.all_input_nodes if each in weights]
    if read(node).name in _LAYERS:
        return f"no pass reads {label(node)}"
    if any(value(each).dim() > 2 for each in own):
        return f"{label(node)} multiplies a stack of weights, and only `grouped_mm` of one fuses"
    if not all(map(projections.is_input, own)):
        return "the graph computes its weight: write the product as `F.linear`"
    return f"`linear` does not read this spelling of {label(node)}: write it as `F.linear`"
