"""Reads and writes the compressed-tensors format.

pack-quantized     weight_packed int32 [N, K / fields], offset to be unsigned; weight_shape;
                   weight_zero_point int32 [N / fields, G], packed down the columns
the unpacked three weight int8 or fp8 [N, K]; weight_zero_point of that dtype
the two of fp4     weight_packed uint8 [N, K / 2]; for NVFP4, weight_global_scale, a divisor
all                weight_scale [N, G]; in older files, weight_g_idx [K]

The format's own package parses the schemes and matches their targets. It takes about a second to
import, so that waits for a checkpoint that needs it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.formats import planes, quantized
from fxweld.formats.encodings import ENCODINGS
from fxweld.formats.quantized import BY_CHANNEL
from fxweld.operands import Quantized
from fxweld.weights.checkpoints import fields
from fxweld.weights.checkpoints.fields import UNSIGNED, WORDS, StoredLayer, word_count
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.settings import Merged, Settings

_PACKED, _NAIVE, _MIXED = "pack-quantized", "naive-quantized", "mixed-precision"
_FP4 = {"mxfp4": "mxfp4-pack-quantized", "nvfp4": "nvfp4-pack-quantized"}
# The last three name no layout. A layer's tensors show which of the others it has.
_FORMATS = (
    *(_PACKED, _NAIVE, "int-quantized", "float-quantized", *_FP4.values()),
    *(_MIXED, "dense", "fakequant"),
)
# What a scheme says of the stored weights. Its other fields are about calibration.
_STORAGE = ("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure")


class _Scheme(NamedTuple):
    group: Settings
    weights: Settings  # with the package's defaults and spellings
    is_ordered: bool


def reader(settings: Merged) -> "CompressedTensors | None":
    """Returns None if the weights are dense, and only activations or the KV cache are rounded."""
    settings.refuse("transform_config", "moe_sparsity_config")
    if settings.get("sparsity_config", dict, None):
        settings.within("sparsity_config").get("format", ("dense",))
    settings.get("format", _FORMATS, None)
    schemes = dict(pair for source in reversed(settings.sources) for pair in _schemes(source))
    return CompressedTensors(settings, schemes) if schemes else None


def _schemes(settings: Settings) -> Iterator[tuple[str, _Scheme]]:
    """Yields each target of a scheme that quantizes weights, with that scheme."""
    from compressed_tensors import quantization

    groups = Settings(
        settings.get("config_groups", dict, {}), settings.file, f"{settings.path}config_groups."
    )
    for name, value in groups.values.items():
        if isinstance(value, list):
            try:
                value = quantization.preset_name_to_scheme(name, value).model_dump()
            except (KeyError, ValueError) as error:
                groups.fail(name, f"is no preset scheme with its targets: {error}")
        group = Settings(value, groups.file, f"{groups.path}{name}.")
        if (given := group.get("weights", dict, None)) is None:
            continue
        stated = {key: given[key] for key in _STORAGE if given.get(key) is not None}
        try:
            parsed = quantization.QuantizationArgs(**stated)
        except (ValueError, TypeError) as error:
            group.fail("weights", f"is not valid: {' '.join(str(error).split())}")
        values = parsed.model_dump(mode="json", include=set(_STORAGE))
        # The package no longer knows this order, which published files have.
        is_ordered = str(given.get("actorder")).lower() in ("true", "group", "dynamic")
        scheme = _Scheme(group, Settings(values, group.file, f"{group.path}weights."), is_ordered)
        for target in map(str, group.get("targets", list)):
            if target.startswith("re:"):
                group.pattern("targets", target.removeprefix("re:"))
            yield target, scheme


class CompressedTensors:
    def __init__(self, settings: Settings, schemes: dict[str, _Scheme]) -> None:
        self.settings, self.schemes = settings, schemes

    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        layer, _, part = name.rpartition(".")
        holds_codes = part == "weight" and tensors.stored_dtype(name) in ("I8", "F8_E4M3")
        return layer if holds_codes or part in ("weight_packed", "weight_scale") else None

    def _scheme_for(self, layer: StoredLayer) -> _Scheme:
        """Older writers name modules in their targets, and newer ones the tensors on disk."""
        from compressed_tensors.utils import match_targets

        classes = {kind.__name__ for kind in type(layer.module).__mro__}
        matches = [
            target
            for name in {layer.path, layer.name}
            for target in match_targets(name, layer.module, self.schemes)
        ]
        if not matches:
            self.settings.fail("config_groups", f"has no scheme for {layer.path}")
        # This is the package's order too: a layer's own name, then patterns, then its class.
        return self.schemes[min(matches, key=lambda t: (t in classes, t.startswith("re:"), t))]

    def read(self, layer: StoredLayer, tensors: Tensors) -> Quantized:
        name, out_features, in_features = layer.name, layer.out_features, layer.in_features
        scheme = self._scheme_for(layer)
        scheme.group.get("format", _FORMATS, None)
        settings = scheme.weights
        is_packed = f"{name}.weight_packed" in tensors or f"{name}.weight" not in tensors
        is_float = settings.get("type", ("int", "float")) == "float"
        bits = settings.get("num_bits", (8, 4) if is_float else UNSIGNED)
        symmetric = settings.get("symmetric", (True,) if is_float else bool)
        if is_float and bits == 4:
            if settings.get("group_size", (16, 32)) == 32:
                return fields.take_fp4(tensors, layer, "mxfp4", "weight_packed")
            scale = 1 / tensors.take_scales(f"{name}.weight_global_scale", (1,), ()).float()
            if not scale.isfinite().all():
                tensors.fail(f"{name}.weight_global_scale", "is 0, and it divides the scales")
            return fields.take_fp4(tensors, layer, "nvfp4", "weight_packed", scale)
        group, rows = _granularity(settings, layer)

        # The codes come first, since their shape vouches for the size of all that follows.
        if is_float:
            codes = tensors.take(
                f"{name}.weight", [torch.float8_e4m3fn], (out_features, in_features)
            )
        elif is_packed:
            codes = _take_packed(tensors, layer, bits)
        else:
            codes = _take_signed(tensors, f"{name}.weight", bits, (out_features, in_features))
            codes = planes.pack(codes) if bits == 4 else codes

        table = -(-out_features // rows), quantized.group_count(in_features, group)
        shapes: list[tuple[int, ...]] = [table]
        shapes += [table[:1]] * (table[1] == 1) + [()] * (table == (1, 1))

        def by_channel(values: Tensor) -> Tensor:
            return fields.by_channel(values.reshape(table), rows, layer)

        scales = by_channel(tensors.take_scales(f"{name}.weight_scale", *shapes))
        zeros, zeros_name = None, f"{name}.weight_zero_point"
        if symmetric:
            if zeros_name in tensors and tensors.take(zeros_name).float().any():
                tensors.fail(zeros_name, "is not zero, though its scheme is symmetric")
        # Older writers left the zero points of packed weights unpacked.
        elif is_packed and rows == 1 and tensors.peek(zeros_name).dtype != torch.int8:
            words = tensors.take(zeros_name, WORDS, (word_count(out_features, bits), table[1]))
            zeros = fields.fields_of(words.t(), bits, out_features).t()
        else:
            zeros = by_channel(_take_signed(tensors, zeros_name, bits, *shapes))
        encoding = "fp8" if is_float else UNSIGNED[bits]
        weight = fields.assemble(codes.view(torch.uint8), scales, zeros, encoding, group)

        order = f"{name}.weight_g_idx"
        if order in tensors and tensors.peek(order).eq(-1).all():
            tensors.drop(order)  # the writer made room for an order, and then found none
        elif scheme.is_ordered or order in tensors:
            return fields.in_order(weight, tensors, order, in_features)
        return weight


def _take_packed(tensors: Tensors, layer: StoredLayer, bits: int) -> Tensor:
    name, whole = layer.name, [layer.out_features, layer.in_features]
    words = tensors.take(f"{name}.weight_packed", WORDS, (whole[0], word_count(whole[1], bits)))
    if (shape := tensors.take(f"{name}.weight_shape").tolist()) != whole:
        tensors.fail(f"{name}.weight_shape", f"is {shape}, and must be {whole}")
    return fields.codes_of(words, bits, layer.in_features)


def _take_signed(tensors: Tensors, name: str, bits: int, *shapes: tuple[int, ...]) -> Tensor:
    codes = tensors.take(name, [torch.int8], *shapes).view(torch.uint8) + 2 ** (bits - 1)
    if int(codes.max()) >= 2**bits:
        tensors.fail(name, f"holds a value that needs more than {bits} bits")
    return codes


def _granularity(settings: Settings, layer: StoredLayer) -> tuple[int, int]:
    """Returns how many columns and how many rows share a scale."""
    strategy = settings.get("strategy", ("tensor", "channel", "group", "block"))
    if strategy == "group":
        return fields.group_of(settings, "group_size", settings.get("group_size", int), layer), 1
    if strategy != "block":
        return BY_CHANNEL, layer.out_features if strategy == "tensor" else 1
    rows, columns = settings.get("block_structure", list)
    return fields.group_of(settings, "block_structure", columns, layer), min(
        rows, layer.out_features
    )


def written(
    name: str, weight: Quantized, in_features: int, is_table: bool
) -> tuple[dict[str, object], dict[str, Tensor]]:
    """Returns a layer's scheme and tensors. transformers opens only unpacked embedding tables."""
    encoding = ENCODINGS[weight.encoding]
    out_features, bits = len(weight.codes), encoding.bits
    if weight.encoding in _FP4:
        return _written_in_fp4(name, weight, in_features)
    if encoding.stored_as is None:
        raise ValueError(f"Cannot save {name}: compressed-tensors has no {encoding.scheme}.")
    if weight.group and in_features % weight.group:
        raise ValueError(
            f"Cannot save {name}: groups of {weight.group} do not divide its {in_features} "
            "columns, and compressed-tensors has no ragged groups."
        )
    if weight.order is not None:
        raise ValueError(
            f"Cannot save {name}: it has an activation order, which compressed-tensors has dropped."
        )
    codes, zeros = weight.codes, weight.zeros
    if encoding.dtype == torch.int8:
        # With no zero points, both kinds of code are symmetric.
        codes = codes.view(torch.uint8) ^ 128
        zeros = None if zeros is None else zeros.view(torch.uint8) ^ 128
    tensors = {"weight_scale": weight.scales}
    if encoding.stored_as == "float":
        tensors["weight"] = codes.view(encoding.dtype)
    elif is_table:
        signed = {"weight": planes.unpack(codes)[:, :in_features] if bits == 4 else codes}
        signed |= {} if zeros is None else {"weight_zero_point": zeros}
        tensors |= {part: (t - 2 ** (bits - 1)).view(torch.int8) for part, t in signed.items()}
    else:
        tensors["weight_packed"] = fields.words_of(codes)
        tensors["weight_shape"] = torch.tensor([out_features, in_features])
        if zeros is not None:
            by_group = planes.pack(zeros.t()) if bits == 4 else zeros.t()
            tensors["weight_zero_point"] = fields.words_of(by_group).t()
    settings = {
        "num_bits": bits,
        "type": encoding.stored_as,
        "symmetric": zeros is None,
        "strategy": "group" if weight.group else "channel",
        "group_size": weight.group or None,
    }
    scheme: dict[str, object] = {
        "format": _NAIVE if "weight" in tensors else _PACKED,
        "weights": settings,
    }
    return scheme, {f"{name}.{part}": tensor for part, tensor in tensors.items()}


