"""Tracks where gradients are on, so that an added node knows whether it requires them."""

import torch
from torch.fx import GraphModule, Node

from fxweld import torch_private

_KEY = "fxweld_grad_mode"


def mark(module: GraphModule, caller: Node | None) -> None:
    enabled = is_on(caller) if caller else torch.is_grad_enabled()
    for node in module.graph.nodes:
        node.meta[_KEY] = enabled
        if node.target is torch_private.SET_GRAD_ENABLED:
            enabled = bool(node.args[0])


def is_on(node: Node) -> bool:
    """An added node runs in the mode of the marked node that follows it."""
    while _KEY not in node.meta:
        node = node.next
    return node.meta[_KEY]
