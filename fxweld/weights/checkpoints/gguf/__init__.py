"""Opens llama.cpp's GGUF files. Importing this needs the gguf package."""

from typing import TYPE_CHECKING, Any

import torch

from fxweld.weights.checkpoints import configs as json_configs
from fxweld.weights.checkpoints import packed, skeletons
from fxweld.weights.checkpoints.files import HUB_KEYWORDS, Folder
from fxweld.weights.checkpoints.gguf import configs, files, weights
from fxweld.weights.checkpoints.naming import Naming

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load(
    folder: Folder,
    name: str,
    activations: str | None,
    dtype: torch.dtype | None,
    keywords: dict[str, Any],
) -> "PreTrainedModel":
    from transformers import GenerationConfig

    own = {key: each for key, each in keywords.items() if key not in HUB_KEYWORDS}
    device = packed.device_of(own.pop("device_map", None))
    metadata, tensors = files.open_all(folder, name)
    config = configs.read(metadata, tensors)
    built, options = json_configs.model_config(folder, config, own, trusts=False)
    with json_configs.blaming(config):
        naming = Naming(skeletons.build(built, trusts=False))
    # No file says which type the model computed in, and most quantized ones did so in bf16.
    largest = max(tensors.values(), key=lambda each: each.size)
    is_dense = all(each.type.name in weights.FLOATS for each in tensors.values())
    dtype = dtype or (weights.FLOATS[largest.type.name] if is_dense else torch.bfloat16)
    read, state = weights.read(naming, metadata, tensors, dtype)
    options.setdefault("generation_config", GenerationConfig.from_model_config(built))
    options |= {"config": built, "dtype": dtype, "output_loading_info": False}
    return packed.build(naming, read, state, {}, activations, options).to(device)
