"""GPTQ: qweight [K / fields, N], scales [G, N], qzeros [G, N / fields] and g_idx [K]."""

import re

from torch import Tensor

from fxweld.formats import quantized
from fxweld.operands import Quantized
from fxweld.weights.checkpoints import fields
from fxweld.weights.checkpoints.fields import UNSIGNED, WORDS, StoredLayer, word_count
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.settings import Merged, Settings

# Each version subtracts this from a zero point before it stores it.
_OFFSETS = {"gptq": 1, "gptq_v2": 0}
# GPTQModel takes v1's ones from a whole word at once, up to this release at least.
_BORROWS_UNTIL = (7, 7)


class Gptq:
    def __init__(self, settings: Merged) -> None:
        # These two only add checks of the tensors, so any one file may turn them on.
        claims = [
            Settings({key: True}, source.file, source.path)
            for source in settings.sources
            for key in ("sym", "desc_act")
            if source.get(key, bool, False)
        ]
        self.settings = Merged([*claims, *settings.sources])
        settings.refuse("is_marlin_format", *fields.TRANSFORMS)
        settings.get("pack_dtype", ("int32", "torch.int32"), None)
        settings.get("bits", UNSIGNED)
        labels = {
            version: f"{source.where(key)} is {version!r}"
            for source in settings.sources
            for key in ("format", "checkpoint_format")
            if (version := source.get(key, _OFFSETS, None))
        }
        # Writers that name no version came before the second.
        self.version = next(iter(labels), "gptq")
        # These hold why the version cannot be trusted, and a tensor that depends on it.
        self.doubt = ", but ".join(labels.values()) if len(labels) > 1 else None
        self.asymmetric: str | None = None
        writers = [each.get("meta", dict, {}).get("quantizer") for each in settings.sources]
        release = re.search(r"gptqmodel:(\d+)\.(\d+)", str(writers))
        self.gptqmodel = tuple(map(int, release.groups())) if release else None

    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        layer, _, part = name.rpartition(".")
        return layer if part in ("qweight", "qzeros") else None

    def read(self, layer: StoredLayer, tensors: Tensors) -> Quantized:
        name, out_features, in_features = layer.name, layer.out_features, layer.in_features
        settings = fields.with_overrides(self.settings, layer)
        bits = settings.get("bits", UNSIGNED)
        group = fields.stated_group(settings, layer, tensors)
        count = quantized.group_count(in_features, group)
        words = tensors.take(
            f"{name}.qweight", WORDS, (word_count(in_features, bits), out_features)
        )
        scales = tensors.take_scales(f"{name}.scales", (count, out_features))
        zeros = self._zeros(settings, tensors, f"{name}.qzeros", count, out_features)
        if self.doubt and self.asymmetric:
            cause = f"is asymmetric, so it must be known to be v1 or v2, and {self.doubt}"
            tensors.fail(self.asymmetric, cause)
        codes = fields.codes_of(words.t(), bits, in_features)
        weight = fields.assemble(codes, scales.t(), zeros, UNSIGNED[bits], group)
        if f"{name}.g_idx" in tensors or (group and settings.get("desc_act", bool, False)):
            return fields.in_order(weight, tensors, f"{name}.g_idx", in_features)
        return weight

    def _zeros(
        self, settings: Settings, tensors: Tensors, name: str, count: int, out_features: int
    ) -> Tensor | None:
        """Returns the zero points as [N, G], or None where they are all the middle code."""
        bits, offset = settings.get("bits", UNSIGNED), _OFFSETS[self.version]
        words = tensors.take(name, WORDS, (count, word_count(out_features, bits)))
        stored = fields.fields_of(words, bits, out_features)
        if settings.get("sym", bool, True):
            # The zero point is the middle code, so what is stored shows the true version.
            middle, first = 2 ** (bits - 1), int(stored[0, 0])
            is_uniform = bool(stored.eq(first).all())
            if is_uniform and first in (middle, middle - 1):
                if first != middle - offset:
                    self.doubt = f"{name} contradicts the label {self.version!r}"
                return None
            is_mostly_other = 2 * int(stored.eq(middle - 1 + offset).sum()) > stored.numel()
            if settings.get("sym", bool, False) and (is_uniform or is_mostly_other):
                cause = f"holds zero points that contradict sym: true in {self.version!r}"
                tensors.fail(name, cause)
        self.asymmetric = name
        by_field = (stored + offset) & (2**bits - 1)
        if not (offset and self.gptqmodel):
            return by_field.t()
        # Writers differ in whether a zero point of 0 borrows from the next field.
        by_word = fields.fields_of(words + (2**32 - 1) // (2**bits - 1), bits, out_features)
        if self.gptqmodel > _BORROWS_UNTIL and not by_word.equal(by_field):
            tensors.fail(name, "has a 0, which this GPTQModel may store in two ways: save it as v2")
        return by_word.t()
