"""Loads a quantized checkpoint: we read its packed weights, and transformers loads the rest."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxweld.formats.encodings import ENCODINGS
from fxweld.formats.quantized import check_rounding
from fxweld.operands import Quantized
from fxweld.weights import owners, slots
from fxweld.weights.checkpoints import awq, skeletons, stored_layers, unexpected
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.formats import Quantization
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.checkpoints.settings import Settings
from fxweld.weights.layers import QuantWeight
from fxweld.weights.slots import Slot

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The values of `device_map` that leave the choice of devices to transformers.
POLICIES = ("auto", "balanced", "balanced_low_0", "sequential")


def load(
    naming: Naming,
    tensors: Tensors,
    config: Settings,
    quantization: Quantization,
    activations: str | None,
    keywords: dict[str, object],
) -> "PreTrainedModel":
    skeleton, device = naming.model, device_of(keywords.pop("device_map", None))
    own = slots.by_key(skeleton)
    try:
        stored = stored_layers.find(naming, own, quantization.format, tensors)
        skeletons.require_fit(naming, tensors, config, stored)
        read = dict(stored_layers.read(stored, own, quantization.format, tensors))
    except ValueError as error:
        if not quantization.disputes:
            raise
        raise ValueError(
            " ".join([str(error), "The settings disagree:", *quantization.disputes])
        ) from error
    divisors = awq.take_activation_scales(naming, tensors)
    unexpected.drop_or_refuse(naming, tensors, allows_other_heads=False)

    if not isinstance(dtype := keywords["dtype"], torch.dtype):
        dtype = skeleton.config.dtype or next(iter(read.values())).scales.dtype
    for layer in stored:
        if f"{layer.name}.weight" in tensors:
            tensors.fail(f"{layer.name}.weight", "is dense, and its layer has codes too")
    names = {layer.key: f"{layer.name}.weight" for layer in stored if not own[layer.key].is_stack}
    model = build(naming, read, tensors.take_all(), names, activations, keywords | {"dtype": dtype})
    for path, scales in divisors.items():
        model.set_submodule(path, awq.ScaledActivation(model.get_submodule(path), scales.to(dtype)))
    return model.to(device)


def build(
    naming: Naming,
    read: Mapping[str, Quantized],
    state: dict[str, Tensor],
    names: Mapping[str, str],
    activations: str | None,
    keywords: dict[str, Any],
) -> "PreTrainedModel":
    """Makes the model from its quantized weights, by their keys, and a checkpoint's other tensors.

    `names` has what that checkpoint would call a quantized weight, where that is not its key.
    """
    skeleton, own = naming.model, slots.by_key(naming.model)
    dense = {naming.key_of(name) for name in state}
    if activations == "auto":
        encodings = (ENCODINGS[weight.encoding] for weight in read.values())
        activations = "int8" if all("int8" in each.activations for each in encodings) else None
    weights, stood_in = {}, set()
    for key, weight in read.items():
        check_rounding(activations, weight.encoding)
        dtype, original = _dtype_of(skeleton, key, keywords["dtype"]), own[key].parameter
        weights[key] = own[key].holding(weight, dtype)
        if id(original) not in stood_in:
            # One element stands in for each weight while transformers loads the rest.
            state[names.get(key, key)] = torch.full((), math.nan, dtype=dtype).expand_as(original)
            stood_in.add(id(original))
    weights |= _shared(own, weights, dense)

    keywords.pop("quantization_config", None)  # it tunes other libraries' kernels
    model = type(skeleton).from_pretrained(None, **keywords | {"state_dict": state})
    loaded = slots.by_key(model)
    slots.install(model, {loaded[key]: weight for key, weight in weights.items()}, activations)
    _restore_tie_flag(model)
    return model


def _restore_tie_flag(model: "PreTrainedModel") -> None:
    """`save` clears the flag of a quantized tied head, but PEFT needs it to adapt both layers."""
    ends = (owners.vocabulary_layer(model, side) for side in ("input", "output"))
    table, head = (getattr(end, "weight", None) for end in ends)
    if isinstance(table, QuantWeight) and table is head and not model.config.is_encoder_decoder:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True


def _dtype_of(skeleton: "PreTrainedModel", key: str, dtype: torch.dtype) -> torch.dtype:
    """Some layers overflow in 16 bits, and their model lists them."""
    kept = [*(skeleton._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        kept += skeleton._keep_in_fp32_modules or ()
    is_kept = any(re.search(glob.replace("*", ".*"), key) for glob in kept)
    return torch.float32 if is_kept else dtype


def _shared(
    own: Mapping[str, Slot], weights: Mapping[str, QuantWeight], dense: set[str | None]
) -> dict[str, QuantWeight]:
    """Returns the layers that share another's weight, being tied to it or storing its copy."""
    shared = {}
    owners = {id(own[key].parameter): weight for key, weight in weights.items()}
    tables = [
        weight for key, weight in weights.items() if isinstance(own[key].module, nn.Embedding)
    ]
    for key, slot in own.items():
        if key in weights:
            shared[key] = next((t for t in tables if _are_equal(t, weights[key])), weights[key])
        elif id(slot.parameter) in owners and key not in dense:
            shared[key] = owners[id(slot.parameter)]
    return shared


def _are_equal(a: QuantWeight, b: QuantWeight) -> bool:
    return a.shape == b.shape and all(
        own.equal(other)
        if torch.is_tensor(own) and torch.is_tensor(other)
        else type(own) is type(other) and own == other
        for own, other in zip(a.parts, b.parts, strict=True)
    )


def device_of(device_map: object) -> object:
    if isinstance(device_map, dict) and set(device_map) == {""}:
        return device_map[""]
    if device_map == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(device_map, dict) or device_map in POLICIES:
        raise ValueError("With a quantized checkpoint, device_map must name one device.")
    return "cpu" if device_map is None else device_map
