"""The modules that hold quantized weights."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxweld.ops import library, quant_linear
from fxweld.weights.prepack import PrepackedLinear
from fxweld.weights.quantized import Quantized, describe


class QuantWeight(nn.Module):
    """Stands where a layer's weight stood, with its `shape`, `dtype` and `device`.

    It is no tensor, so code that would read or write it as one fails. As a module, it stays shared
    between tied layers when they move.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None

    def __init__(self, weight: Quantized, depth: int, dtype: torch.dtype) -> None:
        super().__init__()
        for name in ("codes", "scales", "zeros", "order"):
            self.register_buffer(name, getattr(weight, name))
        self.dtype = dtype
        self.encoding, self.group = weight.encoding, weight.group
        self.shape = len(weight.codes), depth

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # The dtype follows the model's casts, whichever the checkpoint gave the scales.
        self.dtype = fn(self.codes.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def parts(self) -> Quantized:
        return Quantized(self.codes, self.scales, self.zeros, self.order, self.encoding, self.group)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A dense copy, [out_features, in_features]."""
        return self.parts.dequantize(self.shape[1], dtype or self.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            raise AttributeError(f"A QuantWeight is no tensor: its {name} cannot be set.")
        super().__setattr__(name, value)

    def get_extra_state(self) -> tuple[str, int]:
        """Being no tensor, this also stops a `save_pretrained` that `install` cannot reach."""
        return self.encoding, self.group

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        # Before any code is copied: those of two encodings may have one shape.
        stored = tuple(state.get(f"{prefix}_extra_state", self.get_extra_state()))
        if stored != self.get_extra_state():
            own = describe(self.encoding, self.group)
            raise RuntimeError(f"{prefix[:-1]} is {own}, and cannot load {describe(*stored)}.")
        super()._load_from_state_dict(state, prefix, *args)

    def set_extra_state(self, state: Any) -> None:
        """It equals our own, as checked above."""

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {describe(self.encoding, self.group)}"


class QuantLinear(nn.Module):
    weight: QuantWeight
    bias: Tensor | None
    in_features: int
    out_features: int
    activations: str | None

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"x must have {self.in_features} features, not {x.shape[-1]}")
        # A model casts for a layer that it keeps in fp32 only if that layer's weight is a tensor.
        bias = self.bias
        if torch.is_autocast_enabled(x.device.type):
            x, bias = library.autocast(x, bias)
        elif x.dtype != self.weight.dtype and x.dtype in library.DTYPES:
            x = x.to(torch.promote_types(x.dtype, self.weight.dtype))
        return quant_linear.OP(x, *self.weight.parts, bias, self.activations)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}, activations={self.activations}"


class QuantEmbedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        weight: Any = self.weight
        # Unlike indexing, index_select refuses a negative id.
        parts = weight.parts.rows(lambda table: table.index_select(0, ids.reshape(-1)))
        rows = parts.dequantize(self.embedding_dim, weight.dtype)
        return rows.reshape(*ids.shape, self.embedding_dim)

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle cannot find a class that was made at run time."""
        return _blank_embedding, (type(self).__bases__[0],), self.__getstate__()


def is_linear(module: nn.Module) -> bool:
    """A subclass may do anything in its forward, so only these types count."""
    return type(module) in (nn.Linear, PrepackedLinear) or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer whose weight is stored [K, N]."""
    return (type(module).__module__, type(module).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.max_norm is None


def matrix_of(module: Any) -> Tensor:
    """A dense layer's weight, as [N, K]."""
    return module.weight.t() if is_conv1d(module) else module.weight


@functools.cache
def _quantized_embedding(kind: type) -> type:
    """A subclass's own forward, such as one that scales, reaches ours through `super()`."""
    if kind is nn.Embedding:
        return QuantEmbedding
    return type(f"Quant{kind.__name__}", (kind, QuantEmbedding), {})


def _blank_embedding(kind: type) -> Any:
    return object.__new__(_quantized_embedding(kind))


def install(model: Any, weights: Mapping[Any, QuantWeight], activations: str | None) -> None:
    """Converts each of these layers where it stands, so that its hooks and its aliases remain."""
    for layer, weight in weights.items():
        del layer.weight
        if issubclass(kind := layer.__class__, nn.Embedding):
            layer.__class__ = _quantized_embedding(kind)
        else:
            layer.__class__ = QuantLinear
            layer.out_features, layer.in_features = weight.shape
            layer.activations = activations
        layer.weight = weight.train(layer.training)
    for module in model.modules():
        # Not PEFT's wrappers, which save their adapters alone.
        if hasattr(type(module), "config_class") and not weights.keys().isdisjoint(
            module.modules()
        ):
            module.save_pretrained = _refuse_to_save


def dequantized(model: nn.Module, dtype: torch.dtype | None = None) -> Any:
    """A copy in plain torch, with the weights that the codes stand for."""
    model, dense = copy.deepcopy(model), {}
    layer: Any
    for layer in list(model.modules()):
        if issubclass(kind := layer.__class__, (QuantLinear, QuantEmbedding)):
            weight = layer.weight
            if weight not in dense:
                dense[weight] = nn.Parameter(weight.dequantize(dtype), requires_grad=False)
            del layer.weight
            layer.__class__ = nn.Linear if kind is QuantLinear else kind.__base__
            layer.weight = dense[weight]
        vars(layer).pop("save_pretrained", None)
    return model.to(dtype) if dtype else model


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise TypeError("Nothing could open what this would write: use fxweld.save(model, folder).")
