"""What the formats share: fields packed into int32, zero points, and activation order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxweld.weights import quantized
from fxweld.weights.checkpoints.files import Settings, Tensors
from fxweld.weights.quantized import BY_CHANNEL, ENCODINGS, GROUPS, Quantized

WORDS = (torch.int32,)
UNSIGNED = {4: "uint4", 8: "uint8"}


class Place(NamedTuple):
    """A quantized layer, under its name in the checkpoint."""

    name: str
    module: Any
    features: int
    depth: int


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def bytes_of(words: Tensor) -> Tensor:
    return words.contiguous().unsqueeze(-1).flatten().view(torch.uint8).view(len(words), -1)


def fields_of(words: Tensor, bits: int, count: int) -> Tensor:
    """int32 [R, words] -> uint8 [R, count]. A word's first field is its lowest."""
    return (quantized.unpack(bytes_of(words)) if bits == 4 else bytes_of(words))[:, :count]


def codes_of(words: Tensor, bits: int, depth: int) -> Tensor:
    """Rows of words are rows of our codes already."""
    return bytes_of(words)[:, : quantized.row_bytes(depth, UNSIGNED[bits])].contiguous()


def words_of(packed: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(packed, (0, -packed.shape[1] % 4))
    return padded.contiguous().flatten().view(torch.int32).view(len(packed), -1)


def group_of(settings: Settings, key: str, size: int, place: Place) -> int:
    if size in GROUPS:
        return size
    if size != -1 and size < place.depth:
        settings.fail(key, f"is {size}, and fxweld supports 32, 64, 128 and whole rows")
    return BY_CHANNEL


def assemble(codes: Tensor, scales: Tensor, zeros: Any, encoding: str, group: int) -> Quantized:
    """Drops zero points that all have the default value."""
    if zeros is not None and zeros.eq(ENCODINGS[encoding].zero).all():
        zeros = None
    zeros = None if zeros is None else zeros.clone(memory_format=torch.contiguous_format)
    return Quantized(codes, scales.contiguous(), zeros, None, encoding, group)


def in_order(weight: Quantized, tensors: Tensors, name: str, depth: int) -> Quantized:
    """Sorts the columns by the group that the tensor `name` gives each."""
    groups = tensors.take(name, (torch.int32, torch.int64), (depth,)).long()
    count = quantized.group_count(depth, weight.group)
    if groups.min() < 0 or groups.max() >= count:
        worst = int(groups.min() if groups.min() < 0 else groups.max())
        tensors.fail(name, f"holds {worst}, which is out of range for {count} groups")
    ascending, order = groups.sort(stable=True)
    if not ascending.equal(torch.arange(depth) // (weight.group or depth)):
        tensors.fail(name, f"does not put {weight.group} columns in each group")
    if groups.equal(ascending):
        return weight
    if ENCODINGS[weight.encoding].bits == 4:
        codes = quantized.pack(quantized.unpack(weight.codes)[:, order])
    else:
        codes = weight.codes[:, order].contiguous()
    return weight._replace(codes=codes, order=order.int())
