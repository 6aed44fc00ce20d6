"""One token of a short convolution becomes one op, with the gates around it.

window = cat((state, x * x_gate), -1)
state.copy_(window[..., 1:])
y = silu(conv1d(window, weight, bias, groups=channels)[..., -1:]) * gate

    ->      y = fxweld.causal_conv(x, x_gate, state, weight, bias, True, gate)
"""

import functools
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxweld.fx_passes.recurrent import updates
from fxweld.fx_passes.recurrent.updates import Update
from fxweld.graph import conditions, editing
from fxweld.graph.calls import is_tensor, only_user, read, value
from fxweld.graph.conditions import Candidate, Settings
from fxweld.graph.spellings import Reader, columns_of
from fxweld.ops import causal_conv
from fxweld.torch_private import fixed, known

_Match = tuple[tuple[object, ...], set[Node], Node]  # the op's arguments, the nodes and the result


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for update in updates.each_in(module.graph):
        if found := _find(update):
            yield Candidate(update.node, functools.partial(_rewrite, update, *found))


def _rewrite(update: Update, args: tuple, nodes: set[Node], result: Node) -> Node:
    operands = [each for place, each in enumerate(args) if place != 2 and is_tensor(each)]

    def add_op() -> tuple[Node, Node]:
        return (op := editing.add_call(causal_conv.OP, *args)), op

    return updates.rewrite(update, nodes, result, operands, add_op)


def _depthwise(node: Node, window: Node) -> tuple[Node, Node | None] | None:
    """The weight and the bias, if the node convolves each channel of the window by itself."""
    call = read(node)
    if call.name != "conv1d" or call.input is not window:
        return None
    plain = {"stride": 1, "padding": 0, "dilation": 1}
    is_plain = all(
        call.argument(place, name, default=n) in (n, (n,), [n])
        for place, (name, n) in enumerate(plain.items(), 3)
    )
    weight = call.argument(1, "weight")
    is_depthwise = conditions.same_shape(value(weight).shape[:2], (value(window).shape[1], 1))
    return (weight, call.argument(2, "bias")) if is_plain and is_depthwise else None


def _next(reader: Reader, node: Node) -> tuple[Node, Node | None]:
    """Returns the node after any casts that follow it, and its reader, if it has only one."""
    while cast := reader.cast_of(node):
        node = cast
    return node, only_user(node)


def _find(update: Update) -> _Match | None:
    state, kept = value(update.state), columns_of(update.new)
    slots = fixed(state.shape[2]) if state.dim() == 3 else None
    if not kept or not slots or slots > causal_conv.MOST_SLOTS or kept[1:] != (1, 1, slots):
        return None
    reader, window = Reader(state), kept.whole
    joined = reader.call(window)
    parts = joined.argument(0, "tensors")
    if joined.name != "cat" or joined.argument(1, "dim") not in (-1, 2) or len(parts) != 2:
        return None
    convolutions = [(user, *own) for user in window.users if (own := _depthwise(user, window))]
    if parts[0] is not update.state or not convolutions:
        return None
    convolution, weight, bias = convolutions[0]
    result, user = _next(reader, convolution)
    if not known(value(result).shape[2] == 1):
        newest = columns_of(user)
        if not user or not newest or not known(newest.start + 1 == value(result).shape[2]):
            return None
        result, user = _next(reader, user)

    x, x_gate, gate, silu = parts[1], None, None, False
    one_token = (*state.shape[:2], 1)

    def is_token(node: object) -> bool:
        return is_tensor(node) and conditions.same_shape(value(node).shape, one_token)

    if user and read(user).name == "silu" and not read(user).in_place:
        (result, user), silu = _next(reader, user), True
    for own, other in reader.operands(user, "mul"):
        if user and own is result and other is not own and is_token(other):
            result, gate = user, other
    factors = reader.operands(x, "mul")[:1]
    if factors and len(x.users) == 1 and not reader.is_cast(x) and all(map(is_token, factors[0])):
        x, x_gate = factors[0]
    operands = list(filter(None, (x, x_gate, update.state, weight, bias, gate)))
    nodes = {update.node, update.new} | reader.nodes_between(operands, result)
    holds = (
        is_token(x)
        and is_token(result)
        and conditions.is_dense(value(result))
        and not value(result).requires_grad
        and reader.are_precise(nodes)
        and all(value(each).dtype == state.dtype for each in (*operands, result))
    )
    args = x, x_gate, update.state, weight, bias, silu, gate
    return (args, nodes, result) if holds else None
