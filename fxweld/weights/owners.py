"""Adjusts the transformers models that own quantized layers."""

import re
import weakref
from typing import Any, NoReturn

from torch import nn

from fxweld.weights.reading import ReadsAsTensor


def adjust(model: nn.Module) -> None:
    for owner in model.modules():
        # Not PEFT's wrappers, which save their adapters alone.
        if hasattr(type(owner), "config_class") and (names := _quantized_weights(owner)):
            vars(owner)["save_pretrained"] = _SaveAdapterOnly(owner)
            _forget_ties(owner, names)


def _quantized_weights(owner: nn.Module) -> list[str]:
    """By every name that reaches one, through a wrapper too."""
    return [
        f"{name}.weight"
        for name, module in owner.named_modules(remove_duplicate=False)
        if isinstance(getattr(module, "weight", None), ReadsAsTensor)
    ]


def _forget_ties(owner: nn.Module, names: list[str]) -> None:
    """`tie_weights` takes only parameters. Quantized layers that are tied share a module."""
    for table in ("_tied_weights_keys", "all_tied_weights_keys"):
        if ties := getattr(owner, table, None):
            vars(owner)[table] = {
                target: source
                for target, source in ties.items()
                if not any(re.match(f"{target}|{source}", name) for name in names)
            }


def refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("Nothing could open what this would write: use fxweld.save(model, folder).")


class _SaveAdapterOnly:
    """Stands for `save_pretrained`, which after `add_adapter` writes nothing but the adapter."""

    def __init__(self, owner: nn.Module) -> None:
        # A cycle would keep the weights in memory after the model is dropped.
        self.owner = weakref.ref(owner)

    def __call__(self, *args: object, **kwargs: object) -> None:
        owner: Any = self.owner()
        if not getattr(owner, "_hf_peft_config_loaded", False):
            refuse_to_save()
        type(owner).save_pretrained(owner, *args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[nn.Module | None]]:
        return type(self), (self.owner(),)
