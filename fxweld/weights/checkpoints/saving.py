"""`save`: writes a transformers model as compressed-tensors."""

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fxweld.weights.checkpoints import compressed
from fxweld.weights.checkpoints.files import INDEX, WEIGHTS
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.layers import QuantEmbedding, QuantLinear
from fxweld.weights.prepack import unwrapped

# An earlier checkpoint's files, which would contradict the new one.
_STALE = (INDEX, "model-*-of-*.safetensors", "quantize_config.json", "quant_config.json")


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the weights and the config. The folder's old files stay whole if this fails."""
    from safetensors.torch import save_file
    from transformers import PreTrainedModel

    source: Any = unwrapped(model)
    if not isinstance(source, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, not {type(source).__name__}")
    if getattr(source.config, "quantization_config", None):
        raise ValueError("Another library quantized this model: use its save_pretrained.")
    config, tensors = _contents(source)
    target = Path(folder)
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".saving-") as draft:
        save_file(tensors, Path(draft, WEIGHTS), metadata={"format": "pt"})
        config.save_pretrained(draft)
        if source.can_generate():
            source.generation_config.to_json_file(Path(draft, "generation_config.json"))
        files = sorted(Path(draft).iterdir())
        for file in files:
            if (target / file.name).is_dir():
                raise IsADirectoryError(f"Cannot write {target / file.name}: it is a folder.")
        for file in files:
            file.replace(target / file.name)
    for stale in [file for pattern in _STALE for file in target.glob(pattern)]:
        stale.unlink()


def _contents(model: Any) -> tuple[Any, dict[str, Tensor]]:
    config, state, schemes = copy.deepcopy(model.config), model.state_dict(), {}
    naming = Naming(model)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, (QuantLinear, QuantEmbedding)):
            weight: Any = module.weight
            for part in weight.state_dict():
                del state[f"{name}.weight.{part}"]
            schemes[name], tensors = compressed.written(
                name, weight, isinstance(module, nn.Embedding)
            )
            state |= tensors
    if schemes:
        config.quantization_config = compressed.settings_of(schemes)

    for name in (*state, *(f"{layer}.weight" for layer in schemes)):
        if naming.is_rearranged(name):
            raise ValueError(f"Cannot save {name}: transformers would rearrange it when loading.")

    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    if any(name.rpartition(".weight")[0] in schemes for pair in ties.items() for name in pair):
        # transformers ties dense weights alone. In an encoder-decoder, the flag also scales logits.
        if not config.is_encoder_decoder:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    else:
        state = {n: t for n, t in state.items() if n not in ties or not t.equal(state[ties[n]])}
    stored, tensors = set(), {}
    for name, tensor in state.items():
        tensor = tensor.cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if address in stored else tensor
        stored.add(address)
    return config, tensors
