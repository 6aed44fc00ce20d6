"""`quantize`: chooses a model's weights, has them rounded, and puts the results in their place."""

import fnmatch
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxweld.formats import FORMATS
from fxweld.formats.encodings import ENCODINGS, SCHEMES
from fxweld.formats.quantized import GROUPS, check_rounding, concatenate, group_for
from fxweld.operands import Quantized
from fxweld.weights import adapters, calibration, layers, left_dense, owners, slots
from fxweld.weights.calibration import feedback
from fxweld.weights.prepack import obstacle_of, unwrapped
from fxweld.weights.slots import Slot

DEFAULT_GROUP = 128


# Tensors that were made in inference mode could never be saved for a LoRA's backward.
@torch.inference_mode(False)
@torch.no_grad()
def quantize(
    model: nn.Module,
    scheme: str,
    *,
    group_size: int | None = DEFAULT_GROUP,
    activations: str | None = "auto",
    skip: Iterable[str] = (),
    calibrate: bool | Iterable[Tensor] = False,
    experts: bool = False,
    seed: int = 0,
) -> dict[str, int | None]:
    """Quantizes the linear layers in place, and returns each one's group size by its name.

    It warns of the layers that it must leave dense, and of other large weights that it leaves.

    Args:
        scheme: a scheme of formats/encodings.py, such as "int4", "int8" or "fp8".
        group_size: the largest group: 32, 64 or 128. None gives each output channel one scale.
        activations: "int8" or "fp8" allows their rounding, and None forbids it. "auto" is "int8"
            for integer weights on a CPU, and None elsewhere.
        skip: patterns of the names of layers to leave, such as "lm_head".
        calibrate: for "int4", True or batches of token ids. Each layer is then rounded to suit its
            inputs, in a format that is chosen for it. With True, the model writes the text.
        experts: whether to quantize stacked experts too. `calibrate` implies it.
        seed: that of the text which the model writes.
    """
    model, calibrates = unwrapped(model), calibrate is not False
    if scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {list(SCHEMES)}, not {scheme!r}.")
    if group_size not in (*GROUPS, None):
        raise ValueError(f"group_size must be one of {[*GROUPS, None]}, not {group_size!r}.")
    if calibrates and (scheme != "int4" or group_size != DEFAULT_GROUP):
        raise ValueError('calibrate goes with "int4", and chooses the group sizes itself.')
    modules, kept = _candidates(model, skip), adapters.needing_dense_weights(model)
    convertible = {name: module for name, module in modules.items() if module not in kept}
    table = owners.vocabulary_layer(model, "input") if calibrates else None
    chosen = _chosen(convertible, experts or calibrates, table)
    if not chosen:
        left = left_dense.describe(model, modules, kept)
        raise ValueError(f"The model has no dense nn.Linear to quantize. {left}".rstrip())
    for name, slot in chosen.items():
        if obstacle := _obstacle(slot):
            raise ValueError(f"Cannot quantize {name or 'the layer'}: {obstacle}.")
    encoding = SCHEMES[scheme]
    if activations == "auto":
        on_cpu = all(slot.parameter.device.type == "cpu" for slot in chosen.values())
        activations = "int8" if on_cpu and "int8" in ENCODINGS[encoding].activations else None
    check_rounding(activations, encoding)

    # Everything is made before anything is changed. Tied layers share the first one's weight.
    first: dict[tuple[int, bool], Slot] = {}
    sharing = {
        slot: first.setdefault((id(slot.parameter), layers.is_conv1d(slot.module)), slot)
        for slot in chosen.values()
    }
    if calibrate is False:
        # transformers opens all of a model's experts by one scheme.
        width = math.gcd(*(slot.matrices.shape[2] for slot in sharing if slot.is_stack))
        rounded = {
            slot: _nearest(
                slot,
                encoding,
                group_for(width if slot.is_stack else slot.matrices.shape[2], group_size),
            )
            for slot in first.values()
        }
    else:
        rounded = calibration.run(model, list(first.values()), calibrate, seed)
    made = {slot: slot.holding(weight, slot.parameter.dtype) for slot, weight in rounded.items()}
    converted = {slot.module for slot in sharing}
    others = {name: module for name, module in modules.items() if module not in converted}
    if left := left_dense.describe(model, others, kept):
        # Each decorator adds a frame.
        warnings.warn(left, stacklevel=4)
    slots.install(model, {slot: made[owner] for slot, owner in sharing.items()}, activations)
    return {name: made[sharing[slot]].group or None for name, slot in chosen.items()}


def _chosen(
    modules: Mapping[str, nn.Module], takes_experts: bool, table: nn.Module | None
) -> dict[str, Slot]:
    """Returns the linear layers, any experts, this table, and those that are tied to a layer."""
    chosen = {name: Slot(module) for name, module in modules.items() if layers.is_linear(module)}
    tied = {id(slot.parameter) for slot in chosen.values() if not layers.is_conv1d(slot.module)}
    for name, module in modules.items():
        for slot in slots.slots_of(module):
            if slot.is_stack and takes_experts:
                chosen[f"{name}.{slot.name}".lstrip(".")] = slot
            elif layers.is_embedding(module) and (module is table or id(slot.parameter) in tied):
                chosen[name] = slot
    return chosen


def _nearest(slot: Slot, encoding: str, group: int) -> Quantized:
    def rounded(matrix: Tensor) -> Quantized:
        # transformers ignores the zero points of experts that it opens, so they get none.
        if slot.is_stack and encoding == "uint4":
            return feedback.quantize(matrix, encoding, group)
        weight = FORMATS[encoding].pack(matrix, group)
        assert isinstance(weight, Quantized)
        return weight

    return concatenate(list(map(rounded, slot.matrices)))


def _candidates(model: nn.Module, patterns: Iterable[str]) -> dict[str, Any]:
    """PEFT's adapters are small, and there to be trained: they are always skipped."""
    modules, skipped = dict(model.named_modules()), adapters.trained_modules(model)
    for pattern in (patterns,) if isinstance(patterns, str) else patterns:
        names = fnmatch.filter(modules, pattern)
        if not names:
            raise ValueError(f"No module of the model matches {pattern!r} in skip.")
        skipped |= {inner for name in names for inner in modules[name].modules()}
    return {name: module for name, module in modules.items() if module not in skipped}


def _obstacle(slot: Slot) -> str | None:
    weight = slot.parameter
    if isinstance(weight, layers.QuantWeight):
        return "it is already quantized"
    if "forward" in vars(slot.module):
        return "its forward was replaced, as a device_map over several devices does"
    if obstacle := obstacle_of(weight):
        return obstacle
    if not weight.numel():
        return "its weight is empty"
    if not all(bound.isfinite() for bound in weight.detach().aminmax()):
        return "its weight is not finite"
    return None
