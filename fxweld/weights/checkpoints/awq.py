"""AWQ, in its GEMM layout: qweight [K, N / 8], scales [G, N] and qzeros [G, N / 8]."""

from torch import Tensor

from fxweld.weights import quantized
from fxweld.weights.checkpoints import fields
from fxweld.weights.checkpoints.fields import WORDS, Place
from fxweld.weights.checkpoints.files import Settings, Tensors
from fxweld.weights.quantized import Quantized

# A word's nibbles hold the columns 0, 2, 4, 6, 1, 3, 5, 7. This is where each column is.
_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # AutoAWQ's own quant_config.json has other names.
        legacy = "w_bit" in settings.values
        self.group_key = "q_group_size" if legacy else "group_size"
        settings.get("w_bit" if legacy else "bits", (4,))
        for key in ("version", "format", "checkpoint_format"):
            settings.get(key, ("gemm", "GEMM"), None)
        settings.refuse("rotation", "adapter")
        if settings.values.get("backend") == "llm-awq":
            settings.fail("backend", "is 'llm-awq', and fxweld supports AutoAWQ's layout")

    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        layer, _, part = name.rpartition(".")
        return layer if part in ("qweight", "qzeros") else None

    def read(self, place: Place, tensors: Tensors) -> Quantized:
        name, _, features, depth = place
        size = self.settings.get(self.group_key, int)
        group = fields.group_of(self.settings, self.group_key, size, place)
        count, width = quantized.group_count(depth, group), fields.word_count(features, 4)

        def by_feature(words: Tensor) -> Tensor:
            nibbles = fields.fields_of(words, 4, 8 * width).unflatten(1, (width, 8))
            return nibbles[..., _NIBBLE_OF_COLUMN].flatten(1)[:, :features].t()

        codes = quantized.pack(by_feature(tensors.take(f"{name}.qweight", WORDS, (depth, width))))
        scales = tensors.take_scales(f"{name}.scales", (count, features))
        zeros = by_feature(tensors.take(f"{name}.qzeros", WORDS, (count, width)))
        return fields.assemble(codes, scales.t(), zeros, "uint4", group)
