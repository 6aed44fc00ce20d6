"""A checkpoint's names are not always its model's: transformers translates them as it loads."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxweld.weights.checkpoints.files import Tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter

_STACKING = [("MergeModulelist", 0), ("Concatenate", 1)]
_LEAF = re.compile(r"\*\\?\.(\w+)\\?\.weight\$?$")


class Naming:
    def __init__(self, model: "PreTrainedModel", key_mapping: dict[str, str] | None = None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms = get_model_conversion_mapping(model, key_mapping)
        self.converters = [each for each in transforms if hasattr(each, "operations")]
        self.renamings = [each for each in transforms if each not in self.converters]
        self.model, self.prefix = model, model.base_model_prefix
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)

    def _renamed(self, tensor: str) -> str:
        for renaming in self.renamings:
            tensor = renaming.rename_source_key(tensor)[0]
        return tensor

    def _spellings(self, tensor: str) -> tuple[str, ...]:
        renamed = self._renamed(tensor)
        return renamed, f"{self.prefix}.{renamed}", renamed.removeprefix(f"{self.prefix}."), tensor

    def is_rearranged(self, tensor: str) -> bool:
        """Whether loading splits, stacks or permutes it."""
        return any(each.rename_source_key(self._renamed(tensor))[1] for each in self.converters)

    def key_of(self, tensor: str) -> str | None:
        """Returns the key that this tensor has in the model, if loading only renames it."""
        return next((key for key in self._spellings(tensor) if key in self.state), None)

    def stacked_into(self, layer: str) -> tuple[str, int, int] | None:
        """If loading stacks this layer of an expert with the others', and does nothing else to it,
        returns the stack's key, the layer's place among its expert's, and their number.
        """
        for _, key, pattern in self._routes([f"{layer}.weight"]):
            for converter in self.converters:
                steps = [
                    (type(op).__name__, getattr(op, "dim", None)) for op in converter.operations
                ]
                patterns = converter.source_patterns
                if pattern in patterns and steps in (_STACKING[:1], _STACKING):
                    return key, patterns.index(pattern), len(patterns)
        return None

    def stacked_from(self, key: str) -> list[str]:
        """Returns what a checkpoint calls an expert's layers that are stacked into this key."""
        patterns = (each for converter in self.converters for each in converter.source_patterns)
        leaves = dict.fromkeys(found[1] for each in patterns if (found := _LEAF.search(each)))
        routes = {leaf: self.stacked_into(f"{key.rpartition('.')[0]}.0.{leaf}") for leaf in leaves}
        places = {route[1]: leaf for leaf, route in routes.items() if route and route[0] == key}
        return [places[place] for place in sorted(places)]

    def path_of(self, layer: str) -> str | None:
        """Returns the path of the module that this layer's weight goes to."""
        paths = (each.removesuffix(".weight") for each in self._spellings(f"{layer}.weight"))
        return next((path for path in paths if path in self.modules), None)

    def nearest(self, tensor: str) -> tuple[str, list[str]]:
        """Returns the innermost module that this tensor's name leads into, and the name's rest."""
        splits = [
            (".".join(parts[:length]), parts[length:])
            for parts in (each.split(".") for each in self._spellings(tensor))
            for length in range(len(parts))
        ]
        found = (split for split in splits if split[0] in self.modules)
        return min(found, key=lambda split: len(split[1]))

    def is_ignored(self, tensor: str) -> bool:
        """Whether the model lists it as one that checkpoints hold and that it has no use for."""
        return _is_listed(self._renamed(tensor), self.model._keys_to_ignore_on_load_unexpected)

    def is_optional(self, key: str) -> bool:
        """Whether the model lists it as one that it can make for itself."""
        return _is_listed(key, self.model._keys_to_ignore_on_load_missing)

    def _routes(self, tensors: Iterable[str]) -> Iterator[tuple[str, str, str | None]]:
        """Yields each expected tensor's name, its key in the model, and its converter's pattern."""
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        # Some renamings depend on the names that came before, so the order is transformers'.
        for name in sorted(tensors, key=dot_natural_key):
            key, pattern = rename_source_key(
                name, self.renamings, self.converters, self.prefix, self.state
            )
            if key not in self.state and name in self.state:
                key, pattern = name, None
            if key in self.state:
                yield name, key, pattern

    def unexpected(self, tensors: Tensors) -> list[str]:
        placed = {name for name, _, _ in self._routes(tensors)}
        return [name for name in tensors if name not in placed]

    def loaded_shapes(
        self, names: Iterable[str], tensors: Tensors
    ) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Yields each key that loading would fill, a tensor that it comes from, and its shape."""
        by_pattern = {each: one for one in self.converters for each in one.source_patterns}
        conversions: dict[str, tuple[str, WeightConverter]] = {}
        for name, key, pattern in self._routes(names):
            if pattern is None:
                yield key, name, tensors.shapes[name]
                continue
            if key not in conversions:
                conversions[key] = name, copy.deepcopy(by_pattern[pattern])
            blank = torch.empty(tensors.shapes[name], device="meta")
            conversions[key][1].add_tensor(key, name, pattern, blank)
        for key, (name, converter) in conversions.items():
            try:
                results = converter.convert(key, model=self.model, config=self.model.config)
            except (RuntimeError, ValueError, LookupError) as error:
                tensors.fail(name, f"and the others that make up {key} do not fit: {error}")
            for target, result in results.items():
                if target in self.state:
                    yield target, name, tuple((result[0] if type(result) is list else result).shape)


def _is_listed(name: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
