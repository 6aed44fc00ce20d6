"""`quantize`: rounds a model's weights to the nearest code, with no calibration data."""

import fnmatch
import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from fxweld.formats import FORMATS
from fxweld.formats.encodings import ENCODINGS, SCHEMES
from fxweld.formats.quantized import BY_CHANNEL, GROUPS, check_rounding
from fxweld.operands import Quantized
from fxweld.weights import adapters, layers, left_dense
from fxweld.weights.prepack import obstacle_of, unwrapped


def quantize(
    model: nn.Module,
    scheme: str,
    *,
    group_size: int | None = 128,
    activations: str | None = "auto",
    skip: Iterable[str] = (),
) -> dict[str, int | None]:
    """Quantizes the linear layers in place, and returns each one's group size by its name.

    It warns of the layers that it must leave dense, and of other large weights that it leaves.

    Args:
        scheme: a scheme of formats/encodings.py, such as "int4", "int8" or "fp8".
        group_size: the largest group: 32, 64 or 128. None gives each output channel one scale.
        activations: "int8" or "fp8" allows their rounding, and None forbids it. "auto" is "int8"
            for integer weights on a CPU, and None elsewhere.
        skip: patterns of the names of layers to leave, such as "lm_head".
    """
    model = unwrapped(model)
    if scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {list(SCHEMES)}, not {scheme!r}.")
    if group_size not in (*GROUPS, None):
        raise ValueError(f"group_size must be one of {[*GROUPS, None]}, not {group_size!r}.")
    modules, kept = _candidates(model, skip), adapters.needing_dense_weights(model)
    convertible = {name: module for name, module in modules.items() if module not in kept}
    chosen = {name: module for name, module in convertible.items() if layers.is_linear(module)}
    if not chosen:
        left = left_dense.describe(model, modules, kept)
        raise ValueError(f"The model has no dense nn.Linear to quantize. {left}".rstrip())
    tied = {id(layer.weight) for layer in chosen.values() if not layers.is_conv1d(layer)}
    chosen |= {
        name: module
        for name, module in convertible.items()
        if layers.is_embedding(module) and id(module.weight) in tied
    }
    for name, layer in chosen.items():
        if obstacle := _obstacle(layer):
            raise ValueError(f"Cannot quantize {name or 'the layer'}: {obstacle}.")
    encoding = SCHEMES[scheme]
    if activations == "auto":
        on_cpu = all(layer.weight.device.type == "cpu" for layer in chosen.values())
        activations = "int8" if on_cpu and "int8" in ENCODINGS[encoding].activations else None
    check_rounding(activations, encoding)

    # Everything is made before anything is changed.
    made: dict[tuple[int, bool], layers.QuantWeight] = {}
    weights = {}
    for layer in chosen.values():
        key = id(layer.weight), layers.is_conv1d(layer)
        if key not in made:
            matrix = layers.matrix_of(layer).detach()
            in_features = matrix.shape[1]
            rounded = FORMATS[encoding].pack(matrix, _group_for(in_features, group_size))
            assert isinstance(rounded, Quantized)
            made[key] = layers.QuantWeight(rounded, in_features, matrix.dtype)
        weights[layer] = made[key]
    others = {name: module for name, module in modules.items() if name not in chosen}
    if left := left_dense.describe(model, others, kept):
        warnings.warn(left, stacklevel=2)
    layers.install(model, weights, activations)
    return {name: weights[layer].group or None for name, layer in chosen.items()}


def _candidates(model: nn.Module, patterns: Iterable[str]) -> dict[str, Any]:
    """PEFT's adapters are small, and there to be trained: they are always skipped."""
    modules, skipped = dict(model.named_modules()), adapters.trained_modules(model)
    for pattern in (patterns,) if isinstance(patterns, str) else patterns:
        names = fnmatch.filter(modules, pattern)
        if not names:
            raise ValueError(f"No module of the model matches {pattern!r} in skip.")
        skipped |= {inner for name in names for inner in modules[name].modules()}
    return {name: module for name, module in modules.items() if module not in skipped}


def _obstacle(layer: Any) -> str | None:
    weight = layer.weight
    if "forward" in vars(layer):
        return "its forward was replaced, as a device_map over several devices does"
    if obstacle := obstacle_of(weight):
        return obstacle
    if not weight.numel():
        return "its weight is empty"
    if not all(bound.isfinite() for bound in weight.detach().aminmax()):
        return "its weight is not finite"
    return None


def _group_for(in_features: int, most: int | None) -> int:
    """Returns the largest group that divides K. If none does, the last group is ragged."""
    if most is None:
        return BY_CHANNEL
    return max((g for g in GROUPS if g <= most and in_features % g == 0), default=GROUPS[0])
