"""Pre-shuffled layouts: a weight in the order in which a device's kernel consumes it.

A layout cuts the weight into fragments of a few rows and columns, laid out along K, then along N.
Within a fragment, the row and the column are split into digits, and the digits are reordered:

    mma     16 x 16    [row % 8][k // 2 % 4] [k // 8][row // 8][k % 2]    32 lanes of 8 elements
    mfma    16 x 32    [k // 8][row]         [k % 8]                      64 lanes of 8 elements
    vector   L x 2     [row]                 [k]                           L lanes of one bf16 pair

Packed data has the dtype bits16, on which torch has no arithmetic, and its shape names its layout.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime import targets

PACKED_DTYPE = torch.bits16


@dataclass(frozen=True)
class Layout:
    name: str
    row_digits: tuple[int, ...]
    k_digits: tuple[int, ...]
    order: tuple[int, ...]  # the digits' order, numbered as in (*row_digits, *k_digits)
    k_multiple: int  # K is padded with zeros to this, so that kernels need no remainder loop

    @property
    def rows(self) -> int:
        return math.prod(self.row_digits)

    def padded(self, n: int, k: int) -> tuple[int, int]:
        return _round_up(n, self.rows), _round_up(k, self.k_multiple)

    def _fragments(self, n: int, k: int) -> tuple[int, int]:
        n, k = self.padded(n, k)
        return n // self.rows, k // math.prod(self.k_digits)

    def packed_shape(self, weight: Tensor) -> tuple[int, ...]:
        digits = (*self.row_digits, *self.k_digits)
        *outer, last = (digits[i] for i in self.order)
        words = weight.dtype.itemsize // PACKED_DTYPE.itemsize
        return *self._fragments(*weight.shape), *outer, last * words

    def _axes(self) -> list[int]:
        """Permutes [N fragments, *row digits, K fragments, *K digits] into the packed order."""
        count = len(self.row_digits)
        return [0, count + 1, *(i + 1 if i < count else i + 2 for i in self.order)]

    def pack(self, weight: Tensor) -> Tensor:
        n, k = self.padded(*weight.shape)
        padded = F.pad(weight, (0, k - weight.shape[1], 0, n - weight.shape[0]))
        along_n, along_k = self._fragments(n, k)
        digits = padded.reshape(along_n, *self.row_digits, along_k, *self.k_digits)
        flat = digits.permute(self._axes()).flatten().contiguous()
        return flat.view(PACKED_DTYPE).view(self.packed_shape(weight))

    def unpack(self, packed: Tensor, n: int, k: int, dtype: torch.dtype) -> Tensor:
        axes = self._axes()
        digits = packed.view(dtype).permute([axes.index(i) for i in range(len(axes))])
        return digits.reshape(self.padded(n, k))[:n, :k]


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


MMA = Layout("mma", (2, 8), (2, 4, 2), (1, 3, 2, 0, 4), 256)
MFMA = Layout("mfma", (16,), (4, 8), (1, 0, 2), 256)


def layout_for(weight: Tensor) -> Layout:
    target = targets.target_of(weight.device)
    if target is not None:
        return MFMA if target.is_amd else MMA
    lanes = cpu.INSTRUCTION_SETS[cpu.instruction_set()].lanes
    pair = 2 if weight.dtype == torch.bfloat16 else 1
    return Layout("vector", (lanes,), (pair,), (0, 1), cpu.PADDING)
