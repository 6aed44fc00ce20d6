"""Says which weights `quantize` leaves dense without having been asked to."""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import nn

from fxweld.weights import experts, layers

# Below this share of a model's bytes, weights outside linear layers are not worth a warning.
_NOTABLE = 0.01
_NAMES_SHOWN = 3


def describe(
    model: nn.Module, left: Mapping[str, nn.Module], reasons: Mapping[nn.Module, str]
) -> str:
    """Returns a warning about the matrices of the modules in `left`, or "" if none is due.

    A step reads one row of an embedding table, so those are not counted.
    """
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    matrices, has_layer = set(), False
    for path, module in left.items():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        is_layer = isinstance(module, nn.Linear) or layers.is_conv1d(module)
        # A parametrized layer keeps its weight in a child.
        own = module.named_parameters(path, recurse=is_layer)
        for name, parameter in own:
            if nn.parameter.is_lazy(parameter) or parameter.dim() < 2 or parameter in matrices:
                continue
            kind = type(module).__name__
            reason = f"{kind} is a subclass of nn.Linear" if is_layer else f"a weight of {kind}"
            reason += ", which experts=True quantizes" * experts.is_experts(module)
            alike[re.sub(r"\d+", "", name), reasons.get(module, reason)].append(name)
            matrices.add(parameter)
            has_layer |= is_layer
    total = sum(each.nbytes for each in model.parameters() if not nn.parameter.is_lazy(each))
    share = sum(each.nbytes for each in matrices) / max(total, 1)
    if share < _NOTABLE and not has_layer:
        return ""
    lines = [f"\n  {_listed(names)}: {reason}" for (_, reason), names in alike.items()]
    return f"quantize leaves {share:.1%} of the model's bytes dense:{''.join(lines)}"


def _listed(names: list[str]) -> str:
    shown, more = ", ".join(names[:_NAMES_SHOWN]), len(names) - _NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown
