"""Finds and applies a PEFT adapter in a checkpoint's folder.

No file says whether the weights beside an adapter are its base, or have it merged in already.
"""

import warnings
from typing import TYPE_CHECKING, NamedTuple

from fxweld.weights.checkpoints import configs
from fxweld.weights.checkpoints.files import Folder, Tensors
from fxweld.weights.checkpoints.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Adapter(NamedTuple):
    settings: Settings
    tensors: Tensors

    def apply(self, model: "PreTrainedModel", name: str | None) -> None:
        from peft import PeftConfig

        with configs.blaming(self.settings):
            self.settings.get("peft_type", str)
            config = PeftConfig.from_peft_type(**self.settings.values)
            report = model.load_adapter(
                adapter_name=name,
                peft_config=config,
                adapter_state_dict=self.tensors.take_all(),
                ignore_mismatched_sizes=True,
            )
        for key in sorted(report.unexpected_keys):
            self.tensors.fail(key, f"has no place in the adapter that {CONFIG} describes")
        for key in sorted(report.missing_and_mismatched()):
            self.tensors.fail(key, "is missing or misshapen")


def chosen(folder: Folder, applies: bool | None) -> Adapter | None:
    """Returns the adapter to apply, if any. `applies` is None where the caller has not said."""
    if applies is False:
        return None
    if (settings := folder.read(CONFIG)) is None:
        if applies:
            raise FileNotFoundError(f"{folder.source} has no {CONFIG}.")
        if file := folder.find(_WEIGHTS):
            warnings.warn(f"{file} is not applied, since it has no {CONFIG}.", stacklevel=3)
        return None
    if applies is None:
        raise ValueError(
            f"{settings.file}: this adapter lies beside the weights, and nothing says whether it "
            "is merged into them already. Pass adapter=True to apply it, or adapter=False for "
            "the weights alone; the commands take --adapter or --no-adapter."
        )
    if (tensors := folder.open([_WEIGHTS], maps=True)) is None:
        raise FileNotFoundError(
            f"{folder.source} has no {_WEIGHTS}, and fxweld opens no pickled weights."
        )
    return Adapter(settings, tensors)


def refuse_lone(folder: Folder) -> None:
    """Raises if this folder, which has no model of its own, holds an adapter."""
    if settings := folder.read(CONFIG):
        base = settings.values.get("base_model_name_or_path")
        raise ValueError(
            f"{settings.file}: this adapter has no model beside it. Open it with "
            f"peft.PeftModel.from_pretrained(fxweld.load({base!r}), {folder.source!r})."
        )
