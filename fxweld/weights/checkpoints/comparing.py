"""Finds how a model differs from the one that `load` would build from its config."""

import inspect
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from fxweld import torch_private
from fxweld.weights import layers

# Attributes that do not change the logits of a model in eval mode, or that its shapes show.
_HARMLESS = re.compile(
    r"^_|training|checkpointing|drop|cache|vocab|(^|_)max_|_idx$|_ids?$|^padding_index$"
    r"|^(in|out)_features$|^num_(embeddings|labels)$|^tie_word_embeddings$"
)


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules by their names without torch's wrappers, whose children replace them."""
    named = model.named_modules(remove_duplicate=False)
    return {torch_private.without_wrappers(name): module for name, module in named}


def module_differences(own: Mapping[str, nn.Module], built: nn.Module) -> Iterator[tuple[str, str]]:
    """Yields the name of each module or setting that differs, and how it differs."""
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
    """A subclass behaves as its base if it overrides no method."""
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
    """Compares the numbers and flags that a module took from the config, such as an epsilon."""
    for name, expected in vars(built).items():
        if isinstance(expected, int | float) and not _HARMLESS.search(name):
            found = vars(own).get(name, expected)
            if isinstance(found, int | float | None) and found != expected:
                yield f"{path}.{name}".lstrip("."), f"it is {found}, and would load as {expected}"


def rope_differences(own: Mapping[str, nn.Module], built: nn.Module) -> Iterator[tuple[str, str]]:
    """Finds RoPE that an edited config no longer describes. No file stores its frequencies."""
    theirs = modules_of(built)
    for path, module in theirs.items():
        names = [name for name, _ in module.named_buffers(recurse=False) if "inv_freq" in name]
        if not names or list(module.parameters()):
            continue
        kind, loaded = (getattr(each, "rope_type", None) for each in (own[path], module))
        if kind != loaded:
            yield f"{path}.rope_type", f"it is {kind!r}, and would load as {loaded!r}"
        # The innermost model fills these buffers as it loads.
        outer = (each for name, each in theirs.items() if not name or path.startswith(f"{name}."))
        fill = [method for each in outer if (method := getattr(each, "_init_weights", None))][-1]
        for name in names:
            setattr(module, name, torch.full_like(module.get_buffer(name), torch.nan, device="cpu"))
        fill(module)
        # Dynamic RoPE changes its frequencies as it runs, and keeps the original ones beside them.
        for name in [name for name in names if "original" in name] or names:
            found, expected = getattr(own[path], name), module.get_buffer(name)
            if not (found.is_meta or expected.isnan().any() or _is_rounded(found, expected)):
                yield f"{path}.{name}", "its config's rope_parameters give other frequencies"


def _is_rounded(found: Tensor, exact: Tensor) -> bool:
    """Whether they differ by no more than a cast of the model to 16 bits would explain."""
    found, exact = found.cpu().float(), exact.float()
    narrow = (
        dtype for dtype in (torch.bfloat16, torch.float16) if found.equal(found.to(dtype).float())
    )
    info = torch.finfo(next(narrow, torch.float32))
    rtol, atol = max(info.eps, 1e-5), max(info.tiny * info.eps, 1e-12)
    return found.shape == exact.shape and found.allclose(exact, rtol, atol)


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
