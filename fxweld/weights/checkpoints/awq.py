"""AWQ, in its GEMM layout: qweight [K, N / 8], scales [G, N] and qzeros [G, N / 8]."""

import re

from torch import Tensor, nn

from fxweld.formats import planes, quantized
from fxweld.operands import Quantized
from fxweld.weights import layers
from fxweld.weights.checkpoints import fields
from fxweld.weights.checkpoints.fields import WORDS, StoredLayer
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.checkpoints.settings import Merged

# A word's nibbles hold the columns 0, 2, 4, 6, 1, 3, 5, 7. This is where each column is.
_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
# What models call the module of an MLP's activation.
_ACTIVATION = re.compile(r"act|gelu")


class Awq:
    def __init__(self, settings: Merged) -> None:
        self.settings = settings
        settings.refuse(*fields.TRANSFORMS)
        for source in settings.sources:
            for key in ("version", "format", "checkpoint_format"):
                source.get(key, ("gemm",), None)
            if source.values.get("backend") == "llm-awq":
                source.fail("backend", "is 'llm-awq', and fxweld supports AutoAWQ's layout")

    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        layer, _, part = name.rpartition(".")
        return layer if part in ("qweight", "qzeros") else None

    def read(self, layer: StoredLayer, tensors: Tensors) -> Quantized:
        name, out_features, in_features = layer.name, layer.out_features, layer.in_features
        settings = fields.with_overrides(self.settings, layer)
        settings.get("bits", (4,), 4)
        group = fields.stated_group(settings, layer, tensors)
        count, width = quantized.group_count(in_features, group), fields.word_count(out_features, 4)

        def by_channel(words: Tensor) -> Tensor:
            nibbles = fields.fields_of(words, 4, 8 * width).unflatten(1, (width, 8))
            return nibbles[..., _NIBBLE_OF_COLUMN].flatten(1)[:, :out_features].t()

        codes = planes.pack(
            by_channel(tensors.take(f"{name}.qweight", WORDS, (in_features, width)))
        )
        scales = tensors.take_scales(f"{name}.scales", (count, out_features))
        zeros = by_channel(tensors.take(f"{name}.qzeros", WORDS, (count, width)))
        return fields.assemble(codes, scales.t(), zeros, "uint4", group)


class ScaledActivation(nn.Module):
    """Where no norm or matmul comes before a layer, AWQ's scales divide the activation.

    They differ within a group of the next layer's columns, so they cannot be folded into it.
    """

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)
        self.train(act.training)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales


def take_activation_scales(naming: Naming, tensors: Tensors) -> dict[str, Tensor]:
    """Returns the scales by the path of the activation that they divide, unless all are 1."""
    found = {}
    for name in tensors:
        owner, _, part = name.rpartition(".")
        if part != "scales" or (path := naming.path_of(owner)) is None:
            continue
        parent, _, own = path.rpartition(".")
        if not _ACTIVATION.search(own) or naming.modules[path].state_dict():
            continue
        # The MLP's last layer takes the activation, so its K is the scales' length.
        mlp = naming.modules[parent].children()
        widths = [layers.matrix_of(each).shape[1:] for each in mlp if layers.is_linear(each)]
        scales = tensors.take_scales(name, *map(tuple, reversed(widths)))
        if not scales.all():
            tensors.fail(name, "divides the activation by 0")
        if scales.ne(1).any():
            found[path] = scales
    return found
