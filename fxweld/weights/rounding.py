"""`quantize`: rounds a model's weights to the nearest code, with no calibration data."""

import fnmatch
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fxweld.formats import quantized
from fxweld.formats.quantized import BY_CHANNEL, GROUPS, Quantized
from fxweld.ops import quant_linear
from fxweld.weights import adapters, layers, left_dense
from fxweld.weights.prepack import obstacle_of, unwrapped

SCHEMES = {"int4": "uint4", "int8": "uint8", "fp8": "fp8"}
# Weights that are widened at once.
_CHUNK = 1 << 20
# Shares of a group's range that are tried with 4 bits: clipping a few weights refines the rest.
_RANGES = (1.0, 0.95, 0.9, 0.85)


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
        scheme: "int4", "int8" or "fp8".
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
    if activations == "auto":
        on_cpu = all(layer.weight.device.type == "cpu" for layer in chosen.values())
        activations = "int8" if on_cpu and scheme != "fp8" else None
    quant_linear.check_rounding(activations, SCHEMES[scheme])

    # Everything is made before anything is changed.
    made: dict[tuple[int, bool], layers.QuantWeight] = {}
    weights = {}
    for layer in chosen.values():
        key = id(layer.weight), layers.is_conv1d(layer)
        if key not in made:
            matrix = layers.matrix_of(layer).detach()
            depth = matrix.shape[1]
            rounded = round_weight(matrix, SCHEMES[scheme], _group_for(depth, group_size))
            made[key] = layers.QuantWeight(rounded, depth, matrix.dtype)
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


def _group_for(depth: int, most: int | None) -> int:
    """The largest that divides the depth. If none does, the last group is ragged."""
    if most is None:
        return BY_CHANNEL
    return max((g for g in GROUPS if g <= most and depth % g == 0), default=GROUPS[0])


def round_weight(weight: Tensor, encoding: str, group: int) -> Quantized:
    """4-bit codes get zero points. 8-bit ones are symmetric."""
    rows = max(_CHUNK // weight.shape[1], 1)
    codes, scales, zeros = zip(
        *(_round_rows(chunk, encoding, group) for chunk in weight.split(rows)), strict=True
    )
    zero_points = torch.cat(zeros) if encoding == "uint4" else None
    return Quantized(torch.cat(codes), torch.cat(scales), zero_points, None, encoding, group)


def _round_rows(weight: Tensor, encoding: str, group: int) -> tuple[Tensor, Tensor, Any]:
    depth = weight.shape[1]
    group = group or depth
    values = nn.functional.pad(weight.float(), (0, -depth % group)).contiguous()
    values = values.unflatten(1, (-1, group))
    zeros = None
    if encoding == "uint4":
        scales, zeros = _best_range(values, weight.dtype)
        codes = quantized.pack(_nibbles(values, scales, zeros).byte().flatten(1)[:, :depth])
        zeros = zeros.byte().squeeze(-1)
    else:
        largest = 448 if encoding == "fp8" else 127
        scales = _as_stored(values.abs().amax(-1, keepdim=True) / largest, weight.dtype)
        scaled = (values / scales).clamp(-largest, largest).flatten(1)[:, :depth]
        codes = (
            scaled.to(torch.float8_e4m3fn) if encoding == "fp8" else (scaled.round() + 128).byte()
        )
    return codes.contiguous().view(torch.uint8), scales.squeeze(-1).to(weight.dtype), zeros


def _as_stored(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded first, so that the codes suit the scale that is kept. It is never zero."""
    smallest = 2.0**-24 if dtype == torch.float16 else 2.0**-100
    return scales.clamp(min=smallest).to(dtype).float()


def _nibbles(values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return (values / scales).round_().add_(zeros).clamp_(0, 15)


def _best_range(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point, of the least squared error."""
    low, high = (
        values.amin(-1, keepdim=True).clamp(max=0),
        values.amax(-1, keepdim=True).clamp(min=0),
    )
    tried = []
    for share in _RANGES:
        scales = _as_stored(share * (high / 15 - low / 15), dtype)
        zeros = (-share * low / scales).round().clamp(0, 15)
        error = _nibbles(values, scales, zeros).sub_(zeros).mul_(scales).sub_(values)
        tried.append((scales, zeros, error.square_().sum(-1, keepdim=True)))
    scales, zeros, errors = (torch.cat(each, -1) for each in zip(*tried, strict=True))
    best = errors.argmin(-1, keepdim=True)
    return scales.gather(-1, best), zeros.gather(-1, best)
