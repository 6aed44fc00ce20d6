"""`load`: checks a checkpoint's files against each other, and only then has the model built."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fxweld.formats.quantized import check_rounding
from fxweld.weights.checkpoints import (
    adapters,
    configs,
    formats,
    packed,
    replacing,
    skeletons,
    unexpected,
)
from fxweld.weights.checkpoints.files import HUB_KEYWORDS, INDEX, WEIGHTS, Folder, Tensors
from fxweld.weights.checkpoints.formats import Quantization
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.checkpoints.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    activations: str | None = None,
    adapter: bool | None = None,
    gguf_file: str | os.PathLike[str] | None = None,
    **from_pretrained_kwargs: Any,
) -> "PreTrainedModel":
    """Opens a quantized or unquantized checkpoint, or a GGUF file, as a transformers model.

    Quantized weights stay packed. `activations` may be "int8" or "fp8", to allow their rounding,
    or "auto", which is "int8" where all the weights go with that.
    Where a PEFT adapter lies beside the weights, `adapter` must say whether to apply it.
    A GGUF file is given by its path, or as `gguf_file` within a folder or a repository.
    The result is always the model alone: `output_loading_info` is ignored.
    """
    source, keywords = os.fspath(folder_or_hub_id), from_pretrained_kwargs
    check_rounding(None if activations == "auto" else activations, "uint4")
    if located := gguf_location(source, gguf_file):
        return _load_gguf(*located, activations, adapter, keywords)
    replacing.require_finished(Path(source, keywords.get("subfolder") or ""))
    # These two are transformers' way to ask for an adapter.
    name, elsewhere = keywords.pop("adapter_name", None), keywords.pop("adapter_kwargs", None) or {}
    with contextlib.ExitStack() as stack:
        folder = Folder(source, keywords, stack)
        try:
            config = configs.read(folder)
            quantization = formats.quantization_of(folder, config)
            tensors = _open_weights(folder, config, quantization, keywords.get("variant"))
        except FileNotFoundError:
            adapters.refuse_lone(folder)
            raise
        home = Folder(source, keywords | elsewhere, stack)
        if adapter is None and (name or elsewhere) and home.find(adapters.CONFIG):
            adapter = True
        chosen = adapters.chosen(home, adapter)
        config = configs.without_quantization(config)
        naming, options = _prepare(folder, config, tensors, keywords)
        if quantization:
            model = packed.load(naming, tensors, config, quantization, activations, options)
        else:
            model = _load_dense(folder, naming, tensors, config, options)
        model.name_or_path = model.config.name_or_path = source
        if chosen:
            chosen.apply(model, name)
        return model


def gguf_location(
    source: str, name: str | os.PathLike[str] | None = None
) -> tuple[str, str] | None:
    """Returns the folder or the repository, and the name within it, if they are of a GGUF file."""
    if name is not None and not os.path.isfile(name):
        return source, os.fspath(name)
    path = Path(source if name is None else name)
    # A repository's own name may end so too, but it has only one slash.
    is_named = path.suffix.lower() == ".gguf" and not path.is_dir()
    if path.is_file() or (is_named and (path.parent.is_dir() or len(path.parts) > 2)):
        if path.parent.is_dir():
            return str(path.parent), path.name
        return "/".join(path.parts[:2]), "/".join(path.parts[2:])
    return None


def _load_gguf(
    source: str, name: str, activations: str | None, adapter: bool | None, keywords: dict[str, Any]
) -> "PreTrainedModel":
    from fxweld.weights.checkpoints import gguf

    if adapter:
        raise ValueError("Apply an adapter to a GGUF file with PeftModel.from_pretrained.")
    keywords.pop("trust_remote_code", None)  # such a file has no code
    dtype = _take_dtype(keywords)
    with contextlib.ExitStack() as stack:
        chosen = dtype if isinstance(dtype, torch.dtype) else None
        model = gguf.load(Folder(source, keywords, stack), name, activations, chosen, keywords)
    model.name_or_path = model.config.name_or_path = source
    return model


def _take_dtype(keywords: dict[str, Any]) -> torch.dtype | str | None:
    older, dtype = keywords.pop("torch_dtype", None), keywords.pop("dtype", None)
    if isinstance(dtype := dtype or older, dict):
        # As in transformers, the entry for the whole model applies to all its parts.
        dtype = dtype.get("", torch.get_default_dtype())
    return getattr(torch, dtype) if isinstance(dtype, str) and dtype != "auto" else dtype


def _open_weights(
    folder: Folder, config: Settings, quantization: Quantization | None, variant: str | None
) -> Tensors:
    names = [WEIGHTS, INDEX]
    if variant:
        names = [f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json"]
    if named := config.get("transformers_weights", str, None):
        names = [os.path.basename(named)]
    if quantization:
        # AutoGPTQ names its file in the settings, or else after them.
        values = quantization.settings.values
        default = f"gptq_model-{values.get('bits')}bit-{values.get('group_size')}g"
        stem = os.path.basename(quantization.settings.get("model_file_base_name", str, default))
        names += [f"{stem}.safetensors", f"{stem}.safetensors.index.json"]
    # Codes may be repacked as they are read, and a mapped file would stay resident beside them.
    if (tensors := folder.open(names, maps=not quantization)) is None:
        raise FileNotFoundError(
            f"{folder.source} has no {names[0]}, and fxweld opens no pickled weights."
        )
    return tensors


def _prepare(
    folder: Folder, config: Settings, tensors: Tensors, keywords: Mapping[str, Any]
) -> tuple[Naming, dict[str, object]]:
    """Returns the names of the model on the meta device, and `from_pretrained`'s keywords."""
    own = {key: each for key, each in keywords.items() if key not in HUB_KEYWORDS}
    trusts = bool(own.pop("trust_remote_code", False))
    if isinstance(dtype := _take_dtype(own), torch.dtype):
        own["dtype"] = dtype
    gives_config = own.get("config") is not None
    if isinstance(own.get("config"), str | os.PathLike):
        config = configs.without_quantization(configs.read_at(own.pop("config"), folder))
    if own.get("config") is None:
        configs.require_plausible_counts(config, tensors)
    built, options = configs.model_config(folder, config, own, trusts)
    for file in filter(None, map(folder.find, getattr(type(built), "extra_files", ()))):
        tensors.add(file, folder.stack)
    with skeletons.limited_by(tensors, config), configs.blaming(config):
        skeleton = skeletons.build(built, trusts)

    naming = Naming(skeleton, keywords.get("key_mapping"))
    is_shortened = gives_config or any(
        key in built.sub_configs or configs.COUNT.search(key) for key in own
    )
    unexpected.drop_unused_layers(naming, tensors, is_shortened)
    if skeleton.can_generate() and options.get("generation_config") is None:
        options["generation_config"] = configs.generation_config(folder, config)
    return naming, options | {"config": built, "dtype": dtype, "output_loading_info": False}


def _load_dense(
    folder: Folder, naming: Naming, tensors: Tensors, config: Settings, options: dict[str, object]
) -> "PreTrainedModel":
    skeletons.require_fit(naming, tensors, config, [])
    unexpected.drop_or_refuse(naming, tensors, allows_other_heads=True)
    kind, devices = type(naming.model), options.get("device_map")
    may_offload = (
        "disk" in devices.values() if isinstance(devices, dict) else devices in packed.POLICIES
    )
    # To offload a weight, or to read it without mapping it, transformers must open the files.
    if (may_offload or options.get("disable_mmap")) and not folder.find(adapters.CONFIG):
        options |= folder.hub | {"use_safetensors": True}
        return kind.from_pretrained(folder.source, **options)
    return kind.from_pretrained(None, **options, state_dict=tensors.take_all())
