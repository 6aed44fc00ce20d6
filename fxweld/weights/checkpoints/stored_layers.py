"""Finds a checkpoint's quantized layers, and reads them as the weights of the model's slots."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from fxweld.formats.quantized import concatenate, describe
from fxweld.operands import Quantized
from fxweld.weights.checkpoints.fields import StoredLayer
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.formats import Format
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.slots import Slot, slots_of


def find(
    naming: Naming, slots: Mapping[str, Slot], form: Format, tensors: Tensors
) -> list[StoredLayer]:
    found: dict[str, StoredLayer] = {}
    for tensor in tensors:
        if (name := form.layer_of(tensor, tensors)) is not None and name not in found:
            found[name] = _described(name, tensor, naming, slots, tensors)
    if not found:
        raise ValueError(
            f"{tensors.listing}: no tensor is quantized in the way that its config says."
        )
    return list(found.values())


def _described(
    name: str, tensor: str, naming: Naming, slots: Mapping[str, Slot], tensors: Tensors
) -> StoredLayer:
    def of_experts(key: str, place: int, count: int) -> StoredLayer:
        experts, n, k = slots[key].matrices.shape
        # Writers see each as a linear layer, and their settings may name it by that class.
        stand_in = nn.Linear(1, 1, device="meta")
        return StoredLayer(name, name, stand_in, experts * n // count, k, key, place, count)

    if (route := naming.stacked_into(name)) and route[0] in slots:
        (key, place, each), expert = route, name.split(".")[-2]
        if expert.isdecimal() and not slots[key].module.is_transposed:
            return of_experts(key, int(expert) * each + place, len(slots[key].parameter) * each)
    if naming.is_rearranged(f"{name}.weight") or naming.is_rearranged(name):
        tensors.fail(tensor, "is quantized, and transformers rearranges this layer's weight")
    if (whole := naming.key_of(name)) and whole in slots and slots[whole].is_stack:
        return of_experts(whole, 0, 1)
    path = naming.path_of(name) or ""
    module = naming.modules[path]
    if (key := f"{path}.weight") not in slots:
        owner = f"a {type(module).__name__}" if path else "nothing in the model"
        tensors.fail(tensor, f"belongs to {owner}, and must belong to a plain nn.Linear")
    _, n, k = slots[key].matrices.shape
    return StoredLayer(name, path, module, n, k, key)


def read(
    layers: Iterable[StoredLayer], slots: Mapping[str, Slot], form: Format, tensors: Tensors
) -> Iterator[tuple[str, Quantized]]:
    """Yields each key of the model, with its weight. Experts are stacked as they are read."""
    ordered = sorted(layers, key=operator.attrgetter("key", "place"))
    filled = {slots[layer.key] for layer in ordered}
    for key, group in itertools.groupby(ordered, operator.attrgetter("key")):
        own = list(group)
        first = own[0].name
        is_whole = [layer.place for layer in own] == list(range(own[0].parts))
        if not (is_whole and filled.issuperset(slots_of(slots[key].module))):
            tensors.fail(first, "is quantized, so each layer of those experts must be")
        parts = [form.read(layer, tensors) for layer in own]
        if len(forms := {describe(part.encoding, part.group) for part in parts}) > 1:
            tensors.fail(first, f"is among experts of several forms: {'; '.join(sorted(forms))}")
        if slots[key].is_stack and any(part.order is not None for part in parts):
            tensors.fail(first, "is among experts that have activation orders, which fxweld lacks")
        yield key, concatenate(parts)
