"""Quantized experts, in place of the stacked weights of transformers' mixtures of experts.

Those modules declare how their weights lie and how they gate, so that one forward serves them all.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxweld.operands import Quantized
from fxweld.ops import library, quant_grouped_linear, routing
from fxweld.weights.layers import QuantModule, QuantWeight, dense_class

_DECLARED = "has_gate", "has_bias", "is_transposed", "is_concatenated"
_PLAIN, _FUSED = (routing.dispatch, routing.combine), (routing.DISPATCH, routing.COMBINE)


class QuantStack(QuantWeight):
    """Stands for a weight [experts, N, K], or its transpose. Its codes have experts * N rows."""

    def __init__(self, weight: Quantized, owner: Any, name: str, dtype: torch.dtype) -> None:
        super().__init__(weight, matrices_of(owner, name).shape[2], dtype)
        self.shape, self.is_transposed = tuple(getattr(owner, name).shape), owner.is_transposed

    @property
    def in_features(self) -> int:
        return self.shape[1 if self.is_transposed else 2]

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        matrices = self.dequantize(dtype).unflatten(0, (self.shape[0], -1))
        return (matrices.mT if self.is_transposed else matrices).contiguous()


class QuantExperts(QuantModule):
    activations: str | None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first, last = stack_names(self)
        # The ops have no gradients.
        dispatch, combine = _PLAIN if torch.is_grad_enabled() else _FUSED
        sizes = top_k_index.shape[1], len(getattr(self, first))
        rows, offsets, ids, order = dispatch(hidden_states, top_k_index.flatten().long(), *sizes)
        y = self._project(first, rows, offsets)
        y = self._project(last, activate(self, y), offsets)
        if getattr(self, "has_post_expert_norm", False):
            y = getattr(self, "_apply_post_expert_norm")(y, ids)  # noqa: B009
        weights = top_k_weights if top_k_weights.dtype == y.dtype else top_k_weights.float()
        return combine(y, order, weights[..., None]).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, offsets: Tensor) -> Tensor:
        stack, bias = getattr(self, name), bias_of(self, name)
        x, bias = library.autocast(x.to(stack.dtype), None if bias is None else bias.flatten())
        return quant_grouped_linear.OP(x, *stack.parts, bias, self.activations, offsets)

    def __setattr__(self, name: str, value: Any) -> None:
        """Experts that are given a dense weight become dense."""
        super().__setattr__(name, value)
        if isinstance(value, nn.Parameter) and name in stack_names(self):
            self.__class__ = dense_class(self)
            for other, stack in list(self.named_children()):
                if isinstance(stack, QuantStack):
                    setattr(
                        self, other, nn.Parameter(stack.dense(value.dtype), requires_grad=False)
                    )

    def __reduce__(self) -> tuple[object, ...]:
        """pickle cannot find a class that was made at run time."""
        return _blank, (dense_class(self),), self.__getstate__()


def is_experts(module: nn.Module) -> bool:
    """Whether these are dense experts that transformers lets another forward compute."""
    if not (hasattr(type(module).forward, "__wrapped__") and vars(module).keys() >= {*_DECLARED}):
        return False
    stacks = (getattr(module, name, None) for name in stack_names(module))
    return all(isinstance(each, nn.Parameter) and each.dim() == 3 for each in stacks)


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def matrices_of(module: Any, name: str) -> Tensor:
    """Returns a dense stack as [experts, N, K]."""
    stack = getattr(module, name)
    return stack.mT if module.is_transposed else stack


def bias_of(module: Any, name: str) -> Tensor | None:
    return getattr(module, f"{name}_bias") if module.has_bias else None


def activate(module: Any, projected: Tensor) -> Tensor:
    return module._apply_gate(projected) if module.has_gate else module.act_fn(projected)


@functools.cache
def _quantized_class(kind: type) -> type:
    return type(f"Quant{kind.__name__}", (QuantExperts, kind), {})


def _blank(kind: type) -> nn.Module:
    return object.__new__(_quantized_class(kind))


def convert(module: Any, stacks: Mapping[str, QuantWeight], activations: str | None) -> None:
    """Converts the module where it stands, so that its hooks and its aliases remain."""
    for name, stack in stacks.items():
        delattr(module, name)
        setattr(module, name, stack.train(module.training))
    module.activations = activations
    module.__class__ = _quantized_class(dense_class(module))
