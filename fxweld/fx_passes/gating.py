"""Recognises the arithmetic between the projections of a gated MLP, however it is written.

Scalar steps that follow a projection fold into its ramp. What remains is expanded into a
polynomial in the two branches and in sigmoid, erf and tanh of them, so that operand order and
bracketing vanish, and is compared with each activation's own polynomial.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from fxweld.graph.calls import Call, carries, constant, is_plain_arithmetic, is_tensor, label, read
from fxweld.graph.conditions import Declined, require
from fxweld.ops.gated_mlp import Ramp

_RING, _FIRST, _SECOND, _SIGMOID, _ERF, _TANH, _EXP = sympy.ring("a b s e t x", sympy.RR)
_FUNCTIONS = {"sigmoid": _SIGMOID, "erf": _ERF, "tanh": _TANH, "exp": _EXP}
_MOST_FACTORS = 3
# Constants that are written to eight digits differ by less, and so does fp32's rounding.
_TOLERANCE = 1.2e-7
_UNKNOWN = "its gating is not SiLU or GELU of one projection, times the other"


class _Activation(NamedTuple):
    """activation(v) = v * (offset + (1 - offset) * function(slope * (v + cubic * v^3)))"""

    function: Any
    offset: float
    slope: float
    cubic: float = 0.0

    def inner(self, v: Any) -> Any:
        return (v + v**3 * self.cubic) * self.slope

    def outer(self, v: Any) -> Any:
        return v * (self.function * (1 - self.offset) + self.offset)


_ACTIVATIONS = {
    "silu": _Activation(_SIGMOID, 0.0, 1.0),
    "gelu": _Activation(_ERF, 0.5, math.sqrt(0.5)),
    "gelu_tanh": _Activation(_TANH, 0.5, math.sqrt(2 / math.pi), 0.044715),
}


class Gating(NamedTuple):
    gate: int  # which of the two branches is activated
    activation: str
    gate_ramp: Ramp
    up_ramp: Ramp


def recognise(branches: Sequence[Node], region: Collection[Node]) -> Gating:
    """`region` holds the nodes that lead from the two branches to the down projection's input."""
    for node in sorted(region):
        _require_harmless_write(node)
    ends, ramps = zip(*(_fold_ramp(branch, region) for branch in branches), strict=True)
    algebra = _Algebra(dict(zip(ends, (_FIRST, _SECOND), strict=True)))
    hidden = algebra.expand(max(region), region)

    for name, activation in _ACTIVATIONS.items():
        inner = algebra.arguments.get(activation.function, _RING.zero)
        for index, (gate, up) in enumerate([(_FIRST, _SECOND), (_SECOND, _FIRST)]):
            # hidden = factor * activation(stretch * gate) * up, if it is this activation at all
            stretch = _snapped(inner.coeff(gate) / activation.slope)
            if stretch and _close(inner, activation.inner(gate * stretch)):
                expected = activation.outer(gate * stretch) * up
                factor = _snapped(hidden.LC / expected.LC)
                if factor and _close(hidden, expected * factor):
                    gate_ramp, up_ramp = ramps[index], ramps[1 - index]
                    return Gating(index, name, gate_ramp.affine(stretch), up_ramp.affine(factor))
    raise Declined(_UNKNOWN)


def _require_harmless_write(node: Node) -> None:
    """An in-place step is its functional twin if nothing else can see what it overwrites."""
    call = read(node)
    target = call.input if call.in_place and not carries(call) else None
    while isinstance(target, Node):
        require(len(target.users) == 1, f"{label(node)} overwrites a value that is used again")
        target = read(target).input if carries(read(target)) else None


def _fold_ramp(node: Node, region: Collection[Node]) -> tuple[Node, Ramp]:
    ramp = Ramp()
    while len(node.users) == 1 and (user := next(iter(node.users))) in region:
        longer = _extend(ramp, node, read(user))
        if longer is None:
            break
        node, ramp = user, longer
    return node, ramp


