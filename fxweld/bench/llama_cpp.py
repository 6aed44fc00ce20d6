"""llama.cpp as a peer, on the weights of a transformers Llama. It needs two optional packages."""

import ctypes
import importlib.util
import itertools
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PACKAGES = "llama_cpp", "gguf"


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, PACKAGES))


def _interleaved(weight: Tensor, heads: int) -> Tensor:
    """llama.cpp rotates adjacent pairs, where transformers rotates halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def write(model: "PreTrainedModel", path: Path) -> Path:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():
        weight, layer = parameter.detach().cpu(), name.split(".")[-2]
        own = names.get_name(name, try_suffixes=(".weight",))
        if weight.dim() == 1:
            writer.add_tensor(own, weight.float().numpy())
            continue
        weight = _interleaved(weight, heads[layer]) if layer in heads else weight
        bits = weight.bfloat16().view(torch.uint8).numpy()
        writer.add_tensor(own, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _library() -> ModuleType:
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


def quantized(path: Path, mixture: str) -> Path:
    """Quantizes a GGUF file, as "Q4_0" or the like, with llama.cpp's quantizer and its defaults."""
    library, result = _library(), path.with_suffix(f".{mixture}.gguf")
    settings = library.llama_model_quantize_default_params()
    settings.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{mixture}")
    if library.llama_model_quantize(bytes(path), bytes(result), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {path}")
    return result


class Engine:
    """Greedy decoding through the C interface, so that the peer pays for no Python wrapper."""

    def __init__(self, path: Path, capacity: int) -> None:
        self.library = library = _library()
        self.model = library.llama_model_load_from_file(
            bytes(path), library.llama_model_default_params()
        )
        settings = library.llama_context_default_params()
        settings.n_ctx = settings.n_batch = capacity
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self.context = library.llama_init_from_model(self.model, settings)
        self.vocab_size = library.llama_vocab_n_tokens(library.llama_model_get_vocab(self.model))
        self._held: list[int] = []  # the tokens in its cache, after `choices`

    def choices(self, ids: Sequence[int], first: int) -> list[int]:
        """The greedy token after each of `ids` from `first` on. It reads only what it lacks."""
        library, alike = self.library, map(operator.eq, self._held, ids[:first])
        kept = sum(itertools.takewhile(bool, alike))
        library.llama_memory_seq_rm(library.llama_get_memory(self.context), 0, kept, -1)
        own = ids[kept:]
        tokens = (library.llama_token * len(own))(*own)
        wanted = (ctypes.c_int8 * len(own))(*(place >= first for place in range(kept, len(ids))))
        batch = library.llama_batch_get_one(tokens, len(own))
        batch.logits = wanted
        if library.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp could not decode")
        self._held = list(ids)
        return [int(self._row(i).numpy().argmax()) for i in range(first - kept, len(own))]

    def logits(self, ids: Sequence[int]) -> Tensor:
        """Returns the logits of the last of these tokens, which follow those already seen."""
        tokens = (self.library.llama_token * len(ids))(*ids)
        if self.library.llama_decode(
            self.context, self.library.llama_batch_get_one(tokens, len(ids))
        ):
            raise RuntimeError("llama.cpp could not decode")
        return self._row(-1)

    def _row(self, place: int) -> Tensor:
        first = ctypes.addressof(self.library.llama_get_logits_ith(self.context, place).contents)
        floats = (ctypes.c_float * self.vocab_size).from_address(first)
        return torch.frombuffer(floats, dtype=torch.float32)

    def generate(self, ids: Sequence[int], count: int, on_token: Callable[[], None]) -> None:
        self.library.llama_memory_clear(self.library.llama_get_memory(self.context), False)
        for _ in range(count):
            ids = [int(self.logits(ids).numpy().argmax())]
            on_token()

    def close(self) -> None:
        self.library.llama_free(self.context)
        self.library.llama_model_free(self.model)
