"""sequence: several launches on the CPU, as one call. It writes only to the tensors in `written`.

Its program is a text of words, each ended by a space. A step is an out variant's name and its
arguments, or `view`, a tensor, an offset, sizes and strides. A tensor is its index in `read`, then
`written`, then the views so far. None is `-`, a float is its 64 bits, and a list begins with its
length. A number may be a product: `64*3.0` is 64 times the size of tensor 3 along axis 0. Every
launch checks its arguments as it does in a call of its own.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from fxweld import torch_private
from fxweld.ops.library import LIBRARY
from fxweld.torch_private import OpOverload

_Operand = TypeVar("_Operand")

LIBRARY.define("sequence_out(Tensor[] read, Tensor(a!)[] written, str program) -> ()")
OUT_OP = torch.ops.fxweld.sequence_out.default
torch.library.register_fake(OUT_OP, lambda *args, **kwargs: None, lib=LIBRARY)


def _words(arg: Any, kind: str, index_of: Callable[[_Operand], int]) -> Iterator[int | str]:
    if arg is None:
        yield "-"
    elif isinstance(arg, list | tuple):
        yield len(arg)
        for each in arg:
            yield from _words(each, kind, index_of)
    elif "Tensor" in kind:
        yield index_of(arg)
    elif "float" in kind:
        yield from struct.unpack("q", struct.pack("d", arg))
    else:
        yield arg if isinstance(arg, str) else int(arg)


def launch_step(
    out_op: OpOverload, args: Sequence[object], index_of: Callable[[_Operand], int]
) -> str:
    pairs = zip(args, torch_private.schema_arguments(out_op), strict=True)
    words = (word for arg, formal in pairs for word in _words(arg, str(formal.type), index_of))
    return "".join(f"{word} " for word in (out_op.name(), *words))


def size_word(factor: int, axes: Sequence[tuple[int, int]]) -> str:
    return "*".join([str(factor), *(f"{index}.{axis}" for index, axis in axes)])


def view_step(
    index: int, offset: object, sizes: Sequence[object], strides: Sequence[object]
) -> str:
    words = "view", index, offset, len(sizes), *sizes, len(strides), *strides
    return "".join(f"{word} " for word in words)
