"""Finds a checkpoint's format, from all the places where writers keep their settings."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from fxweld.operands import Quantized
from fxweld.weights.checkpoints import auto_round, compressed, floats
from fxweld.weights.checkpoints.awq import Awq
from fxweld.weights.checkpoints.fields import StoredLayer
from fxweld.weights.checkpoints.files import Folder, Tensors
from fxweld.weights.checkpoints.gptq import Gptq
from fxweld.weights.checkpoints.settings import Merged, Settings


class Format(Protocol):
    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        """Returns the name of the layer, if this tensor shows that it is quantized."""

    def read(self, layer: StoredLayer, tensors: Tensors) -> Quantized: ...


class Quantization(NamedTuple):
    format: Format
    settings: Merged
    disputes: list[str]  # what the other files say, where the tensors' shapes will decide


_FORMATS: dict[str, Callable[[Merged], Format | None]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": compressed.reader,
    "auto-round": auto_round.reader,
    "fp8": floats.Fp8,
    "mxfp4": floats.Mxfp4,
    "modelopt": floats.ModelOpt,
}
# The keys of a config, or of a config within it, that hold the settings.
CONFIG_KEYS = ("quantization_config", "compression_config")
# The writers' own files, with the method that each stands for when nothing names one.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# auto-round writes this copy, which no reader takes for a sign of quantization.
_COPY = "quantization_config.json"
_OLDER_NAMES = {
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "intel/auto-round": "auto-round",
}
_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}


def quantization_of(folder: Folder, config: Settings) -> Quantization | None:
    sources, implied = [_respelled(each) for each in _in_config(config)], []
    for name, method in _OWN_FILES.items():
        if own := folder.read(name):
            sources.append(_respelled(own))
            implied.append(method)
    if own := folder.read("hf_quant_config.json"):
        sources.append(_respelled(own.within("quantization")))
        implied.append("modelopt")
    if not sources:
        return None
    if copy := folder.read(_COPY):
        sources.append(_respelled(copy))
    methods = [*filter(None, map(_method_of, sources)), *implied]
    if not methods:
        sources[0].fail("quant_method", "is missing")
    named = Merged(sources).where("quant_method")
    if (method := methods[0]) not in _FORMATS:
        raise ValueError(f"{named} is {method!r}, and fxweld supports {', '.join(_FORMATS)}.")

    # A file of another method is left from an earlier checkpoint, if the tensors fit this one.
    settings = Merged([each for each in sources if _method_of(each) in (method, None)])
    disputes = [
        f"{source.where(key)} is {source.values[key]!r}, but "
        f"{settings.where(key)} is {settings.values.get(key)!r}."
        for source in sources
        for key in ("quant_method", "bits", "group_size")
        if source.values.get(key) not in (None, settings.values.get(key))
    ]
    form = _FORMATS[method](settings)
    return Quantization(form, settings, disputes) if form else None


def _in_config(config: Settings) -> Iterator[Settings]:
    """Yields the model's settings, and then those of its parts, such as `text_config`."""
    pending = [config]
    for part in pending:
        for key, value in part.values.items():
            if key in CONFIG_KEYS and value not in (None, {}):
                settings = part.within(key)
                # The first compressed-tensors files have one more level.
                if settings.values.get("quantization_config"):
                    inner = settings.within("quantization_config")
                    settings = Settings(settings.values | inner.values, inner.file, inner.path)
                yield settings
            elif isinstance(value, dict):
                pending.append(part.within(key))


def _respelled(settings: Settings) -> Settings:
    values = {key.lower(): value for key, value in settings.values.items()}
    values = {_SYNONYMS[key]: values[key] for key in _SYNONYMS if key in values} | values
    return Settings(values, settings.file, settings.path)


def _method_of(settings: Settings) -> str | None:
    values = settings.values
    if named := values.get("quant_method") or values.get("method"):
        name = str(named).lower()
        return _OLDER_NAMES.get(name, name)
    if "quant_algo" in values:
        return "modelopt"
    if "config_groups" in values:
        return "compressed-tensors"
    return "awq" if str(values.get("version")).lower() == "gemm" else None
