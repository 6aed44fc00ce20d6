"""Reads a checkpoint's files. An error names the file, the tensor or setting, and the cause."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from fxweld.weights.checkpoints.settings import Settings

if TYPE_CHECKING:
    from safetensors import safe_open

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# The keywords of `from_pretrained` that say where its files are.
HUB_KEYWORDS = (
    *("revision", "cache_dir", "token", "subfolder", "local_files_only", "force_download"),
    "proxies",
)


class Folder:
    """A local folder, or a repository of the hub. Its files stay open until `stack` closes."""

    def __init__(
        self, source: str, keywords: Mapping[str, object], stack: contextlib.ExitStack
    ) -> None:
        self.source, self.stack = source, stack
        self.hub = {key: keywords[key] for key in HUB_KEYWORDS if key in keywords}

    def find(self, name: str) -> str | None:
        from transformers.utils import cached_file

        return cached_file(
            self.source, name, **self.hub, _raise_exceptions_for_missing_entries=False
        )

    def read(self, name: str) -> Settings | None:
        if not (file := self.find(name)):
            return None
        try:
            values = json.loads(Path(file).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}: it is not whole JSON: {error}.") from error
        return Settings(values, file)

    def open(self, names: Sequence[str], maps: bool) -> "Tensors | None":
        """Opens the first of these that exists, each being a safetensors file or an index."""
        for name in names:
            if name.endswith(".safetensors") and (file := self.find(name)):
                return Tensors(file, [file], self.stack, maps)
            if name.endswith(".json") and (index := self.read(name)):
                return Tensors(index.file, list(self._shards(index)), self.stack, maps)
        return None

    def _shards(self, index: Settings) -> Iterator[str]:
        file_of = index.within("weight_map")
        for name in dict.fromkeys(file_of.get(tensor, str) for tensor in file_of.values):
            if os.path.dirname(name) or not (file := self.find(name)):
                raise FileNotFoundError(f"{index.file}: the shard {name} is missing.")
            yield file


class Tensors:
    """The tensors of safetensors files. Each is taken once, so that what remains is known."""

    def __init__(
        self, listing: str, files: Collection[str], stack: contextlib.ExitStack, maps: bool
    ) -> None:
        self.backend = "mmap" if maps else "pread"
        self.listing = listing  # the file that an error names when a tensor is missing
        self.file_of: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.remaining: dict[str, safe_open] = {}
        for file in files:
            self.add(file, stack)

    def add(self, file: str, stack: contextlib.ExitStack) -> None:
        """Adds a file's tensors, and reads only its header."""
        from safetensors import SafetensorError, safe_open

        try:
            opened = stack.enter_context(safe_open(file, "pt", backend=self.backend))
        except SafetensorError as error:
            raise ValueError(f"{file}: it is truncated or damaged: {error}.") from error
        for name in opened.keys():  # noqa: SIM118
            if name in self.file_of:
                self.fail(name, f"is also in {file}")
            self.file_of[name], self.remaining[name] = file, opened
            self.shapes[name] = tuple(opened.get_slice(name).get_shape())

    def __contains__(self, name: str) -> bool:
        return name in self.remaining

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.remaining))

    def fail(self, name: str, cause: str) -> NoReturn:
        raise ValueError(f"{self.file_of.get(name, self.listing)}: the tensor {name} {cause}.")

    def stored_dtype(self, name: str) -> str:
        """Returns the dtype as safetensors names it, such as "BF16"."""
        return self.remaining[name].get_slice(name).get_dtype()

    def drop(self, name: str) -> None:
        del self.remaining[name]

    def peek(self, name: str) -> Tensor:
        if name not in self.remaining:
            self.fail(name, "is missing")
        return self.remaining[name].get_tensor(name)

    def take(
        self, name: str, dtypes: Collection[torch.dtype] = (), *shapes: tuple[int, ...]
    ) -> Tensor:
        """Removes and returns a tensor, which must have one of any dtypes and shapes given."""
        tensor = self.peek(name)
        self.drop(name)
        if dtypes and tensor.dtype not in dtypes:
            self.fail(name, f"is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}")
        if shapes and tensor.shape not in shapes:
            self.fail(name, f"has shape {list(tensor.shape)}, and must have {list(shapes[0])}")
        return tensor

    def take_scales(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        scales = self.take(name, (torch.float16, torch.bfloat16, torch.float32), *shapes)
        if not scales.isfinite().all():
            self.fail(name, "is not finite")
        return scales

    def take_all(self) -> dict[str, Tensor]:
        """Takes all that remain. Where the files are mapped, nothing is read yet."""
        return {name: self.take(name) for name in self}
