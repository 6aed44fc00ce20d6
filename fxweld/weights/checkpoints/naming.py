"""A checkpoint's names are not always its model's: transformers translates them as it loads."""

from typing import Any


class Naming:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms = get_model_conversion_mapping(model, key_mapping)
        self.converters = [each for each in transforms if hasattr(each, "operations")]
        self.renamings = [each for each in transforms if each not in self.converters]
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.prefix = model.base_model_prefix

    def _renamed(self, tensor: str) -> str:
        for renaming in self.renamings:
            tensor = renaming.rename_source_key(tensor)[0]
        return tensor

    def is_rearranged(self, tensor: str) -> bool:
        """Whether loading splits, stacks or permutes it."""
        return any(each.rename_source_key(self._renamed(tensor))[1] for each in self.converters)

    def path_of(self, layer: str) -> str | None:
        """The module that this layer's weight goes to."""
        renamed = self._renamed(f"{layer}.weight").removesuffix(".weight")
        paths = renamed, f"{self.prefix}.{renamed}", renamed.removeprefix(f"{self.prefix}."), layer
        return next((path for path in paths if path in self.modules), None)
