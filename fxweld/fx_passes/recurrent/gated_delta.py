"""One token of Gated DeltaNet becomes one op.

    decayed = state * exp(g)
    delta = (v - (decayed * k).sum(-2)) * beta
    new = decayed + k * delta
    y = (new * q).sum(-2)
    state.copy_(new)

        ->      y = fxweld.gated_delta(q, k, v, g, beta, state, ...)

Each operand's role shows in the shape with which it broadcasts. Behind that, views and casts that
keep the elements in their order do not matter. The op also takes in what makes the operands, where
that is as ops/gated_delta.py has it.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from fxweld.fx_passes.recurrent import updates
from fxweld.fx_passes.recurrent.reading import OrderReader, has_shape, keeps_order
from fxweld.fx_passes.recurrent.updates import Update
from fxweld.graph import conditions, editing
from fxweld.graph.calls import (
    constant,
    is_tensor,
    only_user,
    read,
    value,
)
from fxweld.graph.conditions import Candidate, Settings
from fxweld.ops import gated_delta
from fxweld.torch_private import fixed, known


class _Recurrence(NamedTuple):
    query: Node
    key: Node
    value: Node
    g: Node
    beta: Node
    result: Node


class _Heads(NamedTuple):
    """A query or a key, before its heads are repeated, normalized and scaled."""

    source: Node
    group: int = 1
    eps: float | None = None
    scale: float = 1.0


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for update in updates.of_matrices(module.graph):
        state = value(update.state)
        if max(state.shape[2:]) <= gated_delta.MAX_HEAD_DIM:
            matcher = _Matcher(update)
            if (found := matcher.recurrence()) and (rewrite := matcher.rewriter(found)):
                yield Candidate(update.node, rewrite)


class _Matcher(OrderReader):
    def __init__(self, update: Update) -> None:
        super().__init__(value(update.state))
        self._update = update
        self._batch, self._heads, self._k, self._v = self.like.shape

    def _times(self, node: object, *shape: int) -> Iterator[tuple[Node, Node]]:
        """Yields x and y, if the node is x * y, x is like the state, and y has these last axes."""
        for x, y in self.operands(node, "mul"):
            is_like_state = has_shape(x, self._batch, self._heads, self._k, self._v)
            if is_like_state and has_shape(y, self._batch, self._heads, *shape):
                yield x, y

    def _recalls(self, node: object, state: Node) -> Node | None:
        """Returns k, if the node is (state * k).sum(-2)."""
        call = self.named(node, "sum")
        if not call or call.argument(1, "dim") not in (-2, 2) or call.kwargs.get("dtype"):
            return None
        is_whole = has_shape(call.input, self._batch, self._heads, self._k, self._v)
        found = (k for x, k in self._times(call.input, self._k, 1) if x is state and is_whole)
        return next(found, None)

    def _corrections(self, outer: Node, decayed: Node) -> Iterator[tuple[Node, Node, Node]]:
        """Yields k, v and beta, if `outer` is k * ((v - (decayed * k).sum(-2)) * beta)."""
        leading = self._batch, self._heads
        for k, delta in self.operands(outer, "mul"):
            if not (has_shape(k, *leading, self._k, 1) and has_shape(delta, *leading, 1, self._v)):
                continue
            for error, beta in self.operands(delta, "mul"):
                for v, recalled in self.operands(error, "sub"):
                    own = self._recalls(recalled, decayed)
                    if (
                        all(has_shape(each, *leading, self._v) for each in (error, v, recalled))
                        and has_shape(beta, *leading, 1)
                        and own
                        and self.origin(own) is self.origin(k)
                    ):
                        yield k, v, beta

    def recurrence(self) -> _Recurrence | None:
        state, new = self._update.state, self._update.new
        outputs = [(q, y) for y in map(only_user, new.users) if y and (q := self._recalls(y, new))]
        if len(outputs) != 1:
            return None
        query, result = outputs[0]
        for decayed, outer in self.operands(new, "add"):
            decays = (y for x, y in self._times(decayed, 1, 1) if self.origin(x) is state)
            decay = self.named(next(decays, None), "exp")
            if not decay or not all(has_shape(e, *value(new).shape) for e in (decayed, outer)):
                continue
            if found := next(self._corrections(outer, decayed), None):
                k, v, beta = found
                return _Recurrence(query, k, v, decay.input, beta, result)
        return None

    def _heads_of(self, node: Node, takes_norm: bool) -> _Heads:
        found = _Heads(self.origin(node))
        for x, factor in (*self.operands(node, "mul"), *self.operands(node, "div")):
            if is_tensor(x) and (number := constant(factor)):
                scale = 1 / number if self.named(node, "div") else number
                found = _Heads(self.origin(x), scale=scale)
        for x, inverse in self.operands(found.source, "mul") if takes_norm else ():
            if (eps := self._l2_eps(x, inverse)) is not None:
                found = found._replace(source=self.origin(x), eps=eps)
        if call := self.named(found.source, "repeat_interleave"):
            shape, group = value(found.source).shape, fixed(value(call.argument(1, "repeats")))
            is_heads = len(shape) > 1 and conditions.same_shape(shape[-2:], (self._heads, self._k))
            if group and is_heads and call.argument(2, "dim") in (-2, len(shape) - 2):
                found = found._replace(source=self.origin(call.input), group=group)
        return found

    def _l2_eps(self, x: Node, inverse: Node) -> float | None:
        """Returns eps, if `inverse` is rsqrt((x * x).sum(-1, keepdim=True) + eps)."""
        root = self.named(inverse, "rsqrt")
        if (
            not root
            or not is_tensor(x)
            or not conditions.same_shape(value(x).shape[-1:], [self._k])
        ):
            return None
        for total, eps in self.operands(root.input, "add"):
            call = self.named(total, "sum")
            is_over_heads = (
                call
                and call.argument(1, "dim") == -1
                and has_shape(call.input, *value(x).shape)
                and has_shape(inverse, *value(x).shape[:-1], 1)
            )
            if call and is_over_heads and (x, x) in self.operands(call.input, "mul"):
                return constant(eps)
        return None

    def _decay_of(self, g: Node) -> tuple[Node, Node | None, Node | None]:
        """Returns a, log_rate and bias, if g is -exp(log_rate) * softplus(a + bias)."""
        for rate, softened in self.operands(g, "mul"):
            negation, softplus = self.named(rate, "neg"), self.named(softened, "softplus")
            exp = negation and self.named(negation.input, "exp")
            if not exp or not softplus or len(softplus.args) + len(softplus.kwargs) > 1:
                continue
            shape = value(self.origin(g)).shape
            for a, bias in self.operands(softplus.input, "add"):
                vectors = (has_shape(each, self._heads) for each in (rate, bias))
                if all(vectors) and has_shape(a, *shape) and has_shape(softened, *shape):
                    return self.origin(a), self.origin(exp.input), self.origin(bias)
        return self.origin(g), None, None

    def _end(self, y: Node, dtype: torch.dtype) -> tuple[Node, set[Node]] | None:
        """Follows the sum to where it has this dtype. It may fill a tensor that was made for it."""
        nodes, user = set[Node](), only_user(y)
        if user and read(user).name == "setitem" and user.args[2] is y:
            whole, index = read(user).input, user.args[1]
            readers = [each for each in whole.users if each is not user]
            parts = index if isinstance(index, tuple) else [index]
            fills = (
                read(whole).name in ("zeros", "zeros_like", "empty", "empty_like")
                and all(isinstance(part, int | slice) for part in parts)
                and known(value(whole).numel() == value(y).numel())
                and has_shape(
                    y,
                    *(
                        n
                        for n, part in itertools.zip_longest(value(whole).shape, parts)
                        if not isinstance(part, int)
                    ),
                )
                and all(part == slice(None) for part in parts if isinstance(part, slice))
            )
            if (
                not fills
                or len(readers) != 1
                or readers[0] < user
                or not keeps_order(readers[0], dtype)
            ):
                return None
            nodes, y = {user, whole, y}, readers[0]
        while (user := only_user(y)) and keeps_order(user, dtype):
            if value(y).dtype == dtype and user > self._update.node:
                break
            nodes.add(y)
            y = user
        is_plain = value(y).dtype == dtype and conditions.is_dense(value(y))
        return (y, nodes | {y}) if is_plain and not value(y).requires_grad else None

    def rewriter(self, found: _Recurrence) -> "functools.partial[Node] | None":
        query, key = (self._heads_of(each, True) for each in found[:2])
        if query.eps != key.eps:
            query, key = (self._heads_of(each, False) for each in found[:2])
        v, (g, log_rate, g_bias) = self.origin(found.value), self._decay_of(found.g)
        sigmoid = self.named(found.beta, "sigmoid")
        beta, dtype = self.origin(sigmoid.input if sigmoid else found.beta), value(v).dtype
        gates = list(filter(None, (g, beta, log_rate, g_bias)))
        end = self._end(found.result, dtype)
        holds = (
            key.scale == 1
            and key.group == query.group
            and value(query.source).dtype == value(key.source).dtype == dtype
            and all(value(each).dtype in (dtype, torch.float32) for each in gates)
        )
        if not end or not holds:
            return None
        update, (result, ending) = self._update, end
        operands = [query.source, key.source, v, *gates]
        made = self.nodes_between([*operands, update.state], found.result)
        core = updates.reading_state(update, made)
        key_shape = -1, self._heads // key.group, self._k
        shapes = key_shape, key_shape, (-1, self._heads, self._v), *[(-1, self._heads)] * 2

        def add_op() -> tuple[Node, Node]:
            viewed = [
                editing.add_call("reshape", *each) for each in zip(operands, shapes, strict=False)
            ]
            rates = (
                each and editing.add_call("reshape", each, (-1,)) for each in (log_rate, g_bias)
            )
            settings = query.scale, key.eps, bool(sigmoid)
            op = editing.add_call(gated_delta.OP, *viewed, update.state, *settings, *rates)
            shape = [-1 if fixed(size) is None else fixed(size) for size in value(result).shape]
            return op, editing.add_call("view", op, shape)

        nodes = core | ending | {update.node}
        return functools.partial(
            updates.rewrite, update, nodes, result, operands, add_op, made - nodes
        )
