"""Lets a model's own code read a quantized weight as the dense tensor that it replaced.

Each read dequantizes a temporary copy. A write to that copy would be lost, so it raises.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from fxweld import torch_private

_ADVICE = (
    "Resize the vocabulary or edit weights before the model is quantized, "
    "or name the layer in quantize's skip."
)
# These say nothing of the values, so they need no dense copy.
_METADATA = (
    *("size", "dim", "ndim", "ndimension", "numel", "nelement", "layout", "get_device"),
    *("is_cpu", "is_cuda", "is_meta", "is_floating_point", "is_complex", "is_leaf", "grad"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
)
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def refuse_write(what: str) -> NoReturn:
    raise AttributeError(f"A QuantWeight is read-only: {what}. {_ADVICE}")


class ReadsAsTensor:
    """This mixin has the methods and operators of a tensor, and torch's functions accept it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad = False
    if TYPE_CHECKING:

        @property
        def device(self) -> torch.device: ...

    def dense(self) -> Tensor:
        """Returns a new tensor with the values and the shape of this one."""
        raise NotImplementedError

    def has_values(self, tensor: Tensor) -> bool:
        return self.dense().equal(tensor.to(self.device, self.dtype))

    @property
    def data(self) -> "ReadsAsTensor":
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(_call(Tensor.unbind, self))

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_compiling() and _was_swapped(function, *args):
            args = args[::-1]
        return _call(function, *args, **(kwargs or {}))


def _was_swapped(function: Callable[..., object], *args: Any) -> bool:
    """Dynamo hands over `weight[x]` as `x[weight]`, and `weight @ x` as `x @ weight`."""
    if len(args) != 2 or not isinstance(args[0], Tensor):
        return False
    if function is not Tensor.matmul:
        return function is Tensor.__getitem__
    x, weight = args
    fits_swapped = weight.shape[1] == x.shape[max(x.dim() - 2, 0)]
    if fits_swapped and x.shape[-1] == weight.shape[0]:
        # Either may have been written. Python then makes the call again, in its true order.
        torch_private.graph_break()
        return False
    return fits_swapped


class _View(Tensor):
    """Marks a result that would have shared the dense weight's memory, such as `weight[0]`."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return _call(function, *args, **(kwargs or {}))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def _map(convert: Callable[[object], object], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_map(convert, each) for each in value])
    if type(value) is dict:
        return {key: _map(convert, each) for key, each in value.items()}
    return convert(value)


def _call(function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    if torch.compiler.is_compiling():
        # Dynamo can trace neither version counters nor storages.
        args, kwargs = _map(
            lambda each: each.dense() if isinstance(each, ReadsAsTensor) else each, (args, kwargs)
        )
        return function(*args, **kwargs)

    copies: list[Tensor] = []

    def as_tensor(value: object) -> object:
        if not isinstance(value, ReadsAsTensor | _View):
            return value
        # An inference tensor would not count the writes to it.
        with torch.inference_mode(False):
            copies.append(value.as_subclass(Tensor) if isinstance(value, _View) else value.dense())
        return copies[-1]

    def guarded(result: object) -> object:
        if type(result) is Tensor and any(torch_private.share_storage(result, c) for c in copies):
            return result.as_subclass(_View)
        return result

    args, kwargs = _map(as_tensor, (args, kwargs))
    versions = [torch_private.version_of(each) for each in copies]
    result = function(*args, **kwargs)
    if versions != [torch_private.version_of(each) for each in copies]:
        refuse_write(f"{function.__name__} cannot write to it")
    return _map(guarded, result)


def _writer(name: str) -> Callable[..., NoReturn]:
    def refuse(self: ReadsAsTensor, *args: object, **kwargs: object) -> NoReturn:
        refuse_write(f"{name} cannot write to it")

    return refuse


def _reader(name: str) -> object:
    is_method = callable(getattr(Tensor, name))

    def apply(tensor: Tensor, *args: object, **kwargs: object) -> object:
        member = getattr(tensor, name)
        return member(*args, **kwargs) if is_method else member

    def read(self: ReadsAsTensor, *args: object, **kwargs: object) -> object:
        if name in _METADATA:
            blank = torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)
            return apply(blank, *args, **kwargs)
        return _call(apply, self, *args, **kwargs)

    return read if is_method else property(read)


def _operator(name: str, is_reflected: bool = False) -> Callable[..., object]:
    function = getattr(operator, name)

    def read(self: ReadsAsTensor, *others: object) -> object:
        # Modules are compared by identity, as the keys of dicts.
        if name in _COMPARISONS and not isinstance(others[0], (Tensor, int, float)):
            return NotImplemented
        return _call(function, *others, self) if is_reflected else _call(function, self, *others)

    return read


def _add_members() -> None:
    """Adds them to the class, since with a `__getattr__` Dynamo would not see the buffers."""
    add = functools.partial(setattr, ReadsAsTensor)
    # A module's own method must not be hidden by a tensor's.
    own = {*vars(ReadsAsTensor), "shape", "dtype", "device", "order", "requires_grad_"}
    for name in dir(Tensor):
        if name not in own and not name.startswith("_"):
            add(name, _writer(name) if name.endswith("_") else _reader(name))
    for name in (*_ARITHMETIC, *_COMPARISONS, "neg", "pos", "abs", "getitem"):
        add(f"__{name}__", _operator(name))
    for name in _ARITHMETIC:
        add(f"__r{name}__", _operator(name, is_reflected=True))
        add(f"__i{name}__", _writer("an in-place operator"))
    add("__setitem__", _writer("an assignment"))


_add_members()
