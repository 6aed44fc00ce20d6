"""Checks an attention whose operands have named axes, and builds its op.

Both SDPA and attention that is written by hand are reduced to this form.
"""

import itertools
import operator
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from fxweld.fx_passes import factors
from fxweld.fx_passes.attention import products, sources
from fxweld.fx_passes.attention.products import Axes, Operand
from fxweld.fx_passes.attention.scores import Scores
from fxweld.fx_passes.attention.sources import Source
from fxweld.graph import conditions, editing, effects
from fxweld.graph.calls import is_tensor, permutation, read, value
from fxweld.graph.conditions import Declined, require
from fxweld.ops import attention, attention_forward, library, snapshot
from fxweld.torch_private import depends_on_data, hint, known, same_size, share_storage

TOKENS, KEYS, HEAD_DIM, VALUE_DIM = "tokens", "keys", "head_dim", "value_dim"


@dataclass
class Site:
    nodes: set[Node]  # those that the op replaces; the last is the result
    query: Operand
    key: Operand
    value: Operand
    score_axes: Axes
    result_axes: Axes
    scores: Scores = field(default_factory=Scores)
    default_scale: bool = False
    causal: bool = False
    empty_is_nan: bool = False
    saves_result: bool = False  # for the backward kernel

    @property
    def result(self) -> Node:
        return max(self.nodes)

    def rewrite(self) -> Node:
        batch, heads = self._leading_axes()
        require(
            not any(depends_on_data(self.query.size(axis)) for axis in heads),
            "its number of heads depends on data",
        )
        key, values = self._sources(heads[0] if heads else None)
        self._prove(key.operand, values.operand)
        result, copying = self.result, self._copying_tokens_first(heads)
        tokens_first = bool(copying) or self._lies_tokens_first(heads)
        with result.graph.inserting_before(result):
            args = self._add_arguments(batch, heads, key, values)
            args += self.causal, self.empty_is_nan, tokens_first
            op = attention_forward.OP if self.saves_result else attention.OP
            op = library.overload_for(op, list(map(value, args)))
            fused = editing.add_op(op, tuple(args), result)
            first = editing.add_call(operator.getitem, fused, 0) if self.saves_result else fused
            restored = self._add_restored(first, batch, heads, tokens_first)
            restored = restored if copying else _add_strided_like(restored, value(result))
        for node in copying:
            with node.graph.inserting_before(node):
                restored = editing.add_again(node, restored)
        editing.substitute({*self.nodes, *copying}, restored)
        editing.prune([*key.passed, *values.passed])
        return fused

    def _leading_axes(self) -> tuple[Axes, Axes]:
        """Returns the batch axes, and the KV heads' axis followed by the query group's axes."""
        leading = [axis for axis in self.result_axes if axis not in (TOKENS, VALUE_DIM)]
        for axis in leading:
            require(
                self.query.spans(axis) or not (self.key.spans(axis) or self.value.spans(axis)),
                "its query is broadcast over the keys' batch or heads",
            )
        if len(leading) <= 2:
            return tuple(leading[:-1]), tuple(leading[-1:])
        group = [a for a in leading[1:] if not (self.key.spans(a) or self.value.spans(a))]
        *batch, kv_heads = (axis for axis in leading if axis not in group)
        return tuple(batch), (kv_heads, *group)

    def _sources(self, heads: str | None) -> tuple[Source, Source]:
        """The best pair of sources that agree in their heads, and are laid out for a kernel."""
        keys = sources.sources(self.key, heads, self.nodes, scales=not self.default_scale)
        values = sources.sources(self.value, heads, self.nodes, scales=False)
        dtype = value(self.result).dtype

        def best_first(found: list[Source], width: str) -> list[Source]:
            def merit(source: Source) -> tuple[bool, ...]:
                tensor, axes = value(source.operand.node), source.operand.axes
                dense = known(tensor.stride(axes.index(width)) == 1)
                return source.unrepeated, dense, tensor.dtype == dtype, axes[-2:] == (KEYS, width)

            return sorted(found, key=merit, reverse=True)

        pairs = itertools.product(best_first(keys, HEAD_DIM), best_first(values, VALUE_DIM))
        for pair in pairs:
            if not heads or same_size(*(source.operand.size(heads) for source in pair)):
                return pair
        raise Declined("its keys and values differ in their number of heads")

    def _prove(self, key: Operand, values: Operand) -> None:
        out = value(self.result)
        inputs = [self.query.node, key.node, values.node, *self.scores.operands]
        tensors = [node for node in (*inputs, *self.nodes) if is_tensor(node)]
        conditions.require_plain(tensors)
        conditions.require_kernels_for(out)
        require(not self.nodes.intersection(inputs), "an intermediate is also one of its inputs")
        conditions.require_private(self.nodes, self.result)
        conditions.require_no_writes(self.nodes)
        require(not effects.are_reshaped(tensors), "one of its tensors is reshaped in place")
        for node in filter(is_tensor, self.nodes):
            dtype, device = value(node).dtype, value(node).device
            unread = not node.users and node is not self.result
            require(unread or dtype in (out.dtype, torch.float32), f"an intermediate is {dtype}")
            require(device == out.device, "an intermediate is on another device")
        require(not known(out.numel() == 0), "its result is empty")
        require(
            same_size(self.query.size(HEAD_DIM), key.size(HEAD_DIM)),
            "its head dimension is broadcast",
        )
        require(same_size(key.size(KEYS), values.size(KEYS)), "its keys are broadcast")
        for name, width, most in (
            ("query", key.size(HEAD_DIM), attention.MAX_HEAD_DIM),
            ("value", values.size(VALUE_DIM), attention.MAX_VALUE_DIM),
        ):
            require(hint(width) <= most, f"its {name} is wider than {most}")

    def _lies_tokens_first(self, heads: Axes) -> bool:
        """Whether the result's memory is in the next projection's order."""
        order = [self.result_axes[axis] for axis in conditions.memory_order(value(self.result))]
        if not heads or known(self.query.size(TOKENS) == 1):
            return False
        return order.index(TOKENS) < order.index(heads[-1])

    def _copying_tokens_first(self, heads: Axes) -> list[Node]:
        """The two nodes of a `transpose(1, 2).contiguous()` that alone reads the result.

        The op can write in that order, which makes the copy a view. Two copies would become two
        views of one buffer, so neither is taken.
        """
        transposed = _only_reader(self.result)
        copied = transposed and _only_reader(transposed)
        if not (transposed and copied and heads) or known(self.query.size(TOKENS) == 1):
            return []
        holds = (
            not self.saves_result  # a copy may be overwritten, and what is saved may not
            and self.result_axes[-2:] == (TOKENS, VALUE_DIM)
            and permutation(transposed) == [0, 2, 1, 3]
            and _copies(copied)
            and value(copied).requires_grad == value(self.result).requires_grad
            and not effects.are_reshaped([copied])
        )
        return [transposed, copied] if holds else []

    def _sizes(self) -> dict[str, tuple[Node, int]]:
        return {axis: (self.query.node, i) for i, axis in enumerate(self.query.axes)}

    def _add_arguments(self, batch: Axes, heads: Axes, key: Source, values: Source) -> list[object]:
        dtype, sizes, s = value(self.result).dtype, self._sizes(), self.scores
        query = self.query.add_arranged([batch, heads, (TOKENS,), (HEAD_DIM,)], sizes)

        def add_cache(operand: Operand, width: str) -> Node:
            groups = [batch, heads[:1], (KEYS,), (width,)]
            for axis in heads[1:]:
                if axis in operand.axes:
                    node = editing.add_call("select", operand.node, operand.axes.index(axis), 0)
                    operand = Operand(node, tuple(a for a in operand.axes if a != axis))
            node = editing.cast(operand.add_arranged(groups, sizes), dtype)
            return (
                products.add_expanded(node, 0, query, 0)
                if known(value(node).shape[0] == 1)
                else node
            )

        def add_scores(node: Node | None) -> Node | None:
            if node is None:
                return None
            rank = value(node).dim()
            operand = Operand(node, self.score_axes[len(self.score_axes) - rank :])
            if value(self.result).requires_grad:
                operand = Operand(editing.add_call(snapshot.OP, node), operand.axes)
            node = operand.add_arranged([batch, heads, (TOKENS,), (KEYS,)], sizes)
            allowed = value(node).dtype in (torch.bool, torch.float32, dtype)
            return node if allowed else editing.add_call("float", node)

        caches = add_cache(key.operand, HEAD_DIM), add_cache(values.operand, VALUE_DIM)
        scale, cap = factors.add_scale_and_cap(s.scale.after("mul", key.scale), s.cap, query)
        numbers = None if self.default_scale else scale, cap, s.fill
        extras = add_scores(s.add_mask()), add_scores(s.sinks)
        return [editing.cast(query, dtype), *caches, *extras, *numbers]

    def _add_restored(self, node: Node, batch: Axes, heads: Axes, tokens_first: bool) -> Node:
        """Rearranges the op's four axes into those of the original result."""
        middle = [(TOKENS,), heads] if tokens_first else [heads, (TOKENS,)]
        groups = [batch, *middle, (VALUE_DIM,)]
        for position, group in reversed(list(enumerate(groups))):
            if not group:
                node = editing.add_call("squeeze", node, position)
            elif len(group) > 1:
                sizes = [
                    products.add_size(*self._sizes()[a]) if a in self.query.axes else 1
                    for a in group
                ]
                node = editing.add_call("unflatten", node, position, sizes)
        axes = [axis for group in groups for axis in group]
        return products.add_permuted(node, [axes.index(axis) for axis in self.result_axes])


def _add_strided_like(node: Node, original: torch.Tensor) -> Node:
    if conditions.same_strides(value(node), original):
        return node
    order = conditions.memory_order(original)
    node = editing.add_call("contiguous", products.add_permuted(node, order))
    return products.add_permuted(node, [order.index(axis) for axis in range(len(order))])


def _only_reader(node: Node) -> Node | None:
    user, *others = node.users or [node]
    return user if not others and is_tensor(user) and user.args[:1] == (node,) else None


def _copies(node: Node) -> bool:
    """A reshape that is a view keeps the strides that it was given."""
    call = read(node)
    is_reshape = call.name in ("contiguous", "reshape")
    return is_reshape and not share_storage(value(node), value(call.input))
