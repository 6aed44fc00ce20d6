"""Builds the model on the meta device, to check it against the headers before allocating."""

import contextlib
import copy
import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NoReturn

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from fxweld.weights.checkpoints import configs
from fxweld.weights.checkpoints.fields import StoredLayer
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.naming import Naming
from fxweld.weights.checkpoints.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Tied and split weights give a model more parameters than its files have tensors.
_PARAMETERS_PER_TENSOR, _SPARE_PARAMETERS = 4, 512
# The elements that masks and tables of positions may have, beyond those of the files.
_SPARE_ELEMENTS = 2**26
_CODES_PER_WORD = 8


class _TooManyParametersError(Exception):
    """It stops a constructor, and is of no type that `configs.blaming` takes."""


def build(config: "PreTrainedConfig", trusts: bool) -> "PreTrainedModel":
    import transformers

    kind = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if kind is not None and getattr(kind, "config_class", None) is type(config):
            return kind(copy.deepcopy(config))
        auto = transformers.AutoModelForCausalLM
        return auto.from_config(copy.deepcopy(config), trust_remote_code=trusts)


@contextlib.contextmanager
def limited_by(tensors: Tensors, config: Settings) -> Iterator[None]:
    """Stops the building of a model that has far more layers than the files do."""
    limit = _PARAMETERS_PER_TENSOR * len(tensors.shapes) + _SPARE_PARAMETERS
    thread, counter = threading.get_ident(), itertools.count()

    def count(*registration: object) -> None:
        # The hook is global, so other threads' models must not count.
        if threading.get_ident() == thread and next(counter) > limit:
            raise _TooManyParametersError

    try:
        with register_module_parameter_registration_hook(count):
            yield
    except _TooManyParametersError:
        counts = [(value, path) for path, value in config.leaves() if type(value) is int]
        largest = max((each for each in counts if configs.COUNT.search(each[1])), default=None)
        suspects = config.suspects(lambda path, value: (value, path) == largest)
        raise ValueError(
            f"{config.file}: it describes more than {limit} tensors{suspects}, and "
            f"{tensors.listing} has {len(tensors.shapes)}."
        ) from None


def require_fit(
    naming: Naming, tensors: Tensors, config: Settings, stored_layers: Iterable[StoredLayer]
) -> None:
    """Refuses missing or misshapen tensors, which transformers would allocate and make up."""
    stored = sum(map(math.prod, tensors.shapes.values()))
    quantized = {f"{layer.name}.weight": naming.state[layer.key] for layer in stored_layers}
    for name, weight in quantized.items():
        # Its format will check its exact shape, but knows nothing of config.json.
        if weight.numel() > _CODES_PER_WORD * stored:
            _refuse_size(config, name, weight)
    dense = [name for name in tensors if name not in quantized]
    sources: dict[str, str] = {}
    for key, name, found in naming.loaded_shapes(dense, tensors):
        if sources.setdefault(key, name) != name:
            tensors.fail(name, f"and the tensor {sources[key]} are both the model's {key}")
        if found != (wanted := tuple(naming.state[key].shape)):
            becomes = "has shape" if found == tensors.shapes[name] else f"makes {key} of shape"
            suspects = _sizes_in(config, set(wanted) - set(found))
            cause = f"{becomes} {list(found)}, and must have {list(wanted)} by config.json"
            tensors.fail(name, cause + suspects)
        if _holds_codes(name, naming.state[key], naming, tensors):
            dtype = tensors.stored_dtype(name)
            tensors.fail(name, f"is {dtype}, and no quantization_config says what that means")

    # Tied weights are one object, so any one of their names will do.
    filled = {*map(id, quantized.values()), *(id(naming.state[key]) for key in sources)}
    for key, tensor in naming.state.items():
        if id(tensor) not in filled and not naming.is_optional(key):
            tensors.fail(key, "is missing, though config.json calls for it")

    own = itertools.chain(naming.model.named_parameters(), naming.model.named_buffers())
    made = {key: tensor for key, tensor in own if id(tensor) not in filled}
    if sum(tensor.numel() for tensor in made.values()) > stored + _SPARE_ELEMENTS:
        _refuse_size(config, *max(made.items(), key=lambda pair: pair[1].numel()))


def _refuse_size(config: Settings, name: str, tensor: torch.Tensor) -> NoReturn:
    raise ValueError(
        f"{config.file}: it calls for {name} of shape {list(tensor.shape)}"
        f"{_sizes_in(config, set(tensor.shape))}, which is more than all the stored weights."
    )


def _holds_codes(name: str, own: torch.Tensor, naming: Naming, tensors: Tensors) -> bool:
    """Whether it holds quantized codes, which transformers would cast and take for the weight."""
    if tensors.stored_dtype(name) in ("F16", "BF16", "F32", "F64") or not own.is_floating_point():
        return False
    is_matrix = isinstance(own, torch.nn.Parameter) and own.ndim > 1
    return name.endswith(".weight") or (is_matrix and not naming.is_rearranged(name))


def _sizes_in(config: Settings, sizes: set[int]) -> str:
    """Names the settings that the largest of these sizes seems to come from."""
    size = max(sizes, default=-1)

    def is_suspect(path: str, value: object) -> bool:
        if type(value) is not int:
            return False
        # A size is often a multiple of a setting, or a little more. Small ones divide by chance.
        return value == size or (value > 999 and size % value < value / 1000)

    return config.suspects(is_suspect)
