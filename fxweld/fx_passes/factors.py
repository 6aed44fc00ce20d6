"""Folds the numbers that multiply scores or logits into one scale and one soft cap.

A number that is known only at run time, such as a temperature, reaches the op in a tensor. A guard
on it would recompile at each new value, and folding it into an operand could overflow.
"""

from typing import NamedTuple

import torch
from torch.fx import Node

from fxweld.graph import editing
from fxweld.graph.calls import is_tensor, value
from fxweld.torch_private import known


class Factor(NamedTuple):
    number: float = 1.0
    steps: tuple[tuple[str, Node], ...] = ()  # "mul" or "div", by a run-time number

    def after(self, name: str, operand: float | Node) -> "Factor":
        """This factor, multiplied or divided by the operand."""
        if isinstance(operand, Node):
            return self._replace(steps=(*self.steps, (name, operand)))
        return self._replace(number=self.number * (operand if name == "mul" else 1 / operand))

    def add_tensor(self, like: Node) -> Node:
        product = editing.add_call("new_full", like, (), self.number, dtype=torch.float32)
        for name, operand in self.steps:
            if is_tensor(operand):
                operand = editing.cast(editing.add_call("reshape", operand, ()), torch.float32)
            product = editing.add_call(name, product, operand)
        return product


def is_one_number(operand: Node) -> bool:
    return not is_tensor(operand) or known(value(operand).numel() == 1)


def add_scale_and_cap(
    scale: Factor, cap: Factor | None, like: Node
) -> tuple[float | Node, float | Node | None]:
    """Two floats, or for an op's `Tensor` overload, two tensors on the device of `like`."""
    if scale.steps or (cap and cap.steps):
        return scale.add_tensor(like), cap and cap.add_tensor(like)
    return scale.number, cap and cap.number
