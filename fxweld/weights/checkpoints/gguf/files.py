"""Opens a GGUF file, or all the parts of a split one. An error names the file and the cause."""

import math
import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import gguf
import numpy as np
import torch
from torch import Tensor

from fxweld.weights.checkpoints.files import Folder
from fxweld.weights.checkpoints.settings import Settings

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# Most files name one end token, and llama.cpp knows the others by these spellings.
END_TOKENS = (
    *(b"<|endoftext|>", b"<|end_of_text|>", b"<|eot_id|>", b"<|eom_id|>", b"<|im_end|>"),
    *(b"<end_of_turn>", b"<|end|>", b"<|return|>", b"<|call|>"),
)
_ARRAY, _STRING = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING
# Rows are read about this many weights at a time, so that the temporary tensors stay small.
_WEIGHTS_AT_ONCE = 1 << 20


class _Reader(gguf.GGUFReader):
    """Takes arrays whole. One of strings reads as the places of END_TOKENS in it, or -1.

    The package makes an array of each item: seconds and hundreds of megabytes for a vocabulary.
    """

    def _get_field_parts(
        self, start: int, kind: int
    ) -> tuple[int, list[np.ndarray], list[int], list[gguf.GGUFValueType]]:
        if kind != _ARRAY:
            return super()._get_field_parts(start, kind)
        content, end = memoryview(self.data), start + 12
        item, count = struct.unpack_from("<IQ", content, start)
        if item != _STRING:
            values = np.frombuffer(content, self.gguf_scalar_to_np[item], count, end)
            return 12 + values.nbytes, [values], [0], [_ARRAY, item]
        places = dict.fromkeys(END_TOKENS, -1)
        for place in range(count):
            begin = end + 8
            end = begin + struct.unpack_from("<Q", content, end)[0]
            if (text := content[begin:end].tobytes()) in places:
                places[text] = place
        values = np.array(list(places.values()))
        return end - start, [values], [0], [_ARRAY, gguf.GGUFValueType.INT64]


class Stored(NamedTuple):
    file: str
    name: str
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # as torch has it
    offset: int
    size: int

    def fail(self, cause: str) -> NoReturn:
        raise ValueError(f"{self.file}: the tensor {self.name} {cause}.")

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def chunks(self) -> Iterator[Tensor]:
        """Yields its rows, as bytes. They are read, since a mapped file would stay resident."""
        step, width = max(_WEIGHTS_AT_ONCE // self.shape[-1], 1), self.size // self.rows
        for first in range(0, self.rows, step):
            count = min(step, self.rows - first)
            flat = np.fromfile(
                self.file, np.uint8, count * width, offset=self.offset + first * width
            )
            yield torch.from_numpy(flat).view(count, width)

    def dense(self, dtype: torch.dtype) -> Tensor:
        result, first = torch.empty(self.rows, self.shape[-1], dtype=dtype), 0
        for rows in self.chunks():
            try:
                values = gguf.dequantize(rows.numpy(), self.type)
            except NotImplementedError:
                self.fail(f"is {self.type.name}, which the gguf package cannot read")
            result[first : (first := first + len(rows))] = torch.from_numpy(values)
        return result.view(self.shape)


def _header(file: str) -> tuple[Settings, list[Stored]]:
    with open(file, "rb") as opened:
        if opened.read(4) != b"GGUF":
            raise ValueError(f"{file}: it is not a GGUF file.")
    try:
        reader = _Reader(file)
        # A tokenizer's strings may be large, and are for transformers to read.
        values = {
            key: field.contents()
            for key, field in reader.fields.items()
            if key != "tokenizer.huggingface.json"
        }
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise ValueError(
            f"{file}: it is truncated or damaged, or too new for the gguf package: {error}."
        ) from error
    if reader.byte_order != "I":
        raise ValueError(f"{file}: it is for processors of the other byte order.")
    tensors = [
        Stored(file, t.name, t.tensor_type, tuple(t.shape.tolist()[::-1]), t.data_offset, t.n_bytes)
        for t in reader.tensors
    ]
    for each in tensors:
        if not each.size or each.offset + each.size > os.path.getsize(file):
            each.fail("is truncated")
    return Settings(values, file), tensors


def _find(folder: Folder, name: str) -> str:
    if not (file := folder.find(name)):
        raise FileNotFoundError(f"{folder.source!r} has no {name}.")
    return file


def parts_of(name: str) -> list[str]:
    """Returns the names of all the parts of a split file, given any one's."""
    if not (split := _PART.search(name)):
        return [name]
    count = split[1]
    return [
        f"{name[: split.start()]}-{i + 1:05}-of-{count}.gguf" for i in range(max(int(count), 1))
    ]


def open_all(folder: Folder, name: str) -> tuple[Settings, dict[str, Stored]]:
    """Returns the metadata, and the tensors by name."""
    headers = [_header(_find(folder, part)) for part in parts_of(name)]
    metadata, tensors = headers[0][0], dict[str, Stored]()
    if (count := metadata.get("split.count", int, 1) or 1) != len(headers):
        metadata.fail(
            "split.count", f"is {count}, so its name must end as -00001-of-{count:05}.gguf"
        )
    for each in (each for _, own in headers for each in own):
        if tensors.setdefault(each.name, each) is not each:
            each.fail(f"is also in {tensors[each.name].file}")
    return metadata, tensors
