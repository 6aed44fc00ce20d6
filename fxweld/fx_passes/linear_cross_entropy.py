"""A projection whose logits serve only a cross-entropy becomes one op.

    logits = cap * tanh(linear(x, w) * scale)
    loss = cross_entropy(logits[:, :-1].float().view(-1, vocabulary), target)

        ->      loss = mean(fxweld.linear_cross_entropy(x[:, :-1], w, target, ...))

What is done to the target, such as transformers' shift, and to the loss stays in the graph.
"""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import EllipsisType, NoneType

import torch
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.fx_passes import factors, projections
from fxweld.fx_passes.factors import Factor
from fxweld.fx_passes.projections import Projection
from fxweld.graph import conditions, editing, effects
from fxweld.graph.calls import (
    Call,
    constant,
    is_plain_arithmetic,
    is_tensor,
    label,
    preserves_values,
    read,
    setting,
    value,
)
from fxweld.graph.conditions import Candidate, Declined, Settings, require
from fxweld.ops import linear_cross_entropy, matmul
from fxweld.torch_private import known, same_size

# A loss that is further than this from any projection is no candidate.
_MOST_STEPS = 16
_PERMUTATIONS = ("transpose", "permute", "mT", "movedim")


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for node in list(module.graph.nodes):
        if read(node).name == "cross_entropy" and (found := _head_behind(node)):
            yield Candidate(found[0].nodes[0], functools.partial(_rewrite, *found, node))


def _head_behind(loss: Node) -> tuple[Projection, list[Node]] | None:
    """Returns the projection that makes the logits, and the steps from it to the loss."""
    node, steps = read(loss).input, list[Node]()
    while is_tensor(node) and len(steps) < _MOST_STEPS:
        for product in (node, node.prev):
            if (head := projections.find(product)) and head.result is node:
                return head, steps[::-1]
        steps.append(node)
        call = read(node)
        node = call.input if is_tensor(call.input) else call.other
    return None


@dataclass
class _Logits:
    """Accumulates what the steps between the projection and the loss do to the logits."""

    head: Node
    scale: Factor = field(default_factory=Factor)
    cap: Factor | None = None
    selections: list[tuple[object, ...]] = field(default_factory=list)  # row indices, moved onto x
    reshaped: bool = False

    def follow(self, node: Node, earlier: Node) -> None:
        call, before, after, head = read(node), value(earlier), value(node), value(self.head)
        require(
            after.dtype in (head.dtype, torch.float32) and after.device == head.device,
            f"{label(node)} rounds, widens or moves its logits",
        )
        require(after.dim() and same_size(after.shape[-1], head.shape[-1]), _passes_through(node))
        if preserves_values(call) and call.input is earlier:
            require(call.name != "view" or before.dtype == after.dtype, _passes_through(node))
            self.reshaped |= not conditions.same_shape(before.shape, after.shape)
        elif call.name == "getitem" and not self.reshaped:
            self.selections.append(_row_selection(node, call.other, before.dim()))
        elif call.name == "tanh" and self.cap is None:
            self.cap = Factor()
        elif call.name in ("mul", "div") and is_plain_arithmetic(call):
            self._multiply(node, call, earlier)
        else:
            raise Declined(_passes_through(node))

    def _multiply(self, node: Node, call: Call, earlier: Node) -> None:
        leads = call.input is earlier
        operand = call.other if leads else call.input
        require(leads or (call.name == "mul" and not call.in_place), _passes_through(node))
        if (number := constant(operand)) is None:
            self._require_number(node, operand, earlier)
        else:
            require(
                number and math.isfinite(number), f"{label(node)} scales its logits by {number}"
            )
        if self.cap is None:
            self.scale = self.scale.after(call.name, number or operand)
        else:
            self.cap = self.cap.after(call.name, number or operand)

    def _require_number(self, node: Node, operand: Node, earlier: Node) -> None:
        require(
            operand is not earlier
            and factors.is_one_number(operand)
            and value(node).dim() == value(earlier).dim(),
            f"{label(node)} scales its logits by a tensor that is not one number",
        )
        if is_tensor(operand):
            conditions.require_plain([operand])
            require(not value(operand).requires_grad, "the scale of its logits needs gradients")


def _passes_through(node: Node) -> str:
    return f"its logits pass through {label(node)}"


