"""Reads the steps between the two products, and folds them into the op's arguments."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from fxweld import torch_private
from fxweld.fx_passes import factors
from fxweld.fx_passes.attention import products
from fxweld.fx_passes.attention.chain import RESHAPES, Chain, Step
from fxweld.fx_passes.factors import Factor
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
from fxweld.graph.conditions import Declined, require
from fxweld.torch_private import known, same_size

_FILLS = ("full", "full_like", "new_full")
_CONSTANT_TENSORS = ("tensor", "scalar_tensor", "as_tensor", "new_tensor", *_FILLS)
# Adds the mask so far to the graph, given the mask before it. None is no mask.
_MaskStep = Callable[[Node | None], Node | None]


def absorbing(dtype: torch.dtype) -> float:
    """Adding this, or less, to an ordinary score in this type leaves nothing of the score."""
    return -32 / torch.finfo(dtype).eps


@dataclass
class Scores:
    scale: Factor = field(default_factory=Factor)
    cap: Factor | None = None
    fills: list[float] = field(default_factory=list)
    # For each rounding to 16 bits of masked scores: the mask below which nothing of them is left.
    absorbed: list[float] = field(default_factory=list)
    mask_steps: list[_MaskStep] = field(default_factory=list)
    kept: Callable[[], Node] | None = None  # the boolean mask, while that is the only one
    sinks: Node | None = None
    operands: list[Node] = field(default_factory=list)
    inner_nodes: list[Node] = field(default_factory=list)  # matched nodes outside the chain

    @property
    def fill(self) -> float | None:
        if self.kept:
            highest = self.fills[0]
        else:
            highest = max([*self.fills, *self.absorbed], default=-math.inf)
        return None if highest == -math.inf else highest

    def add_mask(self) -> Node | None:
        if self.kept:
            return self.kept()
        mask = None
        for step in self.mask_steps:
            mask = step(mask)
        return mask


def recognise(chain: Chain, key_axis: int) -> Scores:
    """`key_axis` counts from the right."""
    reader = _Reader(chain.first.node, key_axis)
    for step in chain.before:
        reader.before_softmax(step, read(step.node))
    trimmed = [reader.after_softmax(step, read(step.node)) for step in chain.after]
    scores = reader.scores
    require(sum(trimmed) == (scores.sinks is not None), "its sink's weight is not dropped")
    require(
        scores.kept
        or all(fill <= absorbing(value(chain.first.node).dtype) for fill in scores.fills),
        "it has several masks, and one of them fills with a value that is not low enough to hide",
    )
    require(
        scores.kept
        or not value(chain.second.node).requires_grad
        or all(fill == -math.inf for fill in scores.fills),
        "it needs gradients, which a finite fill stops and its other masks let through",
    )
    return scores


def number(argument: object, reader: Node) -> float | None:
    """A constant, which may have been made a tensor."""
    if not is_tensor(argument):
        return constant(argument)
    call = read(argument)
    is_made = call.name in (*_CONSTANT_TENSORS, "to", "type_as")
    if not is_made or effects.is_written_before(argument, reader):
        return None
    if call.name in _CONSTANT_TENSORS:
        position = (call.name in _FILLS) + call.name.startswith("new_")
        found = constant(call.argument(position, "fill_value", "data", "s"))
    else:
        found = number(call.input, argument)
    return None if found is None else _rounded(found, value(argument).dtype)


def _rounded(number: float, dtype: torch.dtype) -> float:
    with torch_private.outside_fake_mode():
        return float(torch.tensor(number, dtype=torch.float64).to(dtype))


class _Reader:
    def __init__(self, product: Node, key_axis: int) -> None:
        self.product, self.key_axis = product, key_axis
        self.scores, self.centred = Scores(), False
        call = read(product)
        if call.name == "baddbmm":
            self._scale(product, "mul", call.kwargs.get("alpha", 1))
            beta = setting(call.kwargs.get("beta", 1))
            require(beta in (0, 1), "baddbmm scales its mask by beta")
            if beta:
                self._add(product, call.input)

    def before_softmax(self, step: Step, call: Call) -> None:
        node, leads = step.node, call.input is step.operand
        other = call.other if leads else call.input
        plain = is_plain_arithmetic(call)
        if self._keeps_values(step, call):
            self._round(value(step.operand).dtype, value(node).dtype)
            return
        require(leads or not call.in_place, f"{label(node)} writes its scores into another tensor")
        require(not self.centred, f"{label(node)} changes its scores after their maximum is taken")
        if call.name == "sub" and leads and plain and self._is_row_maximum(other, step.operand):
            self.centred = True
            return
        require(self.scores.sinks is None, f"{label(node)} changes its scores after the sink joins")
        if plain and (call.name == "mul" or (call.name == "div" and leads)):
            self._scale(node, call.name, other)
        elif plain and (call.name == "add" or (call.name == "sub" and leads)) and is_tensor(other):
            self._add(node, other, negated=call.name == "sub")
        elif call.name == "tanh":
            require(not self.scores.mask_steps, "it caps its scores after masking them")
            require(self.scores.cap is None, "it caps its scores twice")
            self.scores.cap = Factor()
        elif call.name == "masked_fill" and leads:
            self._fill(node, call.argument(1, "mask"), call.argument(2, "value"), kept=False)
        elif call.name == "where":
            self._where(step, call)
        elif call.name in ("cat", "concat", "concatenate"):
            self._sink(step, call)
        else:
            raise Declined(f"its scores pass through {label(node)}")

    def after_softmax(self, step: Step, call: Call) -> bool:
        """Whether the step drops the last column."""
        if self._keeps_values(step, call):
            return False
        require(call.name != "dropout", "it has an active dropout")
        part, whole = value(step.node), value(step.operand)
        require(
            self.scores.sinks is not None
            and call.name in ("getitem", "narrow")
            and torch_private.share_storage(part, whole)
            and conditions.same_shape(part.shape, value(self.product).shape)
            and conditions.same_shape(part.stride(), whole.stride())
            and known(part.storage_offset() == whole.storage_offset()),
            f"its weights pass through {label(step.node)}",
        )
        return True

    def _keeps_values(self, step: Step, call: Call) -> bool:
        if not (preserves_values(call) and call.input is step.operand):
            return False
        before, after = value(step.operand), value(step.node)
        if call.name in RESHAPES:
            require(before.dtype == after.dtype, f"{label(step.node)} reinterprets its scores")
        require(
            conditions.same_shape(before.shape, after.shape)
            or (self.key_axis == -1 and conditions.same_shape(before.shape[-2:], after.shape[-2:])),
            f"{label(step.node)} moves its scores between rows",
        )
        return True

    def _round(self, before: torch.dtype, after: torch.dtype) -> None:
        s = self.scores
        if s.mask_steps and after not in (before, torch.float32):
            s.fills = [_rounded(fill, after) for fill in s.fills]
            s.absorbed.append(absorbing(after))
            s.mask_steps.append(lambda mask: editing.cast(mask, after))

    def _is_row_maximum(self, node: Node, scores: Node) -> bool:
        """Whether the node is each row's maximum, which can be subtracted before a softmax."""
        path = []
        while isinstance(node, Node) and read(node).name in ("getitem", "values", "detach"):
            call = read(node)
            if call.name == "getitem" and (call.other != 0 or is_tensor(call.input)):
                return False
            path.append(node)
            node = call.input
        call = read(node) if isinstance(node, Node) else Call("")
        axis, rank = call.argument(1, "dim"), value(scores).dim()
        axis = axis[0] if isinstance(axis, list | tuple) and len(axis) == 1 else axis
        if (
            call.name not in ("max", "amax")
            or call.input is not scores
            or not isinstance(axis, int)
        ):
            return False
        if axis % rank != self.key_axis % rank or call.argument(2, "keepdim") is not True:
            return False
        # Dynamo unpacks the indices too, though nothing reads them.
        self.scores.inner_nodes += [node, *path, *(user for user in node.users if not user.users)]
        return True

    def _scale(self, node: Node, name: str, operand: Node) -> None:
        s, found = self.scores, number(operand, node)
        if found is None and s.mask_steps:
            found = setting(operand)
            require(found is not None, f"{label(node)} scales its mask by a run-time number")
        if found is None:
            require(
                factors.is_one_number(operand),
                f"{label(node)} scales its scores by a tensor that is not one number",
            )
            s.operands.append(operand)
        else:
            require(found and math.isfinite(found), f"{label(node)} scales its scores by {found}")
        if s.cap is None:
            s.scale = s.scale.after(name, found or operand)
        else:
            s.cap = s.cap.after(name, found or operand)
        if found and found != 1 and s.mask_steps:
            self._scale_mask(node, Factor().after(name, found).number)

    def _scale_mask(self, node: Node, multiplier: float) -> None:
        require(multiplier > 0, f"{label(node)} turns its mask's sign")
        s, dtype = self.scores, value(node).dtype
        s.fills = [_rounded(fill * multiplier, dtype) for fill in s.fills]
        s.absorbed = [level * multiplier for level in s.absorbed]
        s.mask_steps.append(
            lambda mask: mask and editing.add_call("mul", editing.cast(mask, dtype), multiplier)
        )
        # The filled entries must stay at or below the fill, however the product rounds.
        s.fills = s.fills if s.kept else [fill / 2 for fill in s.fills]

    def _add_like_product(self, mask: Node, step: Node) -> Node:
        """The mask, which broadcasts to the step's shape, made to broadcast to the product's."""
        shape, wanted = value(step).shape, value(self.product).shape
        if conditions.same_shape(shape, wanted) or value(mask).dim() <= 2:
            return mask
        leading = [products.add_size(self.product, axis) for axis in range(len(wanted) - 2)]
        own = [products.add_size(step, axis) for axis in range(len(shape) - 2)]
        expanded = editing.add_call("expand", mask, *own, -1, -1)
        last = [products.add_size(mask, axis) for axis in (-2, -1)]
        return editing.add_call("reshape", expanded, *leading, *last)

    def _require_fit(self, node: Node, mask: Node) -> None:
        shape = value(node).shape
        require(
            conditions.same_shape(shape, value(self.product).shape)
            or value(mask).dim() <= 2
            or all(
                isinstance(size, int) for size in (*shape[:-2], *value(self.product).shape[:-2])
            ),
            "it reshapes its scores around a mask, with symbolic sizes",
        )
        require(value(mask).device == value(node).device, "its mask is on another device")
        self.scores.operands.append(mask)

    def _add(self, node: Node, mask: Node, negated: bool = False) -> None:
        self._require_fit(node, mask)
        dtype = value(node).dtype

        def add(earlier: Node | None) -> Node:
            own = self._add_like_product(mask, node)
            # Autocast narrows baddbmm's mask; an addition in place takes a wide one as it is.
            stays_wide = value(own).dtype == torch.float32 and node is not self.product
            own = own if stays_wide else editing.cast(own, dtype)
            own = editing.add_call("neg", own) if negated else own
            return own if earlier is None else editing.add_call("add", earlier, own)

        self.scores.kept = None
        if dtype != torch.float32:  # there, the kernels' own addition rounds as eager's does
            self.scores.absorbed.append(absorbing(dtype))
        self.scores.mask_steps.append(add)

    def _where(self, step: Step, call: Call) -> None:
        if step.node.op == "call_method":
            condition, chosen = call.argument(1, "condition"), call.input
        else:
            condition, chosen = call.argument(0, "condition"), call.argument(1, "input", "self")
        kept = chosen is step.operand
        self._fill(step.node, condition, call.argument(2, "other") if kept else chosen, kept)

    def _fill(self, node: Node, condition: Node, filler: object, kept: bool) -> None:
        self._require_fit(node, condition)
        found, dtype = number(filler, node), value(node).dtype
        if found is None and not is_tensor(filler):
            found = setting(filler)
        if found is None:
            raise Declined(f"{label(node)} fills its scores with a value that is not a constant")
        require(found < 0, f"{label(node)} fills its scores with {found}, which is not negative")
        require(value(condition).dtype == torch.bool, "its mask is not boolean")
        fill = _rounded(found, dtype)
        if is_tensor(filler) and list(filler.users) == [node] and read(filler).name in _FILLS[1:]:
            self.scores.inner_nodes.append(filler)  # it may take its shape from the scores

        def add_kept() -> Node:
            own = self._add_like_product(condition, node)
            return own if kept else editing.add_call("logical_not", own)

        def add(earlier: Node | None) -> Node:
            selected = add_kept()
            earlier = earlier or editing.add_call("new_zeros", selected, (), dtype=dtype)
            return editing.add_call(torch.where, selected, editing.cast(earlier, dtype), fill)

        self.scores.kept = None if self.scores.mask_steps else add_kept
        self.scores.fills.append(fill)
        self.scores.mask_steps.append(add)

    def _sink(self, step: Step, call: Call) -> None:
        parts, rank = call.argument(0, "tensors"), value(step.node).dim()
        axis = call.argument(1, "dim", default=0)
        require(
            len(parts) == 2
            and parts[0] is step.operand
            and isinstance(axis, int)
            and axis % rank == self.key_axis % rank
            and value(parts[1]).dim() == rank
            and same_size(value(parts[1]).shape[axis], 1)
            and conditions.same_shape(value(parts[0]).shape, value(self.product).shape),
            "its scores are joined with more than one column of sinks",
        )
        self.scores.sinks = parts[1]
        self.scores.operands.append(parts[1])
