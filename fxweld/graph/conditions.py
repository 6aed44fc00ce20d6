"""The conditions that a pass checks on a matched pattern before it rewrites the graph."""

import importlib.util
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from fxweld import torch_private
from fxweld.checks import DEVICE_TYPES, DTYPES
from fxweld.graph.calls import is_tensor, label, may_write, value
from fxweld.shapes import sym_max
from fxweld.torch_private import known


class Declined(Exception):
    """A condition failed. The message is the report's reason."""


class Settings(NamedTuple):
    disable: Collection[str] = ()
    recompute: bool = True
    batch_invariant: bool = False
    measure: bool = False
    runs_eagerly: bool = False  # no compiler follows, so we fuse the elementwise work too
    is_nested: bool = False  # the graph is a higher-order op's
    is_one_site: bool = False  # it is a site that was copied out to be measured


class Candidate(NamedTuple):
    anchor: Node
    # Proves the match, and only then edits the graph. Returns the op's node, or raises Declined.
    rewrite: Callable[[], Node]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def same_shape(a: Collection[int], b: Collection[int]) -> bool:
    return len(a) == len(b) and all(map(torch_private.same_size, a, b))


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compares the strides of two tensors of one shape, ignoring axes of length 1."""
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(known(size == 1) or known(own == other) for size, own, other in axes)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes, from the outermost in memory to the innermost."""
    strides = tensor.stride()
    return sorted(range(tensor.dim()), key=lambda axis: -torch_private.hint(strides[axis]))


def is_dense(tensor: torch.Tensor, order: Sequence[int] | None = None) -> bool:
    """Whether the tensor is contiguous when its axes are taken in this order. Adds no guard."""
    expected = 1
    for axis in reversed(order or range(tensor.dim())):
        size = tensor.shape[axis]
        if not (known(size == 1) or known(tensor.stride(axis) == expected)):
            return known(tensor.numel() == 0)
        expected = expected * sym_max(size, 1)
    return True


def are_plain(nodes: Iterable[Node]) -> bool:
    tensors = (value(node) for node in nodes if is_tensor(node))
    return all(torch_private.is_plain(t) and t.layout == torch.strided for t in tensors)


def shares_memory(a: Node, b: Node) -> bool:
    return are_plain([a, b]) and torch_private.share_storage(value(a), value(b))


def between(first: Node, last: Node) -> Iterator[Node]:
    while first is not last:
        yield first
        first = first.next


def made_after(node: Node, place: Node) -> set[Node]:
    """What the node needs that is not yet there at this place."""
    later = {each for each in node.all_input_nodes if each >= place}
    return later.union(*(made_after(each, place) for each in later))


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
    require(device in DEVICE_TYPES, f"there are no kernels for the device {device}")
    require(device == "cpu" or importlib.util.find_spec("triton"), "Triton is not installed")
    require(result.dtype in DTYPES, f"there are no kernels for {result.dtype}")


def require_private(nodes: Collection[Node], *results: Node) -> None:
    """Declines if a node outside the match reads a value that the rewrite removes."""
    for node in nodes:
        for user in node.users if node not in results else ():
            outsider = "the graph's output" if user.op == "output" else label(user)
            require(user in nodes, f"an intermediate is also used by {outsider}")


def first_write(nodes: Collection[Node]) -> Node | None:
    """Returns the first other node between these that may write to a tensor."""
    others = (node for node in between(min(nodes), max(nodes)) if node not in nodes)
    return next(filter(may_write, others), None)


def require_no_writes(nodes: Collection[Node]) -> None:
    """The op reads all its inputs where the match ends, so they must not change on the way."""
    if writer := first_write(nodes):
        raise Declined(f"{label(writer)} may write to an input between its first and its last read")
