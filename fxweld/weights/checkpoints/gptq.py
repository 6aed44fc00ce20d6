"""GPTQ: qweight [K / fields, N], scales [G, N], qzeros [G, N / fields] and g_idx [K]."""

import re

from torch import Tensor

from fxweld.weights import quantized
from fxweld.weights.checkpoints import fields
from fxweld.weights.checkpoints.fields import UNSIGNED, WORDS, Place, word_count
from fxweld.weights.checkpoints.files import Settings, Tensors
from fxweld.weights.quantized import Quantized

_VERSIONS = ("gptq", "gptq_v2")
# GPTQModel takes v1's ones from a whole word at once, up to this release at least.
_BORROWS_UNTIL = (7, 7)


class Gptq:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.refuse("is_marlin_format", "rotation", "adapter")
        settings.get("pack_dtype", ("int32",), None)
        settings.get("bits", UNSIGNED)
        # Writers that name no version came before the second.
        named = settings.get("format", _VERSIONS, "gptq")
        self.is_v1 = settings.get("checkpoint_format", _VERSIONS, named) == "gptq"
        writer = str(settings.get("meta", dict, {}).get("quantizer"))
        release = re.search(r"gptqmodel:(\d+)\.(\d+)", writer)
        self.gptqmodel = tuple(map(int, release.groups())) if release else None

    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        layer, _, part = name.rpartition(".")
        return layer if part in ("qweight", "qzeros") else None

    def _settings_for(self, name: str) -> Settings:
        """With the overrides of the first pattern in `dynamic` that matches."""
        own = self.settings
        for pattern in own.get("dynamic", dict, {}):
            if own.matches("dynamic", pattern.removeprefix("+:").removeprefix("-:"), name):
                overrides = own.within("dynamic").get(pattern, dict, {})
                return Settings(own.values | overrides, own.file, own.path)
        return own

    def read(self, place: Place, tensors: Tensors) -> Quantized:
        name, _, features, depth = place
        settings = self._settings_for(name)
        bits = settings.get("bits", UNSIGNED)
        group = fields.group_of(settings, "group_size", settings.get("group_size", int), place)
        count = quantized.group_count(depth, group)
        words = tensors.take(f"{name}.qweight", WORDS, (word_count(depth, bits), features))
        scales = tensors.take_scales(f"{name}.scales", (count, features))
        zeros = self._zeros(tensors, f"{name}.qzeros", bits, count, features)
        codes = fields.codes_of(words.t(), bits, depth)
        weight = fields.assemble(codes, scales.t(), zeros.t(), UNSIGNED[bits], group)
        if f"{name}.g_idx" in tensors or settings.get("desc_act", bool, False):
            return fields.in_order(weight, tensors, f"{name}.g_idx", depth)
        return weight

    def _zeros(self, tensors: Tensors, name: str, bits: int, count: int, features: int) -> Tensor:
        """v1 stores each zero point less one. Writers differ in whether a 0 then borrows."""
        stored = tensors.take(name, WORDS, (count, word_count(features, bits)))
        by_field = (fields.fields_of(stored, bits, features) + int(self.is_v1)) & (2**bits - 1)
        if not (self.is_v1 and self.gptqmodel):
            return by_field
        by_word = fields.fields_of(stored + (2**32 - 1) // (2**bits - 1), bits, features)
        if self.gptqmodel > _BORROWS_UNTIL and not by_word.equal(by_field):
            tensors.fail(name, "has a 0, which this GPTQModel may store in two ways: save it as v2")
        return by_word
