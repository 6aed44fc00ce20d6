"""The table of weight formats. A row says how to pack, dequantize and multiply such a weight."""

import torch
from torch import Tensor

from fxweld.formats.dense import DenseFormat
from fxweld.formats.encodings import ENCODINGS
from fxweld.formats.format import Format
from fxweld.formats.prepacked import PrepackedFormat
from fxweld.formats.quantized import QuantizedFormat
from fxweld.operands import Dense, Quantized, Weight

FORMATS: dict[str, Format] = {
    "dense": DenseFormat(),
    "prepacked": PrepackedFormat(),
    **{name: QuantizedFormat(name, encoding) for name, encoding in ENCODINGS.items()},
}


def format_of(weight: Weight) -> Format:
    if not isinstance(weight, Quantized):
        return FORMATS["dense" if isinstance(weight, Dense) else "prepacked"]
    if weight.encoding not in ENCODINGS:
        raise ValueError(f"encoding must be one of {list(ENCODINGS)}, not {weight.encoding!r}")
    return FORMATS[weight.encoding]


def dequantize(weight: Weight, in_features: int, dtype: torch.dtype) -> Tensor:
    """The [N, K] matrix that a weight of any format stands for."""
    return format_of(weight).dequantize(weight, in_features, dtype)
