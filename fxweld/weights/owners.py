"""Adjusts the transformers models that own quantized layers."""

import contextlib
import re
import weakref
from collections import UserDict
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any, NoReturn

from torch import Tensor, nn

from fxweld.weights.reading import ReadsAsTensor
from fxweld.weights.sliced_head import OutputEmbeddings


def adjust(model: nn.Module) -> None:
    for owner in model.modules():
        # PEFT's wrappers are passed over, since they save only their adapters.
        is_model = hasattr(type(owner), "config_class")
        if is_model and any(isinstance(each, ReadsAsTensor) for each in owner.modules()):
            if not isinstance(vars(owner).get("save_pretrained"), _SaveAdapterOnly):
                owner.register_state_dict_post_hook(_save_vocabulary_dense)
                owner.register_load_state_dict_pre_hook(_keep_ties_on_load)
            vars(owner)["save_pretrained"] = _SaveAdapterOnly(owner)
            vars(owner)["get_output_embeddings"] = OutputEmbeddings(owner)
            _hide_ties(owner, [f"{name}.weight" for name in _quantized_layers(owner)])


def is_unadjusted(module: nn.Module) -> bool:
    """Whether this is a quantized model from a pickle of version 0.1.0."""
    return vars(module).get("save_pretrained") is refuse_to_save


def _quantized_layers(owner: nn.Module) -> dict[str, Any]:
    """Returns each quantized layer under every name that reaches it, and each wrapper of one."""
    return {
        name: module
        for name, module in owner.named_modules(remove_duplicate=False)
        if isinstance(getattr(module, "weight", None), ReadsAsTensor)
    }


def vocabulary_layer(owner: nn.Module, side: str) -> nn.Module | None:
    """Returns the model's "input" or "output" embeddings, if it has them."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        found = getattr(owner, f"get_{side}_embeddings")()
        return found if isinstance(found, nn.Module) else None
    return None


class _Ties(UserDict[str, str]):
    """Replaces a model's `_tied_weights_keys`, which transformers and PEFT both read.

    transformers ties only parameters, so its view, the methods of a dict, has only dense weights.
    In a true dict PEFT would look for the embedding's parameter, which a quantized one lacks.
    Anything else it iterates over, so iteration gives the weights that are tied to the embedding.
    """

    declared: Mapping[str, str]
    tied_to_embedding: list[str]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tied_to_embedding)

    def keys(self) -> KeysView[str]:
        return self.data.keys()

    def values(self) -> ValuesView[str]:
        return self.data.values()

    def items(self) -> ItemsView[str, str]:
        return self.data.items()

    def copy(self) -> Any:
        return self.data.copy()


def _declared_ties(module: nn.Module) -> Mapping[str, str]:
    ties = getattr(module, "_tied_weights_keys", None)
    return ties.declared if isinstance(ties, _Ties) else ties or {}


def _hide_ties(owner: nn.Module, quantized: list[str]) -> None:
    """Hides these weights from `tie_weights`. Tied quantized layers share a module already."""

    def dense(ties: Mapping[str, str]) -> dict[str, str]:
        return {
            target: source
            for target, source in ties.items()
            if not any(re.match(f"{target}|{source}", name) for name in quantized)
        }

    if expanded := getattr(owner, "all_tied_weights_keys", None):
        vars(owner)["all_tied_weights_keys"] = dense(expanded)
    if declared := _declared_ties(owner):
        ties = _Ties(dense(declared))
        ties.declared, ties.tied_to_embedding = declared, _tied_to_embedding(owner)
        vars(owner)["_tied_weights_keys"] = ties


def _tied_to_embedding(owner: nn.Module) -> list[str]:
    table = getattr(vocabulary_layer(owner, "input"), "weight", None)
    modules = {f"{n}.".lstrip("."): m for n, m in owner.named_modules(remove_duplicate=False)}
    sources = {f"{n}weight" for n, m in modules.items() if getattr(m, "weight", False) is table}
    return [
        prefix + target
        for prefix, module in modules.items()
        if hasattr(type(module), "config_class")
        for target, source in _declared_ties(module).items()
        if prefix + source in sources
    ]


def _save_vocabulary_dense(
    owner: nn.Module, state: dict[str, object], prefix: str, metadata: object
) -> None:
    """Under PEFT, puts the embedding and the head in the state dict as dense tensors.

    PEFT may store them with an adapter, which must also load on a dense or other quantized base.
    """
    if "peft_config" not in vars(owner) and not prefix.startswith("base_model."):
        return
    ends = [vocabulary_layer(owner, side) for side in ("input", "output")]
    vocabulary = {module for end in ends if end is not None for module in end.modules()}
    for name, layer in _quantized_layers(owner).items():
        key = f"{prefix}{name}.weight"
        if layer in vocabulary and f"{key}.codes" in state:
            for part in layer.weight.state_dict():
                del state[f"{key}.{part}"]
            state[key] = layer.weight.dense()


def _keep_ties_on_load(
    owner: nn.Module, state: Mapping[str, Tensor], prefix: str, *args: object
) -> None:
    """Makes tied layers dense together, if the state dict has new dense values for one of them."""
    layers = {n: m for n, m in _quantized_layers(owner).items() if "weight" in m._modules}
    for name, layer in layers.items():
        weight, given = layer.weight, state.get(f"{prefix}{name}.weight")
        tied = [each for each in layers.values() if each.weight is weight]
        is_shared = isinstance(weight, ReadsAsTensor) and len(tied) > 1
        if given is not None and is_shared and not weight.has_values(given):
            parameter = nn.Parameter(weight.dense(), requires_grad=False)
            for each in tied:
                each.weight = parameter


def refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("Nothing could open what this would write: use fxweld.save(model, folder).")


class _SaveAdapterOnly:
    """Replaces `save_pretrained`, and allows it only where it would write just an adapter."""

    def __init__(self, owner: nn.Module) -> None:
        # A cycle would keep the weights in memory after the model is dropped.
        self.owner = weakref.ref(owner)

    def __call__(self, *args: object, **kwargs: object) -> None:
        owner: Any = self.owner()
        if not getattr(owner, "_hf_peft_config_loaded", False):
            refuse_to_save()
        type(owner).save_pretrained(owner, *args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[nn.Module | None]]:
        return type(self), (self.owner(),)
