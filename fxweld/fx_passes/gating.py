"""Recognises the arithmetic between the projections of a gated MLP, however it is written.

Scalar steps that follow a projection fold into its `AffineClamp`. What remains is expanded into a
polynomial in the two branches and in functions of them, such as sigmoid, so that operand order and
bracketing vanish, and is compared with each activation's own polynomial.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import sympy
from sympy.polys.rings import PolyElement
from torch.fx import Node

from fxweld.activations import ACTIVATIONS, Activation
from fxweld.graph.calls import (
    Call,
    constant,
    is_plain_arithmetic,
    is_tensor,
    label,
    preserves_values,
    read,
)
from fxweld.graph.conditions import Declined, require
from fxweld.operands import AffineClamp, Gating

_FUNCTION_NAMES = list(dict.fromkeys([*(each.function for each in ACTIVATIONS.values()), "exp"]))
_RING, _FIRST, _SECOND, *_SYMBOLS = sympy.ring(["first", "second", *_FUNCTION_NAMES], sympy.RR)
_FUNCTIONS = dict(zip(_FUNCTION_NAMES, _SYMBOLS, strict=True))
_MOST_FACTORS = 3
# Constants move between the branches. One that is no larger leaves fp32 most of its range.
_LARGEST = 2.0**30
# Constants that are written to eight digits differ by less, and so does fp32's rounding.
_TOLERANCE = 1.2e-7
*_OTHERS, _LAST = dict.fromkeys(each.label for each in ACTIVATIONS.values())
_UNKNOWN = f"its gating is not {', '.join(_OTHERS)} or {_LAST} of one projection, times the other"


class Found(NamedTuple):
    gate: int  # which of the two branches is activated
    gating: Gating


def _argument(activation: Activation, v: PolyElement) -> PolyElement:
    """What the activation applies its function to."""
    return (v + v**3 * activation.cubic) * activation.slope


def recognise(branches: Sequence[Node], region: Collection[Node]) -> Found:
    """`region` holds the nodes that lead from the two branches to the down projection's input."""
    for node in sorted(region):
        _require_harmless_write(node)
    ends, folded = zip(*(_fold_scalar_steps(branch, region) for branch in branches), strict=True)
    algebra = _Algebra(dict(zip(ends, (_FIRST, _SECOND), strict=True)))
    hidden = algebra.expand(max(region), region)

    for name, activation in ACTIVATIONS.items():
        for index, (gate, up) in enumerate([(_FIRST, _SECOND), (_SECOND, _FIRST)]):
            function = _FUNCTIONS[activation.function]
            inner = algebra.arguments.get(function, _RING.zero)
            if activation.function == "relu" and not inner and folded[index].low >= 0:
                function = inner = gate  # A branch that is clamped at zero is its own ReLU.
            # hidden = factor * activation(scale * gate) * up, if it is this activation at all
            scale = _snapped(inner.coeff(gate) / activation.slope)
            if not (scale and _close(inner, _argument(activation, gate * scale))):
                continue
            for activated in activation.polynomials(gate * scale, function):
                factor = _snapped(hidden.LC / (activated * up).LC)
                if factor and _close(hidden, activated * up * factor):
                    both = folded[index].affine(scale), folded[1 - index].affine(factor)
                    require(
                        all(1 / _LARGEST <= abs(each.scale) <= _LARGEST for each in both),
                        "its constants are too large or too small to be moved within fp32's range",
                    )
                    clamps = (None if each == AffineClamp() else list(each) for each in both)
                    return Found(index, Gating(name, *clamps))
    calls = [label(node) for node in sorted(region) if read(node).name in _FUNCTIONS]
    raise Declined(f"{_UNKNOWN}; it uses {calls[0]}" if calls else _UNKNOWN)


def _require_harmless_write(node: Node) -> None:
    """An in-place step equals the functional one if nothing else can see what it overwrites."""
    call = read(node)
    target = call.input if call.in_place and not preserves_values(call) else None
    while isinstance(target, Node):
        require(len(target.users) == 1, f"{label(node)} overwrites a value that is used again")
        target = read(target).input if preserves_values(read(target)) else None


def _fold_scalar_steps(node: Node, region: Collection[Node]) -> tuple[Node, AffineClamp]:
    clamp = AffineClamp()
    while len(node.users) == 1 and (user := next(iter(node.users))) in region:
        longer = _extend(clamp, node, read(user))
        if longer is None:
            break
        node, clamp = user, longer
    return node, clamp


