"""A norm beside one of our ops, which no op has taken in, becomes an op of its own.

    y = residual + rms_norm(x) * silu(gate)     ->     y = fxweld.norm(x, ..., gate, residual)

Such a norm follows a projection, as Gemma's do, or has several readers. On a CPU it then runs in
the same call as the ops around it. Where no compiler follows, a norm that needs gradients becomes
the op too, and then saves only its input.
"""

import functools
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.fx_passes import norms
from fxweld.fx_passes.neighbours import comes_from_an_op, follows_an_op, is_ours
from fxweld.graph import conditions, editing
from fxweld.graph.calls import is_tensor, only_user, value
from fxweld.graph.conditions import Candidate, Settings
from fxweld.graph.spellings import Reader
from fxweld.ops import norm
from fxweld.shapes import SMALL_M, row_count
from fxweld.torch_private import known


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    seen: set[Node] = set()
    # From the end, a norm is met with its weight before it is met without.
    for node in [] if "norm" in settings.disable else reversed(list(module.graph.nodes)):
        if (
            node in seen
            or torch_private.is_erased(node)
            or not (found := norms.find(node, settings.runs_eagerly))
        ):
            continue
        seen |= found.nodes
        out = value(node)
        is_beside = comes_from_an_op(found.source) or any(map(is_ours, node.users))
        is_large = out.is_cuda and known(row_count(out) > SMALL_M)
        # Elementwise work before it, such as Mamba-2's gate, is still to become an op.
        is_beside |= settings.runs_eagerly and follows_an_op(found.source)
        if not out.requires_grad and (is_large or not (is_beside or settings.is_one_site)):
            continue
        order = conditions.memory_order(out)
        if conditions.is_dense(out):
            yield Candidate(node, functools.partial(_rewrite, found, node))
        elif order[-1] == out.dim() - 1 and conditions.is_dense(out, order):
            yield Candidate(node, functools.partial(_rewrite_permuted, found, node, order))


def _partner(reader: Reader, node: Node, name: str) -> tuple[Node, Node] | None:
    """Returns the node's only reader and its other operand, if it is this binary operation."""
    user = only_user(node)
    for own, other in reader.operands(user, name):
        is_alike = is_tensor(other) and conditions.same_shape(value(other).shape, reader.like.shape)
        if user and own is node and other is not node and is_alike:
            return user, other
    return None


def _gated(reader: Reader, node: Node) -> tuple[Node, Node] | None:
    """Returns the result and the gate, if the node is multiplied by a SiLU."""
    if not (found := _partner(reader, node, "mul")) or reader.call(found[1]).name != "silu":
        return None
    result, gate = reader.cast_of(found[0]) or found[0], reader.source(reader.call(found[1]).input)
    return (result, gate) if conditions.is_dense(value(gate)) else None


def _rewrite(found: norms.Found, result: Node) -> Node:
    reader, nodes = Reader(value(result)), found.nodes
    conditions.require_kernels_for(reader.like)

    def extended(end: Node, operand: Node) -> set[Node] | None:
        own = nodes | reader.nodes_between([result, operand], end)
        holds = (
            value(end).dtype == value(operand).dtype == reader.like.dtype
            and reader.are_precise([operand, *own])
            and conditions.is_dense(value(end))
            and not value(end).requires_grad
            and all(user in own for node in own - {end} for user in node.users)
            and not conditions.first_write(own)
        )
        return own if holds else None

    gate = residual = None
    if (pair := _gated(reader, result)) and (more := extended(*pair)):
        nodes, (result, gate) = more, pair
    if (pair := _partner(reader, result, "add")) and (more := extended(*pair)):
        nodes, (result, residual) = more, pair
    conditions.require_no_writes(nodes)
    op = editing.replace(nodes, norm.OP, (found.source, *found.norm, gate, residual))
    editing.prune(found.scalars)
    return op


def _rewrite_permuted(found: norms.Found, result: Node, order: list[int]) -> Node:
    """Transposed heads are dense for one token, and speculation needs the same bits for several."""
    conditions.require_kernels_for(value(result))
    conditions.require_no_writes(found.nodes)
    with result.graph.inserting_before(result):
        x = editing.add_call("permute", found.source, order)
        op = editing.add_op(norm.OP, (x, *found.norm, None, None), result)
        restored = editing.add_call("permute", op, list(map(order.index, range(len(order)))))
    editing.substitute(found.nodes, restored)
    editing.prune(found.scalars)
    return op
