"""Tells whether a node stands beside one of our ops, and so could run in the same call."""

from torch.fx import Node

from fxweld.graph.calls import may_be_view, read

# A norm that is written out is this long.
_MOST_STEPS = 8


def is_ours(node: Node) -> bool:
    return read(node).name.startswith("fxweld::")


def comes_from_an_op(node: Node) -> bool:
    while may_be_view(node):
        node = read(node).input
    return is_ours(node)


def follows_an_op(node: Node) -> bool:
    """Whether an op's result leads to the node in a few steps."""
    reached = {node}
    for _ in range(_MOST_STEPS):
        if any(map(comes_from_an_op, reached)):
            return True
        reached = {each for own in reached for each in own.all_input_nodes}
    return False
