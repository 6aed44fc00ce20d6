"""Reads config.json and generation_config.json into transformers' objects.

transformers is never left to read them: it refuses a byte-order mark, and passes over a damaged
generation config.
"""

import contextlib
import copy
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fxweld.weights.checkpoints.files import Folder, Tensors
from fxweld.weights.checkpoints.formats import CONFIG_KEYS
from fxweld.weights.checkpoints.settings import Merged, Settings

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig

# The settings that transformers counts up to in Python, before any tensor has a shape.
COUNT = re.compile(
    r"(^|[._])(?<!window_)(layers?|depths?|blocks|stages|types|num_labels|heads?)(_per_\w+)?$"
)
# Counting this far costs nothing, and layers that share their weights need no tensors.
_SMALL_COUNT = 4096


def read(folder: Folder) -> Settings:
    from transformers.configuration_utils import get_configuration_file

    name, config = "config.json", folder.read("config.json")
    if config and (versions := config.get("configuration_files", list, None)):
        config = folder.read(name := get_configuration_file(versions))
    if config is None:
        other = min(Path(folder.source).glob("*.gguf"), default=None)
        advice = f" To open a GGUF file, give its path, such as {other}." if other else ""
        raise FileNotFoundError(f"{folder.source} has no {name}.{advice}")
    return config


def read_at(path: str | os.PathLike[str], beside: Folder) -> Settings:
    """Reads the config that the caller names by its file, its folder or its id on the hub."""
    file = Path(path)
    if file.is_file() and (config := Folder(str(file.parent), {}, beside.stack).read(file.name)):
        return config
    return read(Folder(os.fspath(path), beside.hub, beside.stack))


def without_quantization(config: Settings) -> Settings:
    """Drops the settings that would send transformers looking for a quantization package."""

    def pruned(values: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in values.items() if key not in CONFIG_KEYS}

    return Settings(json.loads(json.dumps(config.values), object_hook=pruned), config.file)


def require_plausible_counts(config: Settings, tensors: Tensors) -> None:
    """Bounds each count, since what is counted has tensors of its own, or a row in one."""
    longest = max((size for shape in tensors.shapes.values() for size in shape), default=0)
    limit = max(_SMALL_COUNT, len(tensors.shapes), longest)
    for path, value in config.leaves():
        if isinstance(value, int) and value > limit and COUNT.search(path):
            config.fail(path, f"is {value}, which is more than {tensors.listing} can hold")


@contextlib.contextmanager
def blaming(config: Settings) -> Iterator[None]:
    """Turns whichever error a bad setting causes in transformers into one that names it."""
    from huggingface_hub.errors import StrictDataclassError

    try:
        yield
    except (
        *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
        *(AssertionError, RuntimeError, MemoryError, StrictDataclassError),
    ) as error:
        text = " ".join(str(error).split())
        # What follows the first sentence is advice, or a list of all the right values.
        words = set(re.findall(r"[\w-]+", text.partition(". ")[0]))
        arguments, divides = error.args, isinstance(error, ZeroDivisionError)

        def is_suspect(path: str, value: object) -> bool:
            if type(value) is int:
                is_negative = value < 0 and str(value) in words
                return value == 0 if divides else is_negative or value >= 2**24
            return value in words or value in arguments

        raise ValueError(
            f"{config.file}: transformers cannot use it{config.suspects(is_suspect)}: "
            f"{type(error).__name__}: {text[:300].rstrip('.')}."
        ) from error


def model_config(
    folder: Folder, config: Settings, keywords: Mapping[str, object], trusts: bool
) -> tuple["PreTrainedConfig", dict[str, object]]:
    """Returns the config with the keywords that set its fields applied, and the other keywords."""
    from transformers import AutoConfig, dynamic_module_utils

    keywords = dict(keywords)
    if (given := keywords.pop("config", None)) is not None:
        return _dense_copy(given), keywords
    kind, revision = AutoConfig, keywords.pop("code_revision", None)
    if trusts and (own := config.get("auto_map", dict, {}).get("AutoConfig")):
        kind = dynamic_module_utils.get_class_from_dynamic_module(
            own, folder.source, code_revision=revision, **folder.hub
        )
        kind.register_for_auto_class()
    else:
        _require_known_type(Merged([Settings(keywords, config.file), config]))
        keywords["trust_remote_code"] = False
    with tempfile.TemporaryDirectory() as scratch, blaming(config):
        Path(scratch, "config.json").write_text(json.dumps(config.values))
        built, unused = kind.from_pretrained(scratch, **keywords, return_unused_kwargs=True)
    built.name_or_path = folder.source
    return built, {key: keywords[key] for key in unused if key in keywords}


def _require_known_type(config: Settings) -> None:
    import transformers

    if (kind := config.get("model_type", str)) not in transformers.CONFIG_MAPPING:
        cause = f"is {kind!r}, which transformers {transformers.__version__} does not know"
        advice = ": pass trust_remote_code=True to run the checkpoint's own code"
        config.fail("model_type", cause + advice * ("auto_map" in config.values))


def _dense_copy(config: "PreTrainedConfig") -> "PreTrainedConfig":
    parts = [copy.deepcopy(config)]
    for part in parts:
        for key in CONFIG_KEYS:
            vars(part).pop(key, None)
        parts += filter(None, (getattr(part, key, None) for key in part.sub_configs))
    return parts[0]


def generation_config(folder: Folder, config: Settings) -> "GenerationConfig":
    """Older checkpoints keep these settings in config.json."""
    from transformers import GenerationConfig

    own = folder.read("generation_config.json")
    with blaming(own or config):
        if own:
            return GenerationConfig.from_dict(own.values)
        return GenerationConfig.from_model_config(dict(config.values))
