"""compressed-tensors, read and written.

pack-quantized     weight_packed int32 [N, K / fields], offset to be unsigned; weight_shape;
                   weight_zero_point int32 [N / fields, G], packed down the columns
the other three    weight int8 or fp8 [N, K]; weight_zero_point of that dtype
all                weight_scale [N, G]; in older files, weight_g_idx [K]
"""

from typing import Any

import torch
from torch import Tensor

from fxweld.weights import quantized
from fxweld.weights.checkpoints import fields
from fxweld.weights.checkpoints.fields import UNSIGNED, WORDS, Place, word_count
from fxweld.weights.checkpoints.files import Settings, Tensors
from fxweld.weights.layers import QuantWeight
from fxweld.weights.quantized import BY_CHANNEL, ENCODINGS, Quantized

_PACKED, _NAIVE, _MIXED = "pack-quantized", "naive-quantized", "mixed-precision"
_FORMATS = (_PACKED, _NAIVE, "int-quantized", "float-quantized")
# These serve a runtime that rounds activations or the cache to fixed scales.
_UNUSED = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "k_zero_point", "v_zero_point"),
)


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.refuse("transform_config", "moe_sparsity_config")
        if settings.get("sparsity_config", dict, None):
            settings.within("sparsity_config").get("format", ("dense",))
        self.format = settings.get("format", (*_FORMATS, _MIXED))
        groups = settings.within("config_groups")
        self.schemes = [groups.within(name) for name in groups.values]

    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        layer, _, part = name.rpartition(".")
        if part in _UNUSED:
            tensors.take(name)
        holds_codes = part == "weight" and tensors.stored_dtype(name) in ("I8", "F8_E4M3")
        return layer if holds_codes or part in ("weight_packed", "weight_scale") else None

    def _scheme_for(self, place: Place) -> Settings:
        """A layer's own name comes first, then patterns, then its class."""
        classes = [kind.__name__ for kind in type(place.module).__mro__]
        matching = [
            ((2 if target in classes else int(target.startswith("re:")), target), scheme)
            for scheme in self.schemes
            for target in map(str, scheme.get("targets", list))
            if target in (place.name, *classes)
            or (target.startswith("re:") and scheme.matches("targets", target[3:], place.name))
        ]
        if not matching:
            self.settings.fail("config_groups", f"has no scheme for {place.name}")
        return min(reversed(matching), key=lambda match: match[0])[1]

    def read(self, place: Place, tensors: Tensors) -> Quantized:
        name, _, features, depth = place
        scheme = self._scheme_for(place)
        own = scheme.get("format", _FORMATS, *([] if self.format == _MIXED else [self.format]))
        settings = scheme.within("weights")
        is_float = settings.get("type", ("int",) if own == _PACKED else ("int", "float")) == "float"
        bits = settings.get("num_bits", (8,) if is_float else UNSIGNED)
        symmetric = settings.get("symmetric", (True,) if is_float else bool, True)
        group, rows = _granularity(settings, place)
        table = -(-features // rows), quantized.group_count(depth, group)
        shapes = [table, (), (1,)] if table == (1, 1) else [table]

        def by_feature(values: Tensor) -> Tensor:
            return values.reshape(table).repeat_interleave(rows, 0)[:features]

        scales = by_feature(tensors.take_scales(f"{name}.weight_scale", *shapes))
        zeros, zeros_name = None, f"{name}.weight_zero_point"
        encoding = "fp8" if is_float else UNSIGNED[bits]
        if own == _PACKED:
            words = tensors.take(
                f"{name}.weight_packed", WORDS, (features, word_count(depth, bits))
            )
            codes = fields.codes_of(words, bits, depth)
            if (shape := tensors.take(f"{name}.weight_shape").tolist()) != [features, depth]:
                tensors.fail(f"{name}.weight_shape", f"is {shape}, and must be {[features, depth]}")
        elif is_float:
            codes = tensors.take(f"{name}.weight", [torch.float8_e4m3fn], (features, depth))
        else:
            codes = _take_signed(tensors, f"{name}.weight", bits, (features, depth))
            codes = quantized.pack(codes) if bits == 4 else codes
        if symmetric:
            if zeros_name in tensors and tensors.take(zeros_name).float().any():
                tensors.fail(zeros_name, "is not zero, though its scheme is symmetric")
        elif own == _PACKED and rows == 1:
            words = tensors.take(zeros_name, WORDS, (word_count(features, bits), table[1]))
            zeros = fields.fields_of(words.t(), bits, features).t()
        else:
            zeros = by_feature(_take_signed(tensors, zeros_name, bits, *shapes))
        weight = fields.assemble(codes.view(torch.uint8), scales, zeros, encoding, group)
        is_ordered = settings.values.get("actorder") in (True, "group", "dynamic")
        if is_ordered or f"{name}.weight_g_idx" in tensors:
            return fields.in_order(weight, tensors, f"{name}.weight_g_idx", depth)
        return weight


def _take_signed(tensors: Tensors, name: str, bits: int, *shapes: Any) -> Tensor:
    codes = tensors.take(name, [torch.int8], *shapes).view(torch.uint8) + 2 ** (bits - 1)
    if int(codes.max()) >= 2**bits:
        tensors.fail(name, f"holds a value that needs more than {bits} bits")
    return codes


def _granularity(settings: Settings, place: Place) -> tuple[int, int]:
    """The columns and the rows that share a scale."""
    strategy = settings.get("strategy", ("tensor", "channel", "group", "block"))
    if strategy == "group":
        return fields.group_of(settings, "group_size", settings.get("group_size", int), place), 1
    if strategy != "block":
        return BY_CHANNEL, place.features if strategy == "tensor" else 1
    block = settings.get("block_structure", list)
    if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
        settings.fail("block_structure", f"is {block}, and must be [rows, columns]")
    return fields.group_of(settings, "block_structure", block[1], place), min(
        block[0], place.features
    )


def written(
    name: str, weight: QuantWeight, is_table: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A layer's scheme, and its tensors. transformers cannot open a packed embedding table."""
    (features, depth), bits = weight.shape, ENCODINGS[weight.encoding].bits
    if weight.group and depth % weight.group:
        raise ValueError(
            f"Cannot save {name}: groups of {weight.group} do not divide its {depth} columns, and "
            "compressed-tensors has no ragged groups."
        )
    if weight.order is not None:
        raise ValueError(
            f"Cannot save {name}: it has an activation order, which compressed-tensors has dropped."
        )
    codes, zeros = weight.codes, weight.zeros
    tensors = {"weight_scale": weight.scales}
    if weight.encoding == "fp8":
        tensors["weight"] = codes.view(torch.float8_e4m3fn)
    elif is_table:
        signed = {"weight": quantized.unpack(codes)[:, :depth] if bits == 4 else codes}
        signed |= {} if zeros is None else {"weight_zero_point": zeros}
        tensors |= {part: (t - 2 ** (bits - 1)).view(torch.int8) for part, t in signed.items()}
    else:
        tensors["weight_packed"] = fields.words_of(codes)
        tensors["weight_shape"] = torch.tensor([features, depth])
        if zeros is not None:
            by_group = quantized.pack(zeros.t()) if bits == 4 else zeros.t()
            tensors["weight_zero_point"] = fields.words_of(by_group).t()
    settings = {
        "num_bits": bits,
        "type": "float" if weight.encoding == "fp8" else "int",
        "symmetric": zeros is None,
        "strategy": "group" if weight.group else "channel",
        "group_size": weight.group or None,
    }
    scheme = {"format": _NAIVE if "weight" in tensors else _PACKED, "weights": settings}
    return scheme, {f"{name}.{part}": tensor for part, tensor in tensors.items()}


def settings_of(schemes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The model's quantization_config, from each layer's scheme."""
    groups: dict[str, dict[str, Any]] = {}
    for name, scheme in schemes.items():
        groups.setdefault(repr(scheme), {**scheme, "targets": []})["targets"].append(name)
    formats = {scheme["format"] for scheme in schemes.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else _MIXED,
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
        "ignore": [],
    }
