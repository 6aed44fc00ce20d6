"""Recognises a projection, however it is written:

    linear(x, w, b)     x @ w.T [+ b]     addmm(b, x, w.T)     einsum("...k,nk->...n", x, w)

and each of the last three with a weight that is stored [K, N], as GPT-2's are.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.fx import Node

from fxweld import operands
from fxweld.checks import DTYPES
from fxweld.graph import autocast, conditions, editing, effects
from fxweld.graph.calls import Call, is_tensor, read, value
from fxweld.graph.conditions import require
from fxweld.ops import snapshot
from fxweld.ops.matmul import QUANT_LINEAR
from fxweld.torch_private import same_size

# Between a graph input and a matmul, these leave it a weight.
_VIEWS_AND_CASTS = (
    *("t", "T", "mT", "transpose", "permute", "getitem", "narrow", "chunk", "split", "detach"),
    *("data", "to", "type_as", "float", "half", "bfloat16", "to_local"),
)
_Operands = operands.Projection[Node]
_EINSUM = re.compile(r"((?:\.\.\.)?\w*)(\w),(\w)(\w)->\1(\w)")


@dataclass(frozen=True)
class Projection:
    nodes: tuple[Node, ...]  # the matmul, and the addition of the bias if that is written apart
    x: Node
    weight: Node
    transposed: bool  # the weight is [K, N]
    bias: Node | None = None
    scaled: bool = False  # by addmm's alpha or beta

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def operands(self) -> list[Node]:
        return [node for node in (self.x, self.weight, self.bias) if node is not None]

    def prove(self, plain_weight: bool = True) -> None:
        tensors = [*self.operands, *self.nodes]
        conditions.require_plain(
            node for node in tensors if plain_weight or node is not self.weight
        )
        out = value(self.result)
        conditions.require_kernels_for(out)
        require(not self.scaled, "addmm scales it by alpha or beta")
        require(value(self.weight).dim() == 2, "its weight is not a matrix")
        require(not effects.are_reshaped(tensors), "one of its tensors is reshaped in place")
        require(self.bias is None or _fits_as_bias(self.bias, self.result), "its bias is not [N]")
        inputs = [value(node) for node in self.operands]
        require(all(t.device == out.device for t in inputs), "its operands' devices differ")
        # Without autocast, eager refuses most mixtures, and tracing misjudges the others.
        dtypes = DTYPES if autocast.is_on(self.result, out.device) else (out.dtype,)
        require(all(t.dtype in dtypes for t in inputs), "its operands' dtypes differ")
        require(conditions.is_dense(out), "its result is not contiguous")

    def add_x(self, for_backward: bool = False) -> Node:
        """Adds x in the result's dtype, as a copy if our backward saves it and eager's does not."""
        x = editing.cast(self.x, value(self.result).dtype)
        unsaved = for_backward and not value(self.weight).requires_grad
        return editing.add_call(snapshot.OP, x) if unsaved and effects.is_exposed(self.x) else x

    def add_weight_and_bias(self) -> tuple[Node, Node | None]:
        """Nodes for the [N, K] weight and the bias, in the result's dtype."""
        weight = editing.add_call("t", self.weight) if self.transposed else self.weight
        dtype = value(self.result).dtype
        return editing.cast(weight, dtype), editing.cast(self.bias, dtype)

    def add_projection(self) -> _Operands:
        weight, bias = self.add_weight_and_bias()
        return operands.Projection(operands.Dense(weight), bias)


class QuantProjection(Projection):
    """A call of quant_linear. Its `weight` is the codes, which no dense op may take."""

    @property
    def operands(self) -> list[Node]:
        return [self.x, *(each for each in self.result.args[1:] if isinstance(each, Node))]

    def add_projection(self) -> _Operands:
        return QUANT_LINEAR.read(*self.result.args).projections[0]

    def prove(self, plain_weight: bool = True) -> None:
        raise conditions.Declined("its weight is quantized")


