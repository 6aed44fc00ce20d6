"""Drops or refuses the tensors that the model does not expect. None that matters is dropped."""

import re

from torch import nn

from fxweld.weights import experts, layers
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.naming import Naming

# These serve a runtime that rounds activations or the KV cache to fixed scales.
_ROUNDING = re.compile(r"(input|output|act|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)")
# Buffers that older models stored, and that follow from the config.
_DERIVED = re.compile(
    r"(original_)?inv_freq|(cos|sin)_cached|masked_bias|(causal|attn)_mask|position_ids"
    r"|relative_position_index|num_batches_tracked|_extra_state"
)
# Layers that predict further tokens, for speculative decoding. They stand apart, or last.
_MTP = re.compile(r"mtp(_\w+)?")
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_ADAPTER = re.compile(r"^base_model\.model\.|(^|[._])lora([._]|$)", re.IGNORECASE)


def drop_unused_layers(naming: Naming, tensors: Tensors, is_shortened: bool) -> None:
    """Drops whole layers that the model leaves out on purpose, whether quantized or not.

    `is_shortened` says that the caller may have asked for fewer layers than are stored.
    """
    config = naming.model.config.get_text_config()
    counts = (getattr(config, key, None) for key in _MTP_COUNTS)
    extra = max((count for count in counts if isinstance(count, int)), default=0)
    for name in naming.unexpected(tensors):
        path, (absent, *rest) = naming.nearest(name)
        owner = naming.modules[path]
        is_surplus = isinstance(owner, nn.ModuleList) and absent.isdecimal()
        if rest and (
            _MTP.fullmatch(absent)
            or naming.is_ignored(f"{name.rpartition('.')[0]}.weight")
            or (is_surplus and (is_shortened or int(absent) - len(owner) < extra))
        ):
            tensors.drop(name)


def drop_or_refuse(naming: Naming, tensors: Tensors, allows_other_heads: bool) -> None:
    """Drops the unexpected tensors that change nothing, and refuses the rest.

    One outside the model's layers, such as a pooler, may be left for transformers to warn of.
    """
    for name in naming.unexpected(tensors):
        path, rest = naming.nearest(name)
        if _changes_nothing(name, naming.modules[path], rest, tensors) or naming.is_ignored(name):
            tensors.drop(name)
        elif _ADAPTER.search(name):
            tensors.fail(name, "belongs to an adapter: merge that into the weights, and save those")
        elif not allows_other_heads or _is_in_a_layer(naming, path):
            model = type(naming.model).__name__
            tensors.fail(name, f"has no place in {model}, as config.json describes it")


def _changes_nothing(name: str, owner: nn.Module, rest: list[str], tensors: Tensors) -> bool:
    if _ROUNDING.fullmatch(rest[-1]) or _DERIVED.fullmatch(rest[-1]):
        return True
    if rest == ["bias"] or (rest[-1] == "bias" and experts.is_experts(owner)):
        # GPT-2 and its kin stored a causal mask as `bias`, and some writers add zero biases.
        is_mask = len(tensors.shapes[name]) == 4 and not layers.is_linear(owner)
        return is_mask or not tensors.peek(name).float().any()
    return len(rest) == 1 and rest[0] in dict(owner.named_buffers(recurse=False))


def _is_in_a_layer(naming: Naming, path: str) -> bool:
    """Whether this module is innermost, or lies in a stack of layers."""
    parts = path.split(".")
    outer = (naming.modules[".".join(parts[: length + 1])] for length in range(len(parts)))
    is_stacked = any(isinstance(each, (nn.ModuleList, nn.Sequential)) for each in outer)
    return is_stacked or not any(True for _ in naming.modules[path].children())
