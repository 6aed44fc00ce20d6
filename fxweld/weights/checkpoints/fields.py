"""The formats share this code for fields packed into int32, zero points and activation order."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxweld.formats import planes, quantized
from fxweld.formats.encodings import ENCODINGS
from fxweld.formats.quantized import BY_CHANNEL, GROUPS
from fxweld.operands import Quantized
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.settings import Merged, Settings

WORDS = (torch.int32,)
UNSIGNED = {4: "uint4", 8: "uint8"}
# The settings by which GPTQModel and auto-round ask for more than a matmul in each layer.
TRANSFORMS = ("rotation", "adapter", "rotation_config", "spinquant_config")


class StoredLayer(NamedTuple):
    """Describes a quantized layer. A writer's settings may call it by either of its names."""

    name: str  # in the checkpoint
    path: str  # in the model
    module: nn.Module
    out_features: int
    in_features: int
    key: str  # of the model's weight that it fills, alone or as one of an expert's layers
    place: int = 0  # among the layers that fill that weight
    parts: int = 1  # the number of those layers


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def bytes_of(words: Tensor) -> Tensor:
    return words.contiguous().unsqueeze(-1).flatten().view(torch.uint8).view(len(words), -1)


def fields_of(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpacks int32 [R, words] into uint8 [R, count]. A word's first field is its lowest."""
    return (planes.unpack(bytes_of(words)) if bits == 4 else bytes_of(words))[:, :count]


def codes_of(words: Tensor, bits: int, in_features: int) -> Tensor:
    """Rows of words are rows of our codes already."""
    return bytes_of(words)[:, : quantized.row_bytes(in_features, UNSIGNED[bits])].contiguous()


def words_of(packed: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(packed, (0, -packed.shape[1] % 4))
    return padded.contiguous().flatten().view(torch.int32).view(len(packed), -1)


def group_of(settings: Settings, key: str, size: int, layer: StoredLayer) -> int:
    if size in GROUPS:
        return size
    if size != -1 and size < layer.in_features:
        settings.fail(key, f"is {size}, and fxweld supports 32, 64, 128 and whole rows")
    return BY_CHANNEL


def stated_group(settings: Settings, layer: StoredLayer, tensors: Tensors) -> int:
    """Where none is stated, readers take 128 or whole rows, and the scales show which."""
    has_one = tensors.shapes.get(f"{layer.name}.scales", ())[:1] == (1,)
    size = settings.get("group_size", int, -1 if has_one else 128)
    return group_of(settings, "group_size", size, layer)


def with_overrides(settings: Merged, layer: StoredLayer) -> Merged:
    """Returns the layer's settings, led by those of the first matching pattern in `dynamic`."""
    for name in (layer.name, layer.path):
        for key in settings.get("dynamic", dict, {}):
            pattern = settings.pattern("dynamic", key.removeprefix("+:").removeprefix("-:"))
            if pattern.match(name):
                dynamic = settings.within("dynamic")
                own = [dynamic.within(key)] if dynamic.values[key] else []
                return Merged([*own, *settings.sources])
    return settings


def assemble(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, encoding: str, group: int
) -> Quantized:
    """Drops zero points that all have the default value."""
    if zeros is not None and zeros.eq(ENCODINGS[encoding].zero or 0).all():
        zeros = None
    zeros = None if zeros is None else zeros.clone(memory_format=torch.contiguous_format)
    return Quantized(codes, scales.contiguous(), zeros, None, encoding, group)


def by_channel(table: Tensor, rows: int, layer: StoredLayer) -> Tensor:
    """Repeats a table of which `rows` output channels share each row."""
    return table.repeat_interleave(rows, 0)[: layer.out_features]


def fp4(encoding: str, nibbles: Tensor, factors: Tensor, scale: Tensor | float = 1.0) -> Quantized:
    """Takes E2M1 codes, two a byte; a byte for each block's scale; and the whole layer's scale."""
    codes = torch.cat([nibbles, factors.view(torch.uint8)], 1)
    scales = torch.ones(len(codes), 1, dtype=torch.float32) * scale
    return Quantized(codes, scales, None, None, encoding, BY_CHANNEL)


def take_fp4(
    tensors: Tensors, layer: StoredLayer, encoding: str, codes: str, scale: Tensor | float = 1.0
) -> Quantized:
    """Reads the tensor that is named `codes` within the layer, and the `weight_scale` beside it."""
    e, n = ENCODINGS[encoding], layer.out_features
    low, _, blocks, _ = planes.widths(e, layer.in_features)
    nibbles = tensors.take(f"{layer.name}.{codes}", [torch.uint8], (n, low))
    return fp4(
        encoding,
        nibbles,
        take_factors(tensors, f"{layer.name}.weight_scale", e.block_dtype, (n, blocks)),
        scale,
    )


def take_factors(tensors: Tensors, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    factors = tensors.take(name, [dtype, torch.uint8], shape).view(dtype)
    if factors.isnan().any():
        tensors.fail(name, "is not finite")
    return factors


def in_order(weight: Quantized, tensors: Tensors, name: str, in_features: int) -> Quantized:
    """Sorts the columns by the group that the tensor `name` gives each."""
    groups = tensors.take(name, (torch.int32, torch.int64), (in_features,)).long()
    count = quantized.group_count(in_features, weight.group)
    if groups.min() < 0 or groups.max() >= count:
        worst = int(groups.min() if groups.min() < 0 else groups.max())
        tensors.fail(name, f"holds {worst}, which is out of range for {count} groups")
    ascending, order = groups.sort(stable=True)
    if not ascending.equal(torch.arange(in_features) // (weight.group or in_features)):
        tensors.fail(name, f"does not put {weight.group} columns in each group")
    if groups.equal(ascending):
        return weight
    if ENCODINGS[weight.encoding].bits == 4:
        codes = planes.pack(planes.unpack(weight.codes)[:, order])
    else:
        codes = weight.codes[:, order].contiguous()
    return weight._replace(codes=codes, order=order.int())