def is_input(node: object) -> bool:
    """Whether the node comes from outside the graph, through views and casts alone."""
    while isinstance(node, Node) and read(node).name in _VIEWS_AND_CASTS:
        node = read(node).input
    return isinstance(node, Node) and node.op in ("placeholder", "get_attr")


def find(node: Node, may_be_weight: Callable[[object], bool] = is_input) -> Projection | None:
    """The projection whose matmul is this node. A product of two activations is none."""
    call = read(node)
    if call.in_place or not is_tensor(node):
        return None

    def is_weight(operand: object) -> bool:
        return is_tensor(operand) and value(operand).dim() == 2 and may_be_weight(operand)

    if node.target is QUANT_LINEAR.op and not node.kwargs:
        return QuantProjection((node,), call.input, call.other, False)
    if call.name == "linear":
        weight, bias = call.argument(1, "weight"), call.argument(2, "bias")
        found = Projection((node,), call.input, weight, False, bias)
    elif call.name == "matmul" and is_weight(call.other):
        found = Projection((node,), call.input, call.other, True)
    elif call.name == "addmm" and is_weight(weight := call.argument(2, "mat2")):
        scaled = any(call.kwargs.get(key, 1) != 1 for key in ("alpha", "beta"))
        found = Projection((node,), call.argument(1, "mat1"), weight, True, call.input, scaled)
    elif call.name == "einsum" and (as_einsum := _from_einsum(node, call, is_weight)):
        found = as_einsum
    else:
        return None
    if not all(map(is_tensor, found.operands)):
        return None
    return _with_bias(_without_transpose(found))


def _from_einsum(node: Node, call: Call, is_weight: Callable[[object], bool]) -> Projection | None:
    equation, *factors = call.args
    if len(factors) == 1 and isinstance(factors[0], list | tuple):
        factors = list(factors[0])
    parts = isinstance(equation, str) and _EINSUM.fullmatch(equation.replace(" ", ""))
    if not parts or not is_weight(factors[1]):
        return None
    leading, k, *weight_axes, n = parts.groups()
    axes = leading.lstrip(".") + k + n
    if len(set(axes)) < len(axes) or set(weight_axes) != {k, n}:
        return None
    x, weight = factors
    # einsum would broadcast an axis of length 1.
    if not same_size(value(x).shape[-1], value(weight).shape[weight_axes.index(k)]):
        return None
    return Projection((node,), x, weight, weight_axes == [k, n])


def _without_transpose(projection: Projection) -> Projection:
    call = read(projection.weight)
    is_matrix = is_tensor(call.input) and value(call.input).dim() == 2
    if not (projection.transposed and is_matrix and call.name in ("t", "T", "mT")) or call.in_place:
        return projection
    # The view outlives a change of the weight's `.data`, or of the grad mode.
    if conditions.first_write([projection.weight, projection.result]):
        return projection
    return replace(projection, weight=call.input, transposed=False)


def _with_bias(projection: Projection) -> Projection:
    """Folds a `+ b` that follows at once into the projection."""
    matmul = projection.result
    if projection.bias is not None or len(matmul.users) != 1:
        return projection
    (addition,) = matmul.users
    call = read(addition)
    if call.name != "add" or call.kwargs.get("alpha", 1) != 1:
        return projection
    bias = call.other if call.input is matmul else call.input
    if (
        addition is matmul.next
        and is_tensor(bias)
        and bias.op in ("placeholder", "get_attr")
        and not (call.in_place and call.input is bias)
        and _fits_as_bias(bias, matmul)
        and value(bias).dtype == value(matmul).dtype
    ):
        return replace(projection, nodes=(matmul, addition), bias=bias)
    return projection


def _fits_as_bias(bias: Node, result: Node) -> bool:
    return conditions.same_shape(value(bias).shape, value(result).shape[-1:])