def _extend(clamp: AffineClamp, node: Node, call: Call) -> AffineClamp | None:
    """Returns the clamp with the call appended, if that is a scalar step."""
    leads = call.input is node
    if preserves_values(call):
        return clamp if leads else None
    if call.name == "neg":
        return clamp.affine(-1)
    if call.name in ("clamp", "clamp_min", "clamp_max") and leads:
        low = call.argument(1, "min") if call.name != "clamp_max" else None
        high = call.argument(1 if call.name == "clamp_max" else 2, "max")
        low = -math.inf if low is None else constant(low)
        high = math.inf if high is None else constant(high)
        if low is None or high is None or not low <= high:
            return None
        return clamp.clamped(low, high)
    number = constant(call.other if leads else call.input)
    if number is None or not math.isfinite(number) or not is_plain_arithmetic(call):
        return None
    if call.name == "add":
        return clamp.affine(1, number)
    if call.name == "sub":
        return clamp.affine(1, -number) if leads else clamp.affine(-1, number)
    if number and (call.name == "mul" or (call.name == "div" and leads)):
        return clamp.affine(number if call.name == "mul" else 1 / number)
    return None


class _Algebra:
    def __init__(self, values: dict[Node, PolyElement]) -> None:
        self.values = values
        self.arguments: dict[PolyElement, PolyElement] = {}  # what each function was applied to

    def expand(self, last: Node, region: Collection[Node]) -> PolyElement:
        needed = {last}
        for node in sorted(region, reverse=True):
            if node in needed and node not in self.values:
                needed.update(node.all_input_nodes)
        for node in sorted(needed.intersection(region) - self.values.keys()):
            self.values[node] = self._step(node, read(node))
            factors = max(map(sum, self.values[node].monoms()), default=0)
            require(factors <= _MOST_FACTORS, _UNKNOWN)
        return self.values[last]

    def _operand(self, node: Node, argument: object) -> PolyElement:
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

    def _apply(self, function: PolyElement, argument: PolyElement) -> PolyElement:
        require(self.arguments.setdefault(function, argument) == argument, _UNKNOWN)
        return function

    def _activate(self, name: str, v: PolyElement) -> PolyElement:
        activation = ACTIVATIONS[name]
        function = self._apply(_FUNCTIONS[activation.function], _argument(activation, v))
        return activation.polynomials(v, function)[0]

    def _reciprocal(self, v: PolyElement) -> PolyElement:
        if v == _FUNCTIONS["exp"] + 1:
            return self._apply(_FUNCTIONS["sigmoid"], -self.arguments[_FUNCTIONS["exp"]])
        require(v and v.is_ground, _UNKNOWN)
        return _RING(1 / v.LC)

    def _step(self, node: Node, call: Call) -> PolyElement:
        if call.name in ("add", "sub", "mul", "div", "pow") and is_plain_arithmetic(call):
            a, b = self._operand(node, call.input), self._operand(node, call.other)
            if call.name == "pow":
                require(b in (_RING(2), _RING(3)), _UNKNOWN)
                return a ** int(b.LC)
            if call.name in ("add", "sub"):
                return a + b if call.name == "add" else a - b
            return a * (b if call.name == "mul" else self._reciprocal(b))

        require(call.name != "dropout" or preserves_values(call), "it has an active dropout")
        names = *_FUNCTIONS, *ACTIVATIONS, "neg", "reciprocal", "square"
        require(
            preserves_values(call) or call.name in names,
            f"its gating uses {label(node)}, and only {', '.join(_OTHERS)} and {_LAST} are fused",
        )
        v = self._operand(node, call.input)
        if call.name in _FUNCTIONS:
            return self._apply(_FUNCTIONS[call.name], v)
        if call.name in ACTIVATIONS:
            tanh = call.argument(1, "approximate") == "tanh"
            return self._activate("gelu_tanh" if tanh else call.name, v)
        if call.name == "reciprocal":
            return self._reciprocal(v)
        return -v if call.name == "neg" else v * v if call.name == "square" else v


def _snapped(number: float) -> float:
    return 1.0 if math.isclose(number, 1, rel_tol=_TOLERANCE) else float(number)


def _close(a: PolyElement, b: PolyElement) -> bool:
    # A cubic term triples the error of the slope that it was derived from.
    return a.keys() == b.keys() and all(
        math.isclose(a[term], b[term], rel_tol=4 * _TOLERANCE) for term in a
    )
