"""llama.cpp as a peer. It needs two optional packages."""

import ctypes
import importlib.util
import itertools
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

PACKAGES = "llama_cpp", "gguf"


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, PACKAGES))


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
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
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
