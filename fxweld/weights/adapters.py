"""Lets quantized layers work with PEFT's wrappers. PEFT itself is never imported.

LoRA needs nothing from here to attach: a quantized layer is an instance of its dense class.
"""

import functools
import sys
from collections.abc import Callable

import torch
from torch import nn

from fxweld.weights import owners

# PEFT trains whole copies of some modules, and keeps them in a ModuleDict of this name.
_COPIES = "modules_to_save"
_MARK = "_fxweld_holds_copies"


def trained_modules(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that belong to adapters."""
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
    """Returns the layers whose adapters cannot work over quantized weights, with the reason."""
    reasons = {}
    for wrapper in model.modules():
        if (layer := dict(wrapper.named_children()).get("base_layer")) is None:
            continue
        if any(vars(wrapper).get("use_dora", {}).values()):
            reasons[layer] = "DoRA needs the dense weight"
        elif vars(wrapper).get("merged_adapters"):
            reasons[layer] = "its merged adapter could not be taken out again"
        elif _adapts_weight_parameter(wrapper):
            reasons |= dict.fromkeys(layer.modules(), "target_parameters needs the dense weight")
    return reasons


def _adapts_weight_parameter(wrapper: nn.Module) -> bool:
    return vars(wrapper).get("parameter_name") == "weight"


def is_matching_parameters() -> bool:
    """Whether the caller was called by PEFT's search for `target_parameters`.

    That search would pass over a quantized weight in silence, and it has no hook. Any other code
    that lists parameters expects true ones, so only the stack can tell the two apart.
    """
    if torch.compiler.is_compiling():
        return False
    return sys._getframe(2).f_code.co_name == "_inject_parameters"


def mark_copies(model: nn.Module) -> None:
    """Marks the containers of copies that PEFT made before `watch_registrations` was called."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == _COPIES:
            vars(module)[_MARK] = True


@functools.cache
def watch_registrations(make_dense: Callable[[nn.Module], None]) -> None:
    """From now on, calls `make_dense` on each module of which PEFT needs a true parameter.

    PEFT calls no method of a layer as it wraps or copies it, so only torch's hook can see that.
    """

    def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None:
            return
        if isinstance(child, nn.ModuleDict) and name == _COPIES:
            vars(child)[_MARK] = True
        elif _MARK in vars(parent) or (name == "base_layer" and _adapts_weight_parameter(parent)):
            make_dense(child)
        elif name == "prompt_encoder" and hasattr(type(parent), "peft_config"):
            # Prompt learning looks for the embedding among the parameters.
            if (table := owners.vocabulary_layer(parent, "input")) is not None:
                make_dense(table)
        elif owners.is_unadjusted(child):
            owners.adjust(child)

    nn.modules.module.register_module_module_registration_hook(on_registration)
