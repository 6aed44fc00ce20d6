"""Finds how a model differs from the one that `load` would build from its config."""

import inspect
import re
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from fxweld import torch_private
from fxweld.weights import layers

# Attributes that do not change the logits of a model in eval mode, or that its shapes show.
_HARMLESS = re.compile(
    r"^_|training|checkpointing|drop|cache|vocab|(^|_)max_|_idx$|_ids?$|^padding_index$"
    r"|^(in|out)_features$|^num_(embeddings|labels)$|^tie_word_embeddings$"
)


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """By the names that they would have without torch's wrappers. A wrapper's child replaces it."""
    named = model.named_modules(remove_duplicate=False)
    return {torch_private.without_wrappers(name): module for name, module in named}


def module_differences(own: Mapping[str, nn.Module], built: nn.Module) -> Iterator[tuple[str, str]]:
    """Each module or setting that differs, by its name, and how."""
    theirs = modules_of(built)
    for name, module in own.items():
        kind = layers.dense_class(module)
        if name not in theirs:
            yield name, "its config describes no such module"
        elif isinstance(module, layers.QuantLinear) and layers.is_linear(theirs[name]):
            continue
        elif not _behaves_as(kind, type(theirs[name])):
            loaded = _full_name(type(theirs[name]))
            yield name, f"it is a {_full_name(kind)}, and would load as a {loaded}"
        elif not isinstance(module, nn.Dropout):
            yield from _setting_differences(name, module, theirs[name])
    for name in theirs:
        if name not in own:
            yield name, "it is missing, and its config describes it"


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _behaves_as(kind: type, base: type) -> bool:
    """A subclass does, if it overrides no method."""
    # torch makes a class anew for each layer that it parametrizes.
    if _full_name(kind) == _full_name(base):
        return True
    added = [each for each in kind.__mro__ if each not in base.__mro__]
    overridden = {
        name
        for each in added
        for name in vars(each)
        if name == "__call__" or not name.startswith("__")
        if inspect.isfunction(getattr(base, name, None))
    }
    return issubclass(kind, base) and not overridden


def _setting_differences(path: str, own: nn.Module, built: nn.Module) -> Iterator[tuple[str, str]]:
    """The numbers and flags that a module took from the config, such as a norm's epsilon."""
    for name, expected in vars(built).items():
        if isinstance(expected, int | float) and not _HARMLESS.search(name):
            found = vars(own).get(name, expected)
            if isinstance(found, int | float | None) and found != expected:
                yield f"{path}.{name}".lstrip("."), f"it is {found}, and would load as {expected}"


def tensor_differences(
    shapes: Mapping[str, tuple[int, ...]], built: Mapping[str, Tensor]
) -> Iterator[tuple[str, str]]:
    for name, shape in shapes.items():
        if name not in built:
            yield name, "its config describes no such tensor"
        elif shape != built[name].shape:
            yield (
                name,
                f"it has shape {list(shape)}, and its config gives {list(built[name].shape)}",
            )
    for name in built:
        if name not in shapes:
            yield name, "it is missing, and its config describes it"
