"""The tokenizer in a GGUF file."""

from typing import TYPE_CHECKING

from fxweld.weights.checkpoints.gguf import files

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load(source: str, name: str) -> "PreTrainedTokenizerBase":
    # AutoTokenizer would first take seconds to read the config, only to choose this class.
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(source, gguf_file=files.parts_of(name)[0])
