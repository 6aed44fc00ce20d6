"""Tracks where autocast is on. Most casts show in a result's dtype, but a mask's does not."""

import torch
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.checks import DEVICE_TYPES

_KEY = "fxweld_autocast"


def mark(module: GraphModule, caller: Node | None) -> None:
    """Notes on each node the device types that autocast is on for."""
    outside = frozenset(filter(torch.is_autocast_enabled, DEVICE_TYPES))
    states = [caller.meta[_KEY] if caller else outside]
    for node in module.graph.nodes:
        if node.target is torch_private.ENTER_AUTOCAST:
            device_type, _, enabled = node.args[:3]
            states.append(states[-1] | {device_type} if enabled else states[-1] - {device_type})
        elif node.target is torch_private.EXIT_AUTOCAST:
            states.pop()
        node.meta[_KEY] = states[-1]


def is_on(node: Node, device: torch.device) -> bool:
    return device.type in node.meta[_KEY]
