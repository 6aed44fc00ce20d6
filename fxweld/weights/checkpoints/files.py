"""A checkpoint's files. An error names the file, the tensor or setting, and the cause."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_REQUIRED = object()


class Settings:
    """A JSON object in a file."""

    def __init__(self, values: Any, file: str, path: str = "") -> None:
        self.values, self.file, self.path = values, file, path
        if not isinstance(values, dict):
            raise ValueError(f"{file}: {path.rstrip('.') or 'its content'} must be an object.")

    @classmethod
    def read(cls, file: str) -> "Settings":
        try:
            return cls(json.loads(Path(file).read_bytes()), file)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"{file}: it is not whole JSON: {error}.") from error

    def fail(self, key: str, cause: str) -> NoReturn:
        raise ValueError(f"{self.file}: {self.path}{key} {cause}.")

    def get(self, key: str, allowed: type | Collection[Any], default: Any = _REQUIRED) -> Any:
        """`allowed` is a type, or the values that we support. null counts as absent."""
        found = self.values.get(key)
        if found is None:
            return self.fail(key, "is missing") if default is _REQUIRED else default
        if isinstance(allowed, type):
            if not isinstance(found, allowed):
                self.fail(key, f"is {found!r}, and must be of type {allowed.__name__}")
        elif not any(found == each and type(found) is type(each) for each in allowed):
            self.fail(key, f"is {found!r}, and fxweld supports {', '.join(map(repr, allowed))}")
        return found

    def matches(self, key: str, pattern: str, name: str) -> bool:
        try:
            return bool(re.match(pattern, name))
        except re.error as error:
            self.fail(key, f"holds {pattern!r}, which is no regular expression: {error}")

    def within(self, key: str) -> "Settings":
        return Settings(self.get(key, dict), self.file, f"{self.path}{key}.")

    def refuse(self, *keys: str) -> None:
        """These would change what the weights mean."""
        for key in keys:
            if self.values.get(key):
                self.fail(key, "is set, and fxweld does not support it")


class Tensors:
    """The tensors of safetensors files. Each is taken once, so that what remains is known."""

    def __init__(self, listing: str, files: Collection[str], stack: contextlib.ExitStack) -> None:
        from safetensors import SafetensorError, safe_open

        self.listing = listing  # the file that answers for a tensor which is nowhere
        self.homes: dict[str, str] = {}
        self.remaining: dict[str, Any] = {}
        for file in files:
            try:
                opened = stack.enter_context(safe_open(file, "pt"))
            except SafetensorError as error:
                raise ValueError(f"{file}: it is truncated or damaged: {error}.") from error
            for name in opened.keys():  # noqa: SIM118
                if name in self.homes:
                    self.fail(name, f"is also in {file}")
                self.homes[name], self.remaining[name] = file, opened

    def __contains__(self, name: str) -> bool:
        return name in self.remaining

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.remaining))

    def fail(self, name: str, cause: str) -> NoReturn:
        raise ValueError(f"{self.homes.get(name, self.listing)}: the tensor {name} {cause}.")

    def stored_dtype(self, name: str) -> str:
        """As safetensors names it, such as "BF16"."""
        return self.remaining[name].get_slice(name).get_dtype()

    def take(self, name: str, dtypes: Collection[torch.dtype] = (), *shapes: Any) -> Tensor:
        """It must have one of these dtypes and one of these shapes, where any are given."""
        if name not in self.remaining:
            self.fail(name, "is missing")
        tensor = self.remaining.pop(name).get_tensor(name)
        if dtypes and tensor.dtype not in dtypes:
            self.fail(name, f"is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}")
        if shapes and tensor.shape not in shapes:
            self.fail(name, f"has shape {list(tensor.shape)}, and must have {list(shapes[0])}")
        return tensor

    def take_scales(self, name: str, *shapes: Any) -> Tensor:
        scales = self.take(name, (torch.float16, torch.bfloat16, torch.float32), *shapes)
        if not scales.isfinite().all():
            self.fail(name, "is not finite")
        return scales
