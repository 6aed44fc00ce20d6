"""What quantized layers must know of PEFT's wrappers. PEFT itself is never imported.

LoRA needs nothing from here to attach: a quantized layer is an instance of its dense class.
"""

import functools
from collections.abc import Callable

from torch import nn

# PEFT trains whole copies of some modules, and keeps them in a ModuleDict of this name.
_COPIES = "modules_to_save"
_MARK = "_fxweld_holds_copies"


def trained_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that belong to adapters."""
    trained: set[nn.Module] = set()
    for module in model.modules():
        names = getattr(type(module), "adapter_layer_names", ())
        if hasattr(type(module), "peft_config"):
            names = ["prompt_encoder"]
        for name, child in module.named_children():
            if name in names:
                trained.update(child.modules())
    return trained


def needing_dense_weights(model: nn.Module) -> dict[nn.Module, str]:
    """The layers whose adapters could not work over quantized weights, with the reason."""
    reasons = {}
    for wrapper in model.modules():
        if (layer := dict(wrapper.named_children()).get("base_layer")) is None:
            continue
        if any(vars(wrapper).get("use_dora", {}).values()):
            reasons[layer] = "DoRA needs the dense weight"
        elif vars(wrapper).get("merged_adapters"):
            reasons[layer] = "its merged adapter could not be taken out again"
    return reasons


def is_wrapped(prefix: str) -> bool:
    """Whether the layer with this prefix in a state dict is one that an adapter wraps."""
    return f".{prefix}".endswith(".base_layer.")


def convert_future_copies(model: nn.Module, convert: Callable[[nn.Module], None]) -> None:
    """Has `convert` called on each copy that PEFT makes for `modules_to_save` from now on.

    A copy of a quantized layer has no parameter, so it would silently not be trained.
    """
    _watch_registrations(convert)
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == _COPIES:
            vars(module)[_MARK] = True


@functools.cache
def _watch_registrations(convert: Callable[[nn.Module], None]) -> None:
    """PEFT calls nothing of a layer's own as it copies it, so only torch's hook sees that."""

    def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(child, nn.ModuleDict) and name == _COPIES:
            vars(child)[_MARK] = True
        elif child is not None and _MARK in vars(parent):
            convert(child)

    nn.modules.module.register_module_module_registration_hook(on_registration)
