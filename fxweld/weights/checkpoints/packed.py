"""Loads a quantized checkpoint: we read its packed weights, and transformers loads the rest."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from fxweld.formats.quantized import check_rounding
from fxweld.weights import layers, owners
from fxweld.weights.checkpoints import awq, skeletons, unexpected
from fxweld.weights.checkpoints.fields import StoredLayer
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.formats import Format, Quantization
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.checkpoints.settings import Settings
from fxweld.weights.layers import QuantWeight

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
    skeleton, device = naming.model, _device(keywords.pop("device_map", None))
    try:
        stored_layers = _stored_layers(naming, quantization.format, tensors)
        skeletons.require_fit(naming, tensors, config, stored_layers.values())
        read = {
            path: quantization.format.read(layer, tensors) for path, layer in stored_layers.items()
        }
    except ValueError as error:
        if not quantization.disputes:
            raise
        raise ValueError(
            " ".join([str(error), "The settings disagree:", *quantization.disputes])
        ) from error
    for weight in read.values():
        check_rounding(activations, weight.encoding)
    divisors = awq.take_activation_scales(naming, tensors)
    unexpected.drop_or_refuse(naming, tensors, allows_other_heads=False)

    if not isinstance(dtype := keywords["dtype"], torch.dtype):
        dtype = skeleton.config.dtype or next(iter(read.values())).scales.dtype
    weights, state = {}, tensors.take_all()
    dense = {naming.path_of(n.removesuffix(".weight")) for n in state if n.endswith(".weight")}
    stood_in = set()
    for path, layer in stored_layers.items():
        own, original = _dtype_of(skeleton, path, dtype), layer.module.get_parameter("weight")
        weights[path] = QuantWeight(read[path], layer.in_features, own)
        if f"{layer.name}.weight" in state:
            tensors.fail(f"{layer.name}.weight", "is dense, and its layer has codes too")
        if id(original) not in stood_in:
            # One element stands in for each weight while transformers loads the rest.
            state[f"{layer.name}.weight"] = torch.full((), math.nan, dtype=own).expand_as(original)
            stood_in.add(id(original))
    weights |= _shared(skeleton, weights, dense)

    keywords.pop("quantization_config", None)  # it tunes other libraries' kernels
    model = type(skeleton).from_pretrained(None, **keywords | {"state_dict": state, "dtype": dtype})
    layers.install(model, {model.get_submodule(p): w for p, w in weights.items()}, activations)
    _restore_tie_flag(model)
    for path, scales in divisors.items():
        model.set_submodule(path, awq.ScaledActivation(model.get_submodule(path), scales.to(dtype)))
    return model.to(device)


def _restore_tie_flag(model: "PreTrainedModel") -> None:
    """`save` clears the flag of a quantized tied head, but PEFT needs it to adapt both layers."""
    ends = (owners.vocabulary_layer(model, side) for side in ("input", "output"))
    table, head = (getattr(end, "weight", None) for end in ends)
    if isinstance(table, QuantWeight) and table is head and not model.config.is_encoder_decoder:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True


def _stored_layers(naming: Naming, form: Format, tensors: Tensors) -> dict[str, StoredLayer]:
    """Returns the checkpoint's quantized layers by their paths in the model."""
    stored_layers: dict[str, StoredLayer] = {}
    for tensor in tensors:
        if (name := form.layer_of(tensor, tensors)) is None:
            continue
        if naming.is_rearranged(f"{name}.weight"):
            tensors.fail(tensor, "is quantized, and transformers rearranges this layer's weight")
        path = naming.path_of(name) or ""
        module = naming.modules[path]
        if not (layers.is_linear(module) or layers.is_embedding(module)):
            owner = f"a {type(module).__name__}" if path else "nothing in the model"
            tensors.fail(tensor, f"belongs to {owner}, and must belong to a plain nn.Linear")
        stored_layers[path] = StoredLayer(name, path, module, *layers.matrix_of(module).shape)
    if not stored_layers:
        raise ValueError(
            f"{tensors.listing}: no tensor is quantized in the way that its config says."
        )
    return stored_layers


def _dtype_of(skeleton: "PreTrainedModel", path: str, dtype: torch.dtype) -> torch.dtype:
    """Some layers overflow in 16 bits, and their model lists them."""
    kept = [*(skeleton._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        kept += skeleton._keep_in_fp32_modules or ()
    is_kept = any(re.search(glob.replace("*", ".*"), f"{path}.weight") for glob in kept)
    return torch.float32 if is_kept else dtype


def _shared(
    skeleton: "PreTrainedModel", weights: Mapping[str, QuantWeight], dense: set[str | None]
) -> dict[str, QuantWeight]:
    """Returns the layers that share another's weight, being tied to it or storing its copy."""
    shared, modules = {}, dict(skeleton.named_modules())
    owners = {id(modules[path].weight): weight for path, weight in weights.items()}
    tables = [weight for path, weight in weights.items() if isinstance(modules[path], nn.Embedding)]
    for path, module in modules.items():
        if path in weights:
            shared[path] = next((t for t in tables if _are_equal(t, weights[path])), weights[path])
        elif id(getattr(module, "weight", None)) in owners and path not in dense:
            shared[path] = owners[id(module.weight)]
    return shared


def _are_equal(a: QuantWeight, b: QuantWeight) -> bool:
    return a.shape == b.shape and all(
        own.equal(other)
        if torch.is_tensor(own) and torch.is_tensor(other)
        else type(own) is type(other) and own == other
        for own, other in zip(a.parts, b.parts, strict=True)
    )


def _device(device_map: object) -> object:
    if isinstance(device_map, dict) and set(device_map) == {""}:
        return device_map[""]
    if device_map == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(device_map, dict) or device_map in POLICIES:
        raise ValueError("With a quantized checkpoint, device_map must name one device.")
    return "cpu" if device_map is None else device_map
