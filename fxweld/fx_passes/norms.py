"""Recognises RMSNorm and LayerNorm over the last axis, built in or written out.

    v = x - mean(x), or x
    y = v * rsqrt(mean(v ** 2) + eps) * weight + bias

The weight may be `1 + w`, as Gemma's is. It and the bias may be absent, and casts may lie anywhere.
"""

from dataclasses import dataclass

import torch
from torch.fx import Node

from fxweld.graph import conditions
from fxweld.graph.calls import constant, is_tensor, read, setting, value
from fxweld.graph.spellings import Reader
from fxweld.operands import Norm


@dataclass(frozen=True)
class Found:
    source: Node
    norm: Norm[Node]
    nodes: set[Node]  # from the source to the result
    scalars: list[Node]  # the node that reads a symbolic eps, which the op does not need


def find(result: Node, may_train: bool = False) -> Found | None:
    """Returns the norm that ends here, if it keeps x's dtype and its intermediates are private."""
    if (
        not is_tensor(result)
        or not value(result).dim()
        or (value(result).requires_grad and not may_train)
    ):
        return None
    reader = _NormReader(value(result))
    found = reader.built_in(result) or reader.written_out(result)
    if found is None:
        return None
    source, norm = found
    operands = [each for each in (source, norm.weight, norm.bias) if each is not None]
    nodes = reader.nodes_between(operands, result)
    holds = (
        all(value(each).dtype == value(result).dtype for each in operands)
        and conditions.same_shape(value(source).shape, value(result).shape)
        and not any(map(_is_widened_for_range, nodes))
        and reader.are_precise([*operands, *nodes])
        and all(user in nodes for node in nodes - {result} for user in node.users)
    )
    if not holds or (eps := setting(norm.eps)) is None:
        return None
    given: object = norm.eps
    scalars = [given] if isinstance(given, Node) and read(given).name == "item" else []
    return Found(source, norm._replace(eps=eps), nodes, scalars)


def _is_widened_for_range(node: Node) -> bool:
    """The kernels sum squares in fp32, where they can overflow though in fp64 they do not."""
    return is_tensor(node) and value(node).dtype == torch.float64


class _NormReader(Reader):
    def built_in(self, result: Node) -> tuple[Node, Norm[Node]] | None:
        call = read(self.uncast(result))
        if call.name not in ("rms_norm", "layer_norm"):
            return None
        centered = call.name == "layer_norm"
        shape = call.argument(1, "normalized_shape")
        given = call.argument(2, "weight"), call.argument(3, "bias") if centered else None
        weight, bias = (each and self.source(each) for each in given)
        # For a 16-bit type, rms_norm's default differs between versions of torch.
        is_wide = value(self.uncast(result)).dtype == torch.float32
        default = 1e-5 if centered else torch.finfo(torch.float32).eps if is_wide else None
        eps = call.argument(3 + centered, "eps")
        eps = default if eps is None else eps
        if eps is None or not isinstance(shape, list | tuple) or len(shape) != 1:
            return None
        norm = Norm(eps, centered, 0.0, weight, bias)
        return self.source(call.input), norm

    def written_out(self, result: Node) -> tuple[Node, Norm[Node]] | None:
        for scaled, bias in [*self.operands(result, "add"), (result, None)]:
            if bias is not None and not self._is_vector(bias):
                continue
            for normalized, weight in [*self.operands(scaled, "mul"), (scaled, None)]:
                if (weight is None or self._is_vector(weight)) and (
                    found := self._normalization(normalized)
                ):
                    offset, weight = self._offset_and_weight(weight)
                    bias = bias and self.source(bias)
                    return found[0], found[1]._replace(offset=offset, weight=weight, bias=bias)
        return None

    def _is_vector(self, node: object) -> bool:
        return is_tensor(node) and conditions.same_shape(value(node).shape, self.like.shape[-1:])

    def _offset_and_weight(self, node: Node | None) -> tuple[float, Node | None]:
        for weight, offset in self.operands(node, "add"):
            if (number := constant(offset)) is not None:
                return number, self.source(weight)
        return 0.0, node and self.source(node)

    def _normalization(self, node: object) -> tuple[Node, Norm[Node]] | None:
        ways = [(v, self._root(r, "rsqrt", -0.5)) for v, r in self.operands(node, "mul")]
        ways += [(v, self._root(r, "sqrt", 0.5)) for v, r in self.operands(node, "div")]
        for v, radicand in ways:
            for mean, eps in self.operands(radicand, "add"):
                squared = self._squared(self._averaged(mean))
                if (
                    squared
                    and is_tensor(v)
                    and (core := self._uncentered(v)) == self._uncentered(squared)
                ):
                    return core[0], Norm(eps, centered=core[1])
        return None

    def _uncentered(self, v: Node) -> tuple[Node, bool]:
        """Returns x, and whether v is x minus its mean."""
        for x, mean in self.operands(v, "sub"):
            averaged = self._averaged(mean)
            if averaged and self.source(averaged) is self.source(x):
                return self.source(x), True
        return self.source(v), False

    def _root(self, node: object, name: str, exponent: float) -> Node | None:
        call = self.call(node)
        is_power = call.name == "pow" and constant(call.other) == exponent
        return call.input if call.name == name or is_power else None

    def _averaged(self, node: object) -> Node | None:
        call = self.call(node)
        if call.name != "mean" or call.argument(2, "keepdim") is not True:
            return None
        axis = call.argument(1, "dim")
        axes = list(axis) if isinstance(axis, list | tuple) else [axis]
        return call.input if axes in ([-1], [value(call.input).dim() - 1]) else None

    def _squared(self, node: object) -> Node | None:
        for a, b in self.operands(node, "mul"):
            if is_tensor(a) and is_tensor(b) and self.source(a) is self.source(b):
                return a
        return self._root(node, "square", 2)
