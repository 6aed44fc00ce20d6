"""The modules that hold quantized weights."""

import abc
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from fxweld.checks import DTYPES
from fxweld.formats import dequantize
from fxweld.formats.quantized import describe, select_rows
from fxweld.operands import Projection, Quantized
from fxweld.ops import library
from fxweld.ops.matmul import QUANT_LINEAR
from fxweld.weights import adapters, merging, owners
from fxweld.weights.prepack import PrepackedLinear
from fxweld.weights.reading import ReadsAsTensor, refuse_write

_Model = TypeVar("_Model", bound=nn.Module)


class QuantWeight(ReadsAsTensor, nn.Module):
    """Stands where a layer's weight stood. It can be read as that tensor, but not written.

    As a module, it stays shared between tied layers when they move.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None
    # This is set where it stands for a Conv1D's weight, whose shape is [in_features, out_features].
    is_transposed = False

    def __init__(self, weight: Quantized, in_features: int, dtype: torch.dtype) -> None:
        super().__init__()
        for name in ("codes", "scales", "zeros", "order"):
            self.register_buffer(name, getattr(weight, name))
        self.dtype = dtype
        self.encoding, self.group = weight.encoding, weight.group
        self.shape = len(weight.codes), in_features

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The dtype follows the model's casts, whichever the checkpoint gave the scales.
        self.dtype = fn(self.codes.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def in_features(self) -> int:
        return self.shape[0 if self.is_transposed else 1]

    @property
    def parts(self) -> Quantized:
        return Quantized(self.codes, self.scales, self.zeros, self.order, self.encoding, self.group)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a dense copy of shape [out_features, in_features]."""
        return dequantize(self.parts, self.in_features, dtype or self.dtype)

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        matrix = self.dequantize(dtype)
        return (matrix.t() if self.is_transposed else matrix).contiguous()

    def data_ptr(self) -> int:
        """Code compares these to learn whether two weights are tied."""
        return self.codes.data_ptr()

    def mul_(self, factor: float) -> Self:
        """A number can go into the scales, so this write needs no rounding."""
        if not isinstance(factor, (int, float)):
            refuse_write("it can be scaled only by a number")
        if factor != 1:
            with torch.inference_mode(False):
                self.scales = self.scales.float() * factor
                if self.zeros is not None and self.zeros.is_floating_point():
                    self.zeros = self.zeros.float() * factor
        return self

    def div_(self, divisor: float) -> Self:
        return self.mul_(1 / divisor)

    def __iadd__(self, delta: Tensor) -> Self:
        if not merging.is_merging():
            refuse_write("an in-place operator cannot write to it")
        merging.merge(self, self.dense(torch.float32) + delta)
        return self

    def __isub__(self, delta: Tensor) -> Self:
        if not merging.is_merging():
            refuse_write("an in-place operator cannot write to it")
        merging.unmerge(self, delta)
        return self

    def copy_(self, merged: Tensor, non_blocking: bool = False) -> Self:
        if not merging.is_merging():
            refuse_write("copy_ cannot write to it")
        merging.merge(self, merged)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and value is self:
            return
        if name == "data" or (name == "requires_grad" and value):
            refuse_write(f"its {name} cannot be set")
        super().__setattr__(name, value)

    def get_extra_state(self) -> tuple[str, int]:
        """This is no tensor, so it also stops a `save_pretrained` that `install` cannot reach."""
        return self.encoding, self.group

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # This is checked before the codes are copied, since two encodings may have one shape.
        stored = state.get(f"{prefix}_extra_state", self.get_extra_state())
        if tuple(stored) != self.get_extra_state():
            own = describe(self.encoding, self.group)
            raise RuntimeError(f"{prefix[:-1]} is {own}, and cannot load {describe(*stored)}.")
        super()._load_from_state_dict(state, prefix, *args)

    def set_extra_state(self, state: object) -> None:
        """There is nothing to set: `_load_from_state_dict` has checked that it equals ours."""

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {describe(self.encoding, self.group)}"


