"""A slot is a module's weight that can be quantized: a layer's, or one stack of some experts."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxweld.operands import Quantized
from fxweld.weights import experts, layers
from fxweld.weights.layers import QuantWeight


class Slot(NamedTuple):
    module: Any
    name: str = "weight"

    @property
    def is_stack(self) -> bool:
        return self.name != "weight"

    @property
    def parameter(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def matrices(self) -> Tensor:
        """The dense weight as [experts, N, K]. A layer counts as one expert."""
        if self.is_stack:
            return experts.matrices_of(self.module, self.name).detach()
        return layers.matrix_of(self.module).detach()[None]

    def holding(self, weight: Quantized, dtype: torch.dtype) -> QuantWeight:
        """Returns the module that will stand in this slot."""
        if self.is_stack:
            return experts.QuantStack(weight, self.module, self.name, dtype)
        return QuantWeight(weight, self.matrices.shape[2], dtype)


def slots_of(module: nn.Module) -> list[Slot]:
    if experts.is_experts(module):
        return [Slot(module, name) for name in experts.stack_names(module)]
    return [Slot(module)] if layers.is_linear(module) or layers.is_embedding(module) else []


def by_key(model: nn.Module) -> dict[str, Slot]:
    """Returns the model's slots by their keys in its state dict."""
    return {
        f"{path}.{slot.name}".lstrip("."): slot
        for path, module in model.named_modules(remove_duplicate=False)
        for slot in slots_of(module)
    }


def install(model: nn.Module, weights: Mapping[Slot, QuantWeight], activations: str | None) -> None:
    stacks: dict[nn.Module, dict[str, QuantWeight]] = defaultdict(dict)
    for slot, weight in weights.items():
        if slot.is_stack:
            stacks[slot.module][slot.name] = weight
    for module, own in stacks.items():
        experts.convert(module, own, activations)
    layers.install(model, {s.module: w for s, w in weights.items() if not s.is_stack}, activations)
