"""`load`: transformers builds the model and loads its dense tensors; we read the quantized ones."""

import contextlib
import copy
import math
import os
import re
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from fxweld.ops import quant_linear
from fxweld.weights import layers
from fxweld.weights.checkpoints.awq import Awq
from fxweld.weights.checkpoints.compressed import CompressedTensors
from fxweld.weights.checkpoints.fields import Place
from fxweld.weights.checkpoints.files import INDEX, WEIGHTS, Settings, Tensors
from fxweld.weights.checkpoints.gptq import Gptq
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.quantized import Quantized

_HUB_KEYWORDS = (
    *("revision", "cache_dir", "token", "subfolder", "local_files_only", "force_download"),
    "proxies",
)
_Find = Callable[[str], str | None]


class Format(Protocol):
    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        """The quantized layer that this tensor gives away, if it does."""

    def read(self, place: Place, tensors: Tensors) -> Quantized: ...


_FORMATS: dict[str, Callable[[Settings], Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
}
# Where older writers kept their settings.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    activations: str | None = None,
    **from_pretrained_kwargs: Any,
) -> Any:
    """Opens a GPTQ, AWQ, compressed-tensors or unquantized checkpoint as a transformers model.

    Quantized weights stay packed. `activations` may be "int8" or "fp8", to allow their rounding.
    """
    from transformers import AutoConfig, utils

    source, keywords = os.fspath(folder_or_hub_id), from_pretrained_kwargs
    quant_linear.check_rounding(activations, "uint4")
    hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}

    def find(file: str) -> str | None:
        return utils.cached_file(source, file, **hub, _raise_exceptions_for_missing_entries=False)

    method, settings = _quantization(source, find)
    form = _FORMATS[method](settings) if settings else None
    trusts = keywords.pop("trust_remote_code", False)
    if "config" not in keywords:
        config, keywords = AutoConfig.from_pretrained(
            source, **keywords, trust_remote_code=trusts, return_unused_kwargs=True
        )
        keywords |= hub | {k: v for k, v in from_pretrained_kwargs.items() if k.endswith("dtype")}
        keywords.pop("name_or_path", None)
    else:
        config = copy.deepcopy(keywords.pop("config"))
    vars(config).pop("quantization_config", None)
    if isinstance(config.dtype, str):  # "auto" was asked for
        config.dtype = AutoConfig.from_pretrained(source, **hub, trust_remote_code=trusts).dtype

    with contextlib.ExitStack() as stack:
        tensors = _open(source, find, settings, keywords.get("variant"), stack)
        skeleton = _skeleton(config, trusts)
        keywords |= {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
        if form:
            model = _quantized(skeleton, form, tensors, activations, keywords)
            model.name_or_path = model.config.name_or_path = source
            _load_generation_config(model, find, keywords.get("generation_config"))
            return model
        _require_no_codes(tensors)
        model, info = type(skeleton).from_pretrained(source, **keywords | {"use_safetensors": True})
        _require_whole(info, tensors)
        return model


def _quantization(source: str, find: _Find) -> tuple[str, Settings | None]:
    if not (file := find("config.json")):
        raise FileNotFoundError(f"{source} has no config.json.")
    config = Settings.read(file)
    if config.values.get("quantization_config") is not None:
        settings = config.within("quantization_config")
        return settings.get("quant_method", _FORMATS), settings
    config.refuse("compression_config")
    for name, method in _OWN_FILES.items():
        if file := find(name):
            settings = Settings.read(file)
            return settings.get("quant_method", _FORMATS, method), settings
    return "", None


def _open(
    source: str, find: _Find, settings: Settings | None, variant: Any, stack: contextlib.ExitStack
) -> Tensors:
    whole, index = WEIGHTS, INDEX
    if variant:
        whole, index = f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json"
    if file := find(whole):
        return Tensors(file, [file], stack)
    if file := find(index):
        shards = Settings.read(file).within("weight_map")
        names = dict.fromkeys(shards.get(tensor, str) for tensor in shards.values)
        found = [None if os.path.dirname(name) else find(name) for name in names]
        for name, path in zip(names, found, strict=True):
            if path is None:
                raise FileNotFoundError(f"{file}: the shard {name} is missing.")
        return Tensors(file, list(filter(None, found)), stack)
    stem = settings and settings.get("model_file_base_name", str, None)
    if stem and (file := find(f"{os.path.basename(stem)}.safetensors")):
        return Tensors(file, [file], stack)
    raise FileNotFoundError(f"{source} has no {whole}, and fxweld opens no pickled weights.")


def _skeleton(config: Any, trusts: bool) -> Any:
    """The model, with no memory behind it."""
    import transformers

    kind = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if kind is not None and getattr(kind, "config_class", None) is type(config):
            return kind(copy.deepcopy(config))
        auto = transformers.AutoModelForCausalLM
        return auto.from_config(copy.deepcopy(config), trust_remote_code=trusts)


def _require_whole(info: dict[str, Any], tensors: Tensors) -> None:
    """transformers would make up what is missing or misshapen."""
    for name, found, wanted in sorted(info["mismatched_keys"]):
        tensors.fail(name, f"has shape {list(found)}, and must have {list(wanted)}")
    for name in sorted(info["missing_keys"]):
        tensors.fail(name, "is missing")


def _require_no_codes(tensors: Tensors) -> None:
    """transformers would take them for the weights, and drop their scales."""
    for name in tensors:
        stored = tensors.stored_dtype(name)
        if name.endswith(".weight") and stored not in ("F16", "BF16", "F32", "F64"):
            tensors.fail(name, f"is {stored}, and no quantization_config says what that means")


def _places(naming: Naming, form: Format, tensors: Tensors) -> dict[str, Place]:
    """By their names in the model."""
    places = {}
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
        places[path] = Place(name, module, *layers.matrix_of(module).shape)
    return places


def _dtype_of(skeleton: Any, path: str, dtype: torch.dtype) -> torch.dtype:
    """Some layers overflow in 16 bits, and their model lists them."""
    kept = [*(skeleton._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        kept += skeleton._keep_in_fp32_modules or ()
    is_kept = any(re.search(glob.replace("*", ".*"), f"{path}.weight") for glob in kept)
    return torch.float32 if is_kept else dtype


def _quantized(
    skeleton: Any, form: Format, tensors: Tensors, activations: str | None, keywords: dict[str, Any]
) -> Any:
    naming = Naming(skeleton, keywords.get("key_mapping"))
    device, places = _device(keywords.pop("device_map", None)), _places(naming, form, tensors)
    if not places:
        raise ValueError(
            f"{tensors.listing}: no tensor is quantized in the way that its config says."
        )
    read = {path: form.read(place, tensors) for path, place in places.items()}
    for weight in read.values():
        quant_linear.check_rounding(activations, weight.encoding)
    asked = keywords.pop("torch_dtype", None) or keywords.get("dtype")
    dtype = getattr(torch, asked) if isinstance(asked, str) and asked != "auto" else asked
    if not isinstance(dtype, torch.dtype):
        dtype = keywords["config"].dtype or next(iter(read.values())).scales.dtype

    weights, state = {}, {name: tensors.take(name) for name in tensors}
    dense = {naming.path_of(n.removesuffix(".weight")) for n in state if n.endswith(".weight")}
    stood_in = set()
    for path, place in places.items():
        own, original = _dtype_of(skeleton, path, dtype), place.module.weight
        weights[path] = layers.QuantWeight(read[path], place.depth, own)
        if id(original) not in stood_in:
            # One element stands in for each weight while transformers loads the rest.
            state[f"{place.name}.weight"] = torch.full((), math.nan, dtype=own).expand_as(original)
            stood_in.add(id(original))
        # Some writers give every layer a bias.
        bias = state.get(f"{place.name}.bias")
        if getattr(place.module, "bias", None) is None and bias is not None and not bias.any():
            del state[f"{place.name}.bias"]
    weights |= _shared(skeleton, weights, dense)

    keywords = {key: each for key, each in keywords.items() if key not in _HUB_KEYWORDS}
    model, info = type(skeleton).from_pretrained(
        None, **keywords | {"state_dict": state, "dtype": dtype}
    )
    for name in sorted(info["unexpected_keys"]):
        tensors.fail(name, f"has no place in {type(model).__name__}")
    _require_whole(info, tensors)
    layers.install(model, {model.get_submodule(p): w for p, w in weights.items()}, activations)
    return model.to(device)


def _shared(
    skeleton: Any, weights: dict[str, layers.QuantWeight], dense: set[str | None]
) -> dict[str, layers.QuantWeight]:
    """The layers that take another's weight: those tied to it, and those that store its copy."""
    shared, modules = {}, dict(skeleton.named_modules())
    owners = {id(modules[path].weight): weight for path, weight in weights.items()}
    tables = [weight for path, weight in weights.items() if isinstance(modules[path], nn.Embedding)]
    for path, module in modules.items():
        if path in weights:
            shared[path] = next((t for t in tables if _are_equal(t, weights[path])), weights[path])
        elif id(getattr(module, "weight", None)) in owners and path not in dense:
            shared[path] = owners[id(module.weight)]
    return shared


def _are_equal(a: Any, b: Any) -> bool:
    return a.shape == b.shape and all(
        type(own) is type(other) and (own.equal(other) if torch.is_tensor(own) else own == other)
        for own, other in zip(a.parts, b.parts, strict=True)
    )


def _device(device_map: Any) -> Any:
    if isinstance(device_map, dict) and set(device_map) == {""}:
        return device_map[""]
    if device_map == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(device_map, dict) or device_map in ("balanced", "balanced_low_0", "sequential"):
        raise ValueError("With a quantized checkpoint, device_map must name one device.")
    return "cpu" if device_map is None else device_map


def _load_generation_config(model: Any, find: _Find, given: Any) -> None:
    from transformers import GenerationConfig

    if given is None and model.can_generate() and (file := find("generation_config.json")):
        model.generation_config = GenerationConfig.from_dict(Settings.read(file).values)