class QuantModule(nn.Module):
    """Has quantized weights. It stays an instance of its dense class, by which PEFT finds it."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # PEFT loads without `strict`, so an adapter's dense head would be dropped in silence.
        own = {f"{prefix}{name}": each for name, each in self.named_children()}
        given = {k: each for k, each in own.items() if isinstance(each, QuantWeight) and k in state}
        if all(weight.has_values(state[key]) for key, weight in given.items()):
            for key, weight in given.items():
                del state[key]
                state.update(weight.state_dict(prefix=f"{key}."))
        else:
            make_dense(self)
        nn.Module._load_from_state_dict(self, state, prefix, *args)


class _QuantLayer(QuantModule):
    weight: Any  # a QuantWeight, where the dense class declares a tensor

    def __setattr__(self, name: str, value: Any) -> None:
        """A layer that is given a dense weight becomes dense."""
        super().__setattr__(name, value)
        if name == "weight" and isinstance(value, nn.Parameter):
            self.__class__ = dense_class(self)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        own = super().named_parameters(prefix, recurse, remove_duplicate)
        if not recurse and adapters.is_matching_parameters():
            return iter([("weight", self.weight), *own])
        return own

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        adapters.watch_registrations(make_dense)


class _QuantMatmul(_QuantLayer):
    bias: Any  # nn.Linear and Conv1D declare different types
    in_features: int
    out_features: int
    activations: str | None

    def forward(self, x: Tensor) -> Tensor:
        x, (weight, bias, activations) = self.operands(x)
        return QUANT_LINEAR.op(x, *weight, bias, activations)

    def operands(self, x: Tensor) -> tuple[Tensor, Projection]:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"x must have {self.in_features} features, not {x.shape[-1]}")
        # A model casts for a layer that it keeps in fp32 only if that layer's weight is a tensor.
        bias = self.bias
        if torch.is_autocast_enabled(x.device.type):
            x, bias = library.autocast(x, bias)
        elif x.dtype != self.weight.dtype and x.dtype in DTYPES:
            x = x.to(torch.promote_types(x.dtype, self.weight.dtype))
        return x, Projection(self.weight.parts, bias, self.activations)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}, activations={self.activations}"


class QuantLinear(_QuantMatmul, nn.Linear, metaclass=abc.ABCMeta):
    """A quantized Conv1D counts as an instance too, but not as an `nn.Linear`."""


class QuantEmbedding(_QuantLayer, nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        # Unlike indexing, index_select refuses a negative id.
        parts = select_rows(self.weight.parts, lambda table: table.index_select(0, ids.reshape(-1)))
        rows = dequantize(parts, self.embedding_dim, self.weight.dtype)
        return rows.reshape(*ids.shape, self.embedding_dim)


def is_linear(module: nn.Module) -> bool:
    """A subclass may do anything in its forward, so only these types count."""
    return type(module) in (nn.Linear, PrepackedLinear) or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' linear layer whose weight is stored as [K, N]."""
    return (type(module).__module__, type(module).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.max_norm is None


def matrix_of(module: Any) -> Tensor:
    """Returns a dense layer's weight as [N, K]."""
    return module.weight.t() if is_conv1d(module) else module.weight


def dense_class(module: nn.Module) -> type:
    """Returns the class that the module had before it was quantized or prepacked."""
    kinds = type(module).__mro__
    return next(k for k in kinds if not issubclass(k, QuantModule) and k is not PrepackedLinear)


@functools.cache
def _quantized_class(kind: type) -> type:
    if kind in (nn.Linear, nn.Embedding):
        return QuantLinear if kind is nn.Linear else QuantEmbedding
    name, members = f"Quant{kind.__name__}", {"__reduce__": _reduce}
    if issubclass(kind, nn.Embedding):
        # A subclass's own forward, such as one that scales, reaches ours through `super()`.
        return type(name, (kind, QuantEmbedding), members)
    made = type(name, (_QuantMatmul, kind), members | {"__repr__": nn.Module.__repr__})
    return QuantLinear.register(made)


def _reduce(layer: nn.Module) -> tuple[object, ...]:
    """pickle cannot find a class that was made at run time."""
    return _blank_layer, (dense_class(layer),), layer.__getstate__()


def _blank_layer(kind: type) -> nn.Module:
    return object.__new__(_quantized_class(kind))


# Pickles of version 0.1.0 refer to these names.
_blank_embedding, _refuse_to_save = _blank_layer, owners.refuse_to_save


def install(model: nn.Module, weights: Mapping[Any, QuantWeight], activations: str | None) -> None:
    """Converts each of these layers where it stands, so that its hooks and its aliases remain."""
    for layer, weight in weights.items():
        if not isinstance(layer, nn.Embedding):
            layer.out_features, layer.in_features = len(weight.codes), weight.in_features
            layer.activations = activations
        if is_conv1d(layer):
            weight.shape, weight.is_transposed = (layer.in_features, layer.out_features), True
        del layer.weight
        layer.__class__ = _quantized_class(dense_class(layer))
        layer.weight = weight.train(layer.training)
    owners.adjust(model)
    adapters.mark_copies(model)
    adapters.watch_registrations(make_dense)


def make_dense(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Gives each quantized layer the frozen weight that its codes stand for. Ties remain."""
    dense: dict[QuantWeight, nn.Parameter] = {}
    for layer in list(model.modules()):
        for name in [name for name, _ in layer.named_children() if isinstance(layer, QuantModule)]:
            if isinstance(weight := getattr(layer, name), QuantWeight):
                if weight not in dense:
                    dense[weight] = nn.Parameter(weight.dense(dtype), requires_grad=False)
                setattr(layer, name, dense[weight])


def dequantized(model: _Model, dtype: torch.dtype | None = None) -> _Model:
    """Returns a copy in plain torch, with the weights that the codes stand for."""
    model = copy.deepcopy(model)
    make_dense(model, dtype)
    for module in model.modules():
        for name in ("save_pretrained", "get_output_embeddings"):
            vars(module).pop(name, None)
    return model.to(dtype) if dtype else model