def _extend(ramp: Ramp, node: Node, call: Call) -> Ramp | None:
    """The ramp followed by the call, if that is a scalar step."""
    leads = call.input is node
    if carries(call):
        return ramp if leads else None
    if call.name == "neg":
        return ramp.affine(-1)
    if call.name in ("clamp", "clamp_min", "clamp_max") and leads:
        low = call.argument(1, "min") if call.name != "clamp_max" else None
        high = call.argument(1 if call.name == "clamp_max" else 2, "max")
        low = -math.inf if low is None else constant(low)
        high = math.inf if high is None else constant(high)
        if low is None or high is None or not low <= high:
            return None
        return ramp.clamped(low, high)
    number = constant(call.other if leads else call.input)
    if number is None or not math.isfinite(number) or not is_plain_arithmetic(call):
        return None
    if call.name == "add":
        return ramp.affine(1, number)
    if call.name == "sub":
        return ramp.affine(1, -number) if leads else ramp.affine(-1, number)
    if number and (call.name == "mul" or (call.name == "div" and leads)):
        return ramp.affine(number if call.name == "mul" else 1 / number)
    return None


class _Algebra:
    def __init__(self, values: dict[Node, Any]) -> None:
        self.values = values
        self.arguments: dict[Any, Any] = {}  # what each function was applied to

    def expand(self, last: Node, region: Collection[Node]) -> Any:
        needed = {last}
        for node in sorted(region, reverse=True):
            if node in needed and node not in self.values:
                needed.update(node.all_input_nodes)
        for node in sorted(needed.intersection(region) - self.values.keys()):
            self.values[node] = self._step(node, read(node))
            factors = max(map(sum, self.values[node].monoms()), default=0)
            require(factors <= _MOST_FACTORS, _UNKNOWN)
        return self.values[last]

    def _operand(self, node: Node, argument: Any) -> Any:
        if isinstance(argument, Node) and argument in self.values:
            return self.values[argument]
        require(
            not is_tensor(argument),
            f"{label(node)} brings another tensor into its gating, as a norm or a mask does",
        )
        number = constant(argument)
        require(number is not None, f"{label(node)} takes a number that is known only at run time")
        require(math.isfinite(number or 0), _UNKNOWN)
        return _RING(number)

    def _apply(self, function: Any, argument: Any) -> Any:
        require(self.arguments.setdefault(function, argument) == argument, _UNKNOWN)
        return function

    def _activate(self, name: str, v: Any) -> Any:
        self._apply(_ACTIVATIONS[name].function, _ACTIVATIONS[name].inner(v))
        return _ACTIVATIONS[name].outer(v)

    def _reciprocal(self, v: Any) -> Any:
        if v == _EXP + 1:
            return self._apply(_SIGMOID, -self.arguments[_EXP])
        require(v and v.is_ground, _UNKNOWN)
        return _RING(1 / v.LC)

    def _step(self, node: Node, call: Call) -> Any:
        if call.name in ("add", "sub", "mul", "div", "pow") and is_plain_arithmetic(call):
            a, b = self._operand(node, call.input), self._operand(node, call.other)
            if call.name == "pow":
                require(b in (_RING(2), _RING(3)), _UNKNOWN)
                return a ** int(b.LC)
            if call.name in ("add", "sub"):
                return a + b if call.name == "add" else a - b
            return a * (b if call.name == "mul" else self._reciprocal(b))

        require(call.name != "dropout" or carries(call), "it has an active dropout")
        known = carries(call) or call.name in (*_FUNCTIONS, "silu", "gelu", "neg", "reciprocal")
        require(known, f"its gating uses {label(node)}, and only SiLU and GELU are fused")
        v = self._operand(node, call.input)
        if call.name in _FUNCTIONS:
            return self._apply(_FUNCTIONS[call.name], v)
        if call.name in ("silu", "gelu"):
            tanh = call.argument(1, "approximate") == "tanh"
            return self._activate("gelu_tanh" if tanh else call.name, v)
        if call.name == "reciprocal":
            return self._reciprocal(v)
        return -v if call.name == "neg" else v


def _snapped(number: Any) -> float:
    return 1.0 if math.isclose(number, 1, rel_tol=_TOLERANCE) else float(number)


def _close(a: Any, b: Any) -> bool:
    # A cubic term triples the error of the slope that it was derived from.
    return a.keys() == b.keys() and all(
        math.isclose(a[term], b[term], rel_tol=4 * _TOLERANCE) for term in a
    )
