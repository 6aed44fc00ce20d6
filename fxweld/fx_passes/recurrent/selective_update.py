"""One token of Mamba-2 becomes one op.

    new = state * exp(dt * rate) + dt * b * x
    state.copy_(new)
    y = bmm(new.view(-1, head_dim, width), c.view(-1, width, 1))

        ->      y = fxweld.selective_update(x, dt, rate, b, c, state)

Each operand's role shows in the shape with which it broadcasts. If the state is a clone that is
then copied back, the op updates the original.
"""

import functools
import itertools
import operator
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from fxweld.fx_passes.recurrent import updates
from fxweld.fx_passes.recurrent.reading import OrderReader, has_shape, keeps_order
from fxweld.fx_passes.recurrent.updates import Update
from fxweld.graph import conditions, editing
from fxweld.graph.calls import is_tensor, only_user, read, value
from fxweld.graph.conditions import Candidate, Settings
from fxweld.ops import selective_update
from fxweld.torch_private import known


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for update in updates.of_matrices(module.graph):
        state = value(update.state)
        fits = state.shape[3] <= selective_update.MAX_WIDTH
        if fits and (rewrite := _Matcher(update).rewriter()):
            yield Candidate(update.node, rewrite)


class _Matcher(OrderReader):
    def __init__(self, update: Update) -> None:
        super().__init__(value(update.state))
        self._update = update
        self._batch, self._heads, self._rows, self._width = self.like.shape

    def _factors(self, node: Node) -> list[tuple[Node, Node]]:
        """A view between two products could move an operand to other axes, so none may be there."""
        is_whole = is_tensor(node) and has_shape(self.origin(node), *value(node).shape)
        pairs = self.operands(node, "mul") if is_whole else ()
        return [pair for pair in pairs if all(map(is_tensor, pair))]

    def _is_column(self, node: Node) -> bool:
        return has_shape(node, self._batch, self._heads, self._rows, 1)

    def _is_rate(self, node: Node) -> bool:
        """Whether it has one number for each head."""
        rate = value(node)
        is_alike = rate.dim() == 3 and known(rate.shape[0] == self._heads)
        return is_alike and all(known(rate.shape[i] == 1) or not rate.stride(i) for i in (1, 2))

    def _terms(self) -> Iterator[tuple[Node, ...]]:
        """Yields x, dt, the rate and b."""
        for decayed, added in self.operands(self._update.new, "add"):
            for state, decay in self._factors(decayed):
                exp = self.named(decay, "exp")
                if state is not self._update.state or not exp:
                    continue
                if not has_shape(exp.input, *value(decay).shape):
                    continue
                steps = [p for p in self._factors(exp.input) if self._is_column(p[0])]
                products = [(*p, c) for ab, c in self._factors(added) for p in self._factors(ab)]
                orders = (each for three in products for each in itertools.permutations(three))
                for (dt, rate), (own, x, b) in itertools.product(steps, orders):
                    if (
                        self._is_rate(rate)
                        and self._is_column(own)
                        and self._is_column(x)
                        and self.origin(own) is self.origin(dt)
                        and has_shape(b, self._batch, self._heads, 1, self._width)
                    ):
                        yield x, own, rate, b

    def _product(self, dtype: torch.dtype) -> Node | None:
        """The `bmm` that reads the new state."""
        users = [user for user in self._update.new.users if user is not self._update.node]
        node, user = self._update.new, users[0] if len(users) == 1 else None
        while user and keeps_order(user, dtype):
            node, user = user, only_user(user)
        call, count = user and read(user), self._batch * self._heads
        holds = (
            call
            and call.name == "bmm"
            and call.input is node
            and has_shape(node, count, self._rows, self._width)
            and has_shape(call.other, count, self._width, 1)
        )
        return user if holds else None

    def _grouped(self, node: Node) -> tuple[Node, int]:
        """Returns b or c before each group was repeated for its heads, and the number of groups."""
        if call := self.named(node, "expand"):
            groups = value(call.input).shape[1] if value(call.input).dim() == 4 else 0
            # One that adds an axis tiles the groups, where the op repeats each in turn.
            repeats = value(self.origin(node)).dim() == 4
            if repeats and has_shape(call.input, self._batch, groups, 1, self._width):
                return self.origin(call.input), groups
        return self.origin(node), self._heads

    def rewriter(self) -> "functools.partial[Node] | None":
        if (terms := next(self._terms(), None)) is None:
            return None
        x, dt, rate = self.origin(terms[0]), *terms[1:3]
        dtype = value(x).dtype
        if (result := self._product(dtype)) is None:
            return None
        (b, groups), (c, others) = map(self._grouped, (terms[3], read(result).other))
        holds = (
            known(groups == others)
            and all(value(each).dtype == dtype for each in (b, c, result))
            and all(value(each).dtype in (dtype, torch.float32) for each in (dt, rate))
            and conditions.is_dense(value(result))
            and not value(result).requires_grad
        )
        if not holds:
            return None
        update, operands = self._update, [x, self.origin(dt), rate, b, c]
        made = self.nodes_between([*operands, update.state], result)
        if not all(value(each).dtype in (dtype, torch.float32) for each in made):
            return None
        nodes = updates.reading_state(update, made) | {update.node}

        def add_op() -> tuple[Node, Node]:
            x, dt, rate, b, c = operands
            args = (
                *(editing.add_call("reshape", v, (-1, self._heads, self._rows)) for v in (x, dt)),
                editing.add_call(operator.getitem, rate, (slice(None), 0, 0)),
                *(editing.add_call("reshape", v, (-1, groups, self._width)) for v in (b, c)),
            )
            op = editing.add_call(selective_update.OP, *args, update.state)
            return op, editing.add_call("view", op, (-1, self._rows, 1))

        return functools.partial(
            updates.rewrite, update, nodes, result, operands, add_op, made - nodes
        )
