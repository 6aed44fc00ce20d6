"""`save`: writes a transformers model as compressed-tensors, if `load` could open it again."""

import copy
import json
import operator
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fxweld import torch_private
from fxweld.checks import DTYPES
from fxweld.formats.quantized import select_rows
from fxweld.operands import Quantized
from fxweld.weights import layers
from fxweld.weights.checkpoints import (
    adapters,
    comparing,
    compressed,
    configs,
    replacing,
    skeletons,
)
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.checkpoints.settings import Settings
from fxweld.weights.experts import QuantStack
from fxweld.weights.layers import QuantWeight
from fxweld.weights.prepack import unwrapped

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the weights and the config, in place of the folder's own.

    What `load` could not open as the same model is refused, before the folder is touched.
    """
    from safetensors.torch import save_file
    from transformers import PreTrainedModel

    source, target = unwrapped(model), Path(folder)
    if not isinstance(source, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, not {type(source).__name__}")
    for name in (adapters.CONFIG, *getattr(type(source.config), "extra_files", ())):
        if (target / name).exists():
            raise ValueError(
                f"Cannot save beside {target / name}: transformers would apply it to these "
                "weights whenever it opens them. Save the model in another folder."
            )
    files, tensors = _contents(source)
    replacing.replace(target, files, lambda path: save_file(tensors, path, {"format": "pt"}))


def _contents(model: "PreTrainedModel") -> tuple[dict[str, bytes], dict[str, Tensor]]:
    """Returns the small files and the tensors, each by name."""
    modules, config = comparing.modules_of(model), _config_of(model)
    weights = {name: each for name, each in modules.items() if isinstance(each, QuantWeight)}
    state = {torch_private.without_wrappers(n): t for n, t in model.state_dict().items()}
    state = {name: each for name, each in state.items() if name.rpartition(".")[0] not in weights}

    built = _rebuilt(model, config)
    ties = built.get_expanded_tied_weights_keys(all_submodels=True)
    shares_codes = any(name in weights for pair in ties.items() for name in pair)
    # transformers ties dense weights alone. In an encoder-decoder, the flag also scales logits.
    if shares_codes and not config.is_encoder_decoder:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        built = _rebuilt(model, config)
    for name, cause in _obstacles(modules, state, weights, built):
        raise ValueError(f"Cannot save {name or 'the model'}: {cause}.")

    if not shares_codes:
        state = {n: t for n, t in state.items() if n not in ties or not t.equal(state[ties[n]])}
    schemes, naming = {}, Naming(built)
    for key, weight in weights.items():
        is_table = isinstance(modules[key.rpartition(".")[0]], nn.Embedding)
        for target, layer, part in _stored_as(key, weight, naming):
            schemes[target], tensors = compressed.written(layer, part, weight.in_features, is_table)
            state |= tensors
    if fault := next(_misread_by_transformers(weights, naming), None):
        message = (
            f"Open this model only with fxweld.load: transformers {fault}, and runs it anyway."
        )
        warnings.warn(message, stacklevel=3)
    if schemes:
        config.quantization_config = compressed.settings_of(schemes)
    return _small_files(model, config), _unshared(state)


def _stored_as(
    key: str, weight: QuantWeight, naming: Naming
) -> Iterator[tuple[str, str, Quantized]]:
    """Yields the target, the name and the rows of each layer that a checkpoint has for a weight."""
    name = key.removesuffix(".weight")
    if not (isinstance(weight, QuantStack) and (leaves := naming.stacked_from(key))):
        yield name, name, weight.parts
        return
    path = key.rpartition(".")[0]
    layers = [f"{path}.{expert}.{leaf}" for expert in range(len(weight)) for leaf in leaves]
    # transformers looks for the experts' scheme under a pattern.
    target, rows = (
        rf"re:{re.escape(path)}\.\d+\.({'|'.join(leaves)})$",
        len(weight.codes) // len(layers),
    )
    for place, layer in enumerate(layers):
        own = operator.itemgetter(slice(place * rows, (place + 1) * rows))
        yield target, layer, select_rows(weight.parts, own)


def _misread_by_transformers(weights: Mapping[str, QuantWeight], naming: Naming) -> Iterator[str]:
    """Yields what transformers would get wrong in these weights without raising."""
    forms = set()
    for key, weight in weights.items():
        if layers.is_conv1d(naming.model.get_submodule(key.rpartition(".")[0])):
            yield "takes a quantized Conv1D for missing"
        if not isinstance(weight, QuantStack):
            continue
        forms.add((weight.encoding, weight.group))
        if not naming.stacked_from(key):
            yield "takes these quantized experts for missing"
        if weight.zeros is not None:
            yield "ignores the zero points of experts"
        if weight.encoding == "nvfp4":
            yield "ignores the global scales of NVFP4 experts"
    if len(forms) > 1:
        yield "reads all experts by one scheme"


def _config_of(model: "PreTrainedModel") -> "PreTrainedConfig":
    import transformers

    config = copy.deepcopy(model.config)
    if any(
        getattr(each, "quantization_config", None) for each in (config, config.get_text_config())
    ):
        raise ValueError("Another library quantized this model: use its save_pretrained.")
    # These name files of the folder that the model came from.
    for key in ("transformers_weights", "configuration_files"):
        vars(config).pop(key, None)
    # `load` cannot find a user's subclass by its name, so its base is named.
    known = (
        kind
        for kind in type(model).__mro__
        if getattr(kind, "config_class", None) is type(config) and not model.is_remote_code()
        if getattr(transformers, kind.__name__, None) is kind
    )
    config.architectures, config.dtype = [next(known, type(model)).__name__], model.dtype
    return config


def _rebuilt(model: "PreTrainedModel", config: "PreTrainedConfig") -> "PreTrainedModel":
    """Returns the model that `load` would build from this config, on the meta device."""
    from transformers import AutoConfig
    from transformers.modeling_utils import local_torch_dtype

    is_remote = model.is_remote_code()
    with configs.blaming(Settings(config.to_dict(), "Cannot save config")):
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            read = (type(config) if is_remote else AutoConfig).from_pretrained(folder)
        with torch.device("meta"), local_torch_dtype(model.dtype):
            return type(model)(read) if is_remote else skeletons.build(read, False)


def _obstacles(
    modules: Mapping[str, nn.Module],
    state: Mapping[str, Tensor],
    weights: Mapping[str, QuantWeight],
    built: "PreTrainedModel",
) -> Iterator[tuple[str, str]]:
    """Yields each name that would not load as it is, and why. Later checks assume earlier ones."""
    for name, tensor in state.items():
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            yield name, f"it is a {type(tensor).__name__}, not a plain, dense tensor"
    dense = {name: module for name, module in modules.items() if name not in weights}
    yield from comparing.module_differences(dense, built)
    yield from comparing.rope_differences(dense, built)
    own: dict[str, Tensor | QuantWeight] = {**state, **weights}
    theirs, naming = built.state_dict(), Naming(built)
    shapes: dict[str, tuple[int, ...]] = {name: tensor.shape for name, tensor in state.items()}
    for name, weight in weights.items():
        is_conv1d = layers.is_conv1d(built.get_submodule(name.rpartition(".")[0]))
        matrix = (len(weight.codes), weight.in_features)[:: -1 if is_conv1d else 1]
        shapes[name] = weight.shape if isinstance(weight, QuantStack) else matrix
    yield from comparing.tensor_differences(shapes, theirs)
    for name, each in own.items():
        if each.device.type == "meta":
            yield name, "it is on the meta device, and has no values"
        if naming.is_rearranged(name):
            yield name, "transformers would rearrange it when loading"
        if each.dtype not in (dtypes := _loaded_dtypes(built, name, theirs[name].dtype)):
            yield name, f"it is {each.dtype}, and would load as {dtypes[0]}"
    for name, weight in weights.items():
        if weight.scales.dtype not in DTYPES:
            yield name, f"there are no kernels for scales in {weight.scales.dtype}"
        if not weight.scales.isfinite().all():
            yield name, "its scales are not finite"


def _loaded_dtypes(built: "PreTrainedModel", name: str, own: torch.dtype) -> list[torch.dtype]:
    """Returns the dtype that a tensor would load in, and the model's if that is widened to it."""
    dtype = built.config.dtype
    kept = (re.search(glob.replace("*", ".*"), name) for glob in built._get_dtype_plan(dtype))
    loaded = torch.float32 if own.is_floating_point and any(kept) else own
    return [loaded, dtype] if loaded == torch.float32 else [loaded]


def _small_files(model: "PreTrainedModel", config: "PreTrainedConfig") -> dict[str, bytes]:
    from transformers import GenerationConfig
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory() as folder:
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
            if "AutoModelForCausalLM" not in getattr(config, "auto_map", ()):
                raise ValueError(
                    f"Cannot save {type(model).__name__}: load opens a model that has its own "
                    "code only as an AutoModelForCausalLM, whose code is in a module's file."
                )
        config.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    if model.can_generate():
        with configs.blaming(Settings({}, "Cannot save generation_config")):
            text = model.generation_config.to_json_string()
            GenerationConfig.from_dict(json.loads(text))
        files["generation_config.json"] = text.encode()
    return files


def _unshared(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    stored, tensors = set(), {}
    for name, tensor in state.items():
        tensor = tensor.cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if address in stored else tensor
        stored.add(address)
    return tensors
