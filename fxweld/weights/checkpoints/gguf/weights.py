"""Reads a GGUF file's tensors as the weights of a model. Each is used, or refused by name."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from fxweld.formats.quantized import select_rows
from fxweld.operands import Quantized
from fxweld.weights import experts, slots
from fxweld.weights.checkpoints.gguf import configs, ggml_types
from fxweld.weights.checkpoints.gguf.files import Stored
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.checkpoints.settings import Settings

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The tensors that make up each stack of experts.
_STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class _Source(NamedTuple):
    """Where a key's values come from. Its rows are those of the tensors, one after another."""

    tensors: Sequence[Stored]
    shape: tuple[int, ...]  # of the model's tensor; for experts' weights, as [experts, N, K]
    places: Tensor | None = None  # the model's row for each of those, unless it is the same

    @property
    def stays_packed(self) -> bool:
        types = {each.type.name for each in self.tensors}
        return len(types) == 1 and types <= ggml_types.TYPES.keys()


def read(
    naming: Naming, metadata: Settings, tensors: Mapping[str, Stored], dtype: torch.dtype
) -> tuple[dict[str, Quantized], dict[str, Tensor]]:
    """Returns the weights that stay packed, and the other tensors, by their keys in the model."""
    sources, own = dict(_sources(naming, metadata, dict(tensors))), slots.by_key(naming.model)
    # Experts are quantized whole, or not at all.
    dense = {
        own[key].module for key, source in sources.items() if key in own and not source.stays_packed
    }
    offset = configs.architecture_of(metadata)[1].norm_offset
    packed, state, widened = {}, {}, list[Stored]()
    for key, source in sources.items():
        if key in own and own[key].module not in dense:
            packed[key] = _packed(source)
            continue
        is_norm = key.endswith("norm.weight")
        values = _dense(source, torch.float32 if len(source.shape) == 1 else dtype)
        is_transposed = key in own and own[key].is_stack and own[key].module.is_transposed
        state[key] = (
            values - offset if is_norm else values.mT.contiguous() if is_transposed else values
        )
        widened += [each for each in source.tensors if each.type.name not in FLOATS]
    if widened:
        types = ", ".join(sorted({each.type.name for each in widened}))
        before = sum(each.size for each in widened)
        after = sum(each.rows * each.shape[-1] for each in widened) * dtype.itemsize
        warnings.warn(
            f"{metadata.file}: {len(widened)} tensors of {types} are dequantized, for want of a "
            f"kernel. They take {after / 1e6:,.1f} MB instead of {before / 1e6:,.1f}, and as much "
            "longer to read at each token.",
            stacklevel=4,
        )
    return packed, state


def _sources(
    naming: Naming, metadata: Settings, tensors: dict[str, Stored]
) -> Iterator[tuple[str, _Source]]:
    name, architecture = configs.architecture_of(metadata)
    config = naming.model.config
    (code,) = (code for code, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)

    def take(key: str, name: str | None, shape: Sequence[int]) -> Stored:
        if name not in tensors:
            raise ValueError(f"{metadata.file}: the tensor {name or key} is missing.")
        stored = tensors.pop(name)
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            stored.fail(f"has shape {list(stored.shape)}, and must have {list(shape)}")
        return stored

    for key, parameter in naming.model.named_parameters():
        path, _, own = key.rpartition(".")
        module, shape = naming.modules[path], tuple(parameter.shape)
        if experts.is_experts(module):
            parts, layer = _STACKS[own.removesuffix("_bias")], path.split(".")[2]
            kind = "bias" if own.endswith("_bias") else "weight"
            shape = shape if kind == "bias" else tuple(experts.matrices_of(module, own).shape)
            each = shape[0], shape[1] // len(parts), *shape[2:]
            stored = [take(key, f"blk.{layer}.ffn_{part}_exps.{kind}", each) for part in parts]
            rows = torch.arange(shape[0] * shape[1]).view(shape[0], -1)
            by_part = (
                rows.chunk(len(parts), 1)
                if module.is_concatenated
                else rows.view(-1, len(parts)).unbind(1)
            )
            yield key, _Source(stored, shape, torch.cat([part.flatten() for part in by_part]))
            continue
        whole = key if own in ("weight", "bias") else f"{key}.weight"
        found = take(key, names.get_name(whole, try_suffixes=(".weight", ".bias")), shape)
        places = None
        if architecture.rotates_pairs and found.name.split(".")[-2] in ("attn_q", "attn_k"):
            places = torch.arange(shape[0]).view(-1, 2, config.head_dim // 2).mT.flatten()
        yield key, _Source([found], shape, places)
    for left in tensors.values():
        left.fail(f"has no place in {type(naming.model).__name__}")


def _dense(source: _Source, dtype: torch.dtype) -> Tensor:
    parts = [each.dense(dtype) for each in source.tensors]
    if source.places is None:
        return parts[0].view(source.shape)
    rows = torch.cat(parts).view(len(source.places), -1)
    return rows[source.places.argsort()].view(source.shape)


def _packed(source: _Source) -> Quantized:
    count, first, whole = sum(each.rows for each in source.tensors), 0, None
    places = torch.arange(count) if source.places is None else source.places
    for stored in source.tensors:
        for rows in stored.chunks():
            part = ggml_types.converted(stored.type.name, rows)
            if not all(t.isfinite().all() for t in part[1:3] if t is not None):
                stored.fail("has scales that are not finite")
            whole = whole or select_rows(part, lambda table: table.new_empty(count, table.shape[1]))
            for table, values in zip(whole[:3], part[:3], strict=True):
                if table is not None and values is not None:
                    table.index_copy_(0, places[first : first + len(rows)], values)
            first += len(rows)
    assert whole
    return whole