def _written_in_fp4(
    name: str, weight: Quantized, in_features: int
) -> tuple[dict[str, object], dict[str, Tensor]]:
    e, is_mx = ENCODINGS[weight.encoding], weight.encoding == "mxfp4"
    nibbles, _, factors, _ = weight.codes.split(planes.widths(e, in_features), 1)
    scale = weight.scales[0].float()
    if weight.scales.ne(1 if is_mx else scale).any() or in_features % e.block:
        raise ValueError(
            f"Cannot save {name}: compressed-tensors' {e.scheme} cannot hold its scales."
        )
    stored = torch.uint8 if is_mx else e.block_dtype
    tensors = {"weight_packed": nibbles, "weight_scale": factors.view(stored)}
    tensors |= {} if is_mx else {"weight_global_scale": 1 / scale}
    settings = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "strategy": "group" if is_mx else "tensor_group",
        "group_size": e.block,
        "scale_dtype": str(stored),
    }
    scheme: dict[str, object] = {"format": _FP4[weight.encoding], "weights": settings}
    return scheme, {f"{name}.{part}": tensor for part, tensor in tensors.items()}


def settings_of(schemes: dict[str, dict[str, object]]) -> dict[str, object]:
    """Builds the model's quantization_config from each target's scheme."""
    alike: dict[str, list[str]] = {}
    for name, scheme in schemes.items():
        alike.setdefault(repr(scheme), []).append(name)
    groups = [{**schemes[names[0]], "targets": names} for names in alike.values()]
    formats = {scheme["format"] for scheme in schemes.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else _MIXED,
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": [],
    }
