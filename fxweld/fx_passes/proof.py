"""A pattern only nominates. These are the conditions that its proof is made of."""

import importlib.util
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxweld import torch_private
from fxweld.fx_passes.calls import label, may_write, value
from fxweld.ops import library


class Declined(Exception):
    """A condition failed. The message is the report's reason."""


class Candidate(NamedTuple):
    anchor: Node
    # Proves the match, and only then edits the graph. Returns the op's node, or raises Declined.
    rewrite: Callable[[], Node]


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def same_shape(a: Collection[Any], b: Collection[Any]) -> bool:
    return len(a) == len(b) and all(map(torch_private.same_size, a, b))


def require_plain(nodes: Iterable[Node]) -> None:
    for tensor in map(value, nodes):
        require(
            torch_private.is_plain(tensor),
            "it runs under a torch.func transform"
            if type(tensor) is torch.Tensor
            else f"it uses the tensor subclass {type(tensor).__name__}",
        )
        require(tensor.layout == torch.strided, f"it uses the layout {tensor.layout}")


def require_kernels_for(result: torch.Tensor) -> None:
    device = result.device.type
    require(device in library.DEVICE_TYPES, f"there are no kernels for the device {device}")
    require(device == "cpu" or importlib.util.find_spec("triton"), "Triton is not installed")
    require(result.dtype in library.DTYPES, f"there are no kernels for {result.dtype}")
    require(
        not result.requires_grad,
        "it needs gradients; for inference, call it under torch.no_grad()",
    )


def require_private(nodes: Collection[Node], last: Node) -> None:
    """Nothing outside the match reads a value that the rewrite removes."""
    for node in nodes:
        for user in node.users if node is not last else ():
            outsider = "the graph's output" if user.op == "output" else label(user)
            require(user in nodes, f"an intermediate is also used by {outsider}")


def require_no_writes(nodes: Collection[Node]) -> None:
    """The op reads all its inputs where the match ends, so they must not change on the way."""
    node, last = min(nodes), max(nodes)
    while node is not last:
        require(
            node in nodes or not may_write(node),
            f"{label(node)} may write to an input between its first and its last read",
        )
        node = node.next