def _row_selection(node: Node, index: object, rank: int) -> tuple[object, ...]:
    """The index as it applies to x, whose last axis has another length.

    The caller has shown that the last axis keeps its length, so any slice of it is the whole.
    """
    parts = list(index) if isinstance(index, tuple) else [index]
    # A bool is an int to Python, and a mask to torch.
    kinds = [torch.SymInt if isinstance(value(p), torch.SymInt) else type(p) for p in parts]
    basic = int, torch.SymInt, slice, NoneType, EllipsisType
    require(set(kinds) <= set(basic) and kinds.count(EllipsisType) < 2, _passes_through(node))
    place = kinds.index(EllipsisType) if EllipsisType in kinds else len(parts)
    named = len(parts) - kinds.count(NoneType) - kinds.count(EllipsisType)
    parts[place : place + 1] = [slice(None)] * (rank - named)
    require(isinstance(parts[-1], slice), _passes_through(node))
    return tuple(parts[:-1])


def _has_classes_second(node: Node) -> bool:
    """Whether the node is `logits.movedim(-1, 1)`, as cross_entropy wants more than two axes."""
    call = read(node)
    if call.name not in _PERMUTATIONS or call.in_place or value(node).dim() < 3:
        return False
    with torch_private.fake_mode_of(value(node)):
        moved = value(call.input).movedim(-1, 1)
    same = conditions.same_shape(moved.shape, value(node).shape)
    return same and conditions.same_strides(moved, value(node))


def _rewrite(head: Projection, steps: list[Node], loss: Node) -> Node:
    call, match = read(loss), [*head.nodes, *steps, loss]
    target, ignored = call.argument(1, "target"), call.argument(4, "ignore_index", default=-100)
    reduction = call.argument(6, "reduction", default="mean")
    is_quantized = isinstance(head, projections.QuantProjection)
    if not is_quantized:
        head.prove()
    conditions.require_plain([*match, *head.operands, target])
    require(
        not any(user.op == "output" for node in match[:-1] for user in node.users),
        "its logits are returned as well: use `fxweld.compile(model)` in place of `torch.compile`, "
        "or compile a function that returns only the loss",
    )
    conditions.require_private(match, loss)
    conditions.require_no_writes(match)
    require(not effects.are_reshaped([target]), "its target is reshaped in place")
    require(value(target).dtype == torch.int64, "its targets are not class indices in int64")
    require(value(target).device == value(loss).device, "its target is on another device")
    require(call.argument(2, "weight") is None, "its classes are weighted")
    smoothing = setting(call.argument(7, "label_smoothing", default=0))
    require(smoothing is not None, "its label smoothing is known only at run time")
    require(
        call.argument(3, "size_average") is None and call.argument(5, "reduce") is None,
        "it uses the deprecated size_average or reduce",
    )
    require(isinstance(ignored, int), "its ignore_index is known only at run time")
    require(not known(value(head.result).shape[-1] == 0), "it has no classes")
    if value(call.input).dim() > 2:
        require(steps and _has_classes_second(steps[-1]), "its classes are not the head's outputs")
        steps = steps[:-1]
    logits = _Logits(head.result)
    for earlier, step in zip([head.result, *steps], steps, strict=False):
        logits.follow(step, earlier)
    is_dynamic = logits.scale.steps or (logits.cap and logits.cap.steps)
    require(not (is_quantized and is_dynamic), "its head is quantized, and its scale may change")
    require(
        not smoothing or not (logits.cap or is_quantized),
        "its loss is smoothed over logits that have a soft cap, or a quantized head",
    )

    with loss.graph.inserting_before(loss):
        x = head.add_x(for_backward=value(loss).requires_grad)
        for selection in logits.selections:
            x = editing.add_call(operator.getitem, x, selection)
        x = editing.add_call("flatten", editing.add_call("unsqueeze", x, 0), 0, -2)
        flat = editing.add_call("flatten", target)
        numbers = factors.add_scale_and_cap(logits.scale, logits.cap, flat)
        weight, bias, _ = layer = head.add_projection()
        args = x, weight[0], bias, flat, ignored, *numbers, *matmul.tables_of(layer)
        op = linear_cross_entropy.Arguments.read(*map(value, args)).op
        fused = editing.add_op(op, args, loss)
        losses = editing.add_call(operator.getitem, fused, 0)
        if smoothing:
            counts = editing.add_call("ne", flat, ignored)
            safe = editing.add_call("mul", flat, counts)
            term = editing.add_call(linear_cross_entropy.MARGINS_OP, x, weight[0], bias, safe)
            for factor in (counts, smoothing, numbers[0]):
                term = editing.add_call("mul", term, factor)
            losses = editing.add_call("add", losses, term)
        result = editing.cast(_add_reduced(losses, target, ignored, reduction), value(loss).dtype)
    editing.substitute(match, result)
    return fused


def _add_reduced(losses: Node, target: Node, ignored: int, reduction: str) -> Node:
    if reduction == "none":
        return editing.add_call("clone", editing.add_call("view_as", losses, target))
    total = editing.add_call("sum", losses)
    if reduction == "sum":
        return total
    counted = editing.add_call("sum", editing.add_call("ne", target, ignored))
    return editing.add_call("div", total, counted)
