"""Everything that Python code could read from an object: a digest of it, and a check for changes.

This stands in for Dynamo's guards. It covers all that is reachable, whether or not it is read.
Tensors count by their dtype, shape and strides. Their values are read anew at each call.
"""

import collections
import contextlib
import copyreg
import enum
import functools
import hashlib
import itertools
import logging
import operator
import re
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, re.Pattern),
    *(types.EllipsisType, np.generic, torch.dtype, torch.device, torch.layout),
)
# What these hold changes no result, or cannot be changed.
_NAMED = (
    *(types.ModuleType, types.BuiltinFunctionType, logging.Logger, weakref.ref),
    *(type(threading.Lock()), type(threading.RLock()), types.GenericAlias, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    types.WrapperDescriptorType,
)
# Ops, kernels and FSDP keep state of their own, which changes as they are called.
_MACHINERY = (
    *("torch._ops", "torch._library.", "torch._higher_order_ops.", "triton."),
    *("torch.distributed.fsdp.", "torch.distributed._composable"),
)
_STANDARD = "builtins", "collections", "abc", "typing"
_CALLED_DUNDERS = "__call__", "__getattr__", "__getattribute__", "__getitem__"
_CacheWrapper = type(functools.cache(print))
_ABSENT = object()


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    # A subclass or a sparse tensor has no address, and is never traced.
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    address = (tensor.data_ptr(), tensor.stride()) if is_plain else None
    return tensor.dtype, tensor.shape, tensor.device, address


def _layout(tensor: Tensor) -> tuple[object, ...]:
    *geometry, address = _geometry(tensor)
    return *geometry, address and tensor.stride()


def _content(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _ABSENT


@functools.cache
def _code_digest(code: types.CodeType) -> str:
    def spelled(constant: object) -> object:
        if isinstance(constant, types.CodeType):
            return _code_digest(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    parts = code.co_code, code.co_names, code.co_varnames, list(map(spelled, code.co_consts))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Snapshot:
    """`ignored` maps an object's id to attributes that are left out. Of an `opaque` object, only
    the class counts.

    Without `with_code`, classes and functions count by identity, which holds in this process only.
    """

    def __init__(
        self,
        ignored: Mapping[int, Collection[str]] | None = None,
        with_code: bool = True,
        opaque: tuple[type, ...] = (),
        with_addresses: bool = True,
    ) -> None:
        self.tensors: list[Tensor] = []
        self.machinery: list[object] = []  # what counts only by its class, and is never copied
        self._geometry = _geometry if with_addresses else _layout
        self.paths: dict[int, str] = {}  # each tensor's and each module's, by its id
        self.caches: list[functools._lru_cache_wrapper[object]] = []
        self._ignored, self._with_code, self._opaque = ignored or {}, with_code, opaque
        self._parts: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._copies: list[tuple[str, Collection[object], Collection[object]]] = []
        self._probes: list[tuple[Callable[[], object], object]] = []
        self._stamps: list[tuple[Callable[[], object], object]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._objects: list[object] = []
        self._types: list[type] = []
        self._geometries: list[tuple[object, ...]] = []
        self._views: list[Collection[object]] = []
        self._lengths: list[int] = []
        self._members: list[object] = []

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self._parts).encode()).hexdigest()

    def is_current(self) -> bool:
        """Whether nothing has changed. Each loop runs in C, since this is done at every call."""
        return (
            list(map(len, self._views)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._members))
            and list(map(type, self._objects)) == self._types
            and list(map(self._geometry, self.tensors)) == self._geometries
            and all(probe() is found for probe, found in self._probes)
            and all(stamp() == found for stamp, found in self._stamps)
        )

    def changes(self) -> list[str]:
        """Names the containers and the attributes that have changed, as far as they have names."""
        found: list[str] = []
        for path, container, before in self._copies:
            if isinstance(container, dict) and isinstance(before, dict):
                keys = (
                    k
                    for k in {**before, **container}
                    if before.get(k, self) is not container.get(k)
                )
                found += (f"{path}.{key}" for key in keys)
            elif list(map(id, container)) != list(map(id, before)):
                found.append(path)
        return [
            re.sub(r"\._(modules|buffers|parameters)\b", "", path).lstrip(".") for path in found
        ]

    def restore(self) -> None:
        """Puts back what each container held, so that no fake tensor outlives a trace."""
        for _, container, before in self._copies:
            if isinstance(container, dict | set):
                container.clear()
                container.update(before)  # type: ignore[arg-type]
            elif isinstance(container, list | collections.deque):
                container.clear()
                container.extend(before)
        for cell, content in self._cells:
            if content is not _ABSENT:
                cell.cell_contents = content

    def add_entry(self, table: Mapping[str, object], name: str) -> None:
        """Adds one entry of a table, such as a module's global, and none of the others."""
        probe = functools.partial(table.get, name, _ABSENT)
        self._probes.append((probe, probe()))
        self._parts.append(name)
        self.add(None if probe() is _ABSENT else probe(), name)

    def add(self, item: object, path: str = "") -> "Snapshot":
        # A class is tested by `type`, because an object may claim any `__class__`.
        kind = type(item)
        if issubclass(kind, _PLAIN):
            self._parts.append(item)
        elif isinstance(item, tuple | frozenset):
            self._add_each(kind.__name__, item, path)
        elif id(item) in self._seen:
            self._parts.append(("again", self._seen[id(item)][0]))
        else:
            self._seen[id(item)] = len(self._seen), item
            self._add_new(item, kind, path)
        return self

    def _add_new(self, item: object, kind: type, path: str) -> None:
        if isinstance(item, Tensor):
            self._add_tensor(item, path)
        elif kind in self._opaque:
            self._parts.append(kind.__name__)
        elif isinstance(item, (*_NAMED, *self._opaque)):
            self._parts.append(getattr(item, "__name__", kind.__name__))
        elif kind.__module__.startswith(_MACHINERY) and not isinstance(item, type | nn.Module):
            self._parts.append(str(item) if kind.__module__ == "torch._ops" else kind.__name__)
            self.machinery.append(item)
        elif isinstance(item, type | types.FunctionType) and not self._with_code:
            self._parts.append(id(item))
        elif isinstance(item, type):
            self._add_class(item)
        elif isinstance(item, types.FunctionType):
            self._add_function(item)
        elif isinstance(item, types.MethodType):
            self.add((item.__func__, item.__self__), path)
        elif isinstance(item, functools.partial):
            self.add((item.func, item.args, item.keywords), path)
        elif isinstance(item, staticmethod | classmethod):
            self.add(item.__func__)
        elif isinstance(item, property):
            self.add(item.fget)
        elif isinstance(item, _CacheWrapper):
            self.caches.append(item)
            self.add(item.__wrapped__)
        elif isinstance(item, np.ndarray):
            self.add_stamp(
                lambda: (item.shape, item.dtype, hashlib.sha256(item.tobytes()).digest())
            )
        else:
            self._add_object(item, kind, path)

    def _add_object(self, item: object, kind: type, path: str) -> None:
        self._objects.append(item)
        self._types.append(kind)
        self.add(kind)
        if isinstance(item, nn.Module):
            self.paths[id(item)] = path
        if isinstance(item, dict):
            self._watch(path, item, dict(item), item.keys(), item.values())
            self._add_items(item.items(), path)
        elif isinstance(item, list | set | collections.deque):
            self._watch(path, item, list(item), item)
            self._add_each(kind.__name__, item, path)
        elif hasattr(kind, "__slots__"):
            for name in (n for base in kind.__mro__ for n in vars(base).get("__slots__", ())):
                if not name.startswith("__"):
                    probe = functools.partial(getattr, item, name, None)
                    self._probes.append((probe, probe()))
                    self.add(probe(), path)
        if not kind.__dictoffset__ or kind is collections.OrderedDict:
            return
        attributes = vars(item)
        if left_out := self._ignored.get(id(item)):
            self.add_stamp(lambda: [name for name in attributes if name not in left_out])
            for name in [name for name in attributes if name not in left_out]:
                probe = functools.partial(attributes.get, name, _ABSENT)
                self._probes.append((probe, probe()))
                self.add(attributes[name], f"{path}.{name}")
        else:
            self._watch(path, attributes, dict(attributes), attributes.keys(), attributes.values())
            self._add_items(attributes.items(), path)

    def _add_items(self, items: Collection[tuple[object, object]], path: str) -> None:
        self._parts.append(len(items))
        for key, value in list(items):
            self.add(key)
            if isinstance(value, dict) and not value and type(value).__module__ in _STANDARD:
                # Most of a module's attributes are empty tables of hooks, so they take a short way.
                self._watch(f"{path}.{key}", value, {}, value)
                self._parts.append("{}")
            else:
                self.add(value, f"{path}.{key}" if isinstance(key, str) else path)

    def _add_each(self, name: str, items: Collection[object], path: str) -> None:
        self._parts.append((name, len(items)))
        is_unordered = isinstance(items, set | frozenset)
        ordered: Iterable[object] = sorted(items, key=repr) if is_unordered else items
        for each in ordered:
            self.add(each, path)

    def _add_tensor(self, tensor: Tensor, path: str) -> None:
        self.tensors.append(tensor)
        self.paths[id(tensor)] = path
        self._geometries.append(self._geometry(tensor))
        *geometry, address = _geometry(tensor)
        marks = [pair for pair in vars(tensor).items() if isinstance(pair[1], _PLAIN)]
        strides = address and tensor.stride()
        self._parts.append((type(tensor).__name__, *geometry, strides, marks))

    def _add_class(self, kind: type) -> None:
        self._parts.append((kind.__module__, kind.__qualname__))
        if kind.__module__.partition(".")[0] in _STANDARD:
            return
        if kind.__module__.startswith("torch"):
            # torch's version stands for the rest.
            self.add_entry(vars(kind), "forward")
        else:
            # `copy` and `pickle` would add this member later, which would look like a change.
            copyreg._slotnames(kind)  # type: ignore[attr-defined]
            members = vars(kind)
            self._watch(kind.__name__, members, list(members), members.values())
            for name, member in list(members.items()):
                if name in _CALLED_DUNDERS or not name.startswith(("__", "_abc_")):
                    self.add((name, member), f"{kind.__name__}.{name}")
        self.add(kind.__bases__)

    def _add_function(self, function: types.FunctionType) -> None:
        probe = functools.partial(getattr, function, "__code__")
        self._probes.append((probe, function.__code__))
        self._parts.append((function.__module__, _code_digest(function.__code__)))
        self.add((function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            content = _content(cell)
            self._cells.append((cell, content))
            self._probes.append((functools.partial(_content, cell), content))
            self.add(None if content is _ABSENT else content)

    def add_stamp(self, stamp: Callable[[], object]) -> None:
        """Adds what this returns, which counts by its value."""
        self._stamps.append((stamp, stamp()))
        self._parts.append(stamp())

    def _watch(
        self,
        path: str,
        container: Collection[object],
        copy: Collection[object],
        *views: Collection[object],
    ) -> None:
        self._copies.append((path, container, copy))
        for view in views:
            self._views.append(view)
            self._lengths.append(len(view))
            self._members += view
