"""The one configuration from which every attention kernel is generated.

A tile's rows are token slots times query heads of one KV head:

    row = slot * heads_per_tile + head          slot 0: h0 h1 h2 h3   slot 1: h0 h1 h2 h3   padding

Decode folds a whole group and all new tokens into one tile, and splits the keys. Prefill gives each
head its own tiles. Programs are numbered along one grid axis, since the others end at 65,535.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.kernels.gpu.runtime.targets import Target

# A call with at most this many tokens is decode, as in ops/attention.py.
_DECODE_TOKENS = 8
MAX_SPLITS = 32
# Up to this many keys, the launch that would merge the splits likely costs more than they save.
_MOST_UNSPLIT_KEYS = 256
_KEYS_PER_SPLIT = 64
# Triton's dot takes no operand with a side shorter than this.
_SMALLEST = 16
# The mask is scanned for tiles of at least these sizes, which bounds the schedule's size.
_MIN_KEYS = _MIN_ROWS = 16


def _power_of_two(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


class Place(NamedTuple):
    """The part of the output that one program computes."""

    batch: int
    kv_head: int
    first_head: int  # its first query head
    query_tile: int


@dataclass(frozen=True)
class AttentionTile:
    target: Target
    dtype: torch.dtype
    head_dim: int  # of Q and K
    value_dim: int
    group: int  # query heads per KV head
    token_gen: bool  # decode, not prefill
    mla_mode: bool = False  # V is a view of K's first columns
    q_seq_len: int = 1  # token slots that decode folds into M
    ragged_mask: bool = False  # its rows are not aligned, so each entry is a load of its own

    @classmethod
    def of(cls, target: Target, query: Tensor, key: Tensor, value: Tensor) -> "AttentionTile":
        tokens, head_dim, value_dim = query.shape[2], query.shape[3], value.shape[3]
        is_view = value.data_ptr() == key.data_ptr() and value.stride() == key.stride()
        # The shared columns must be the first of the two parts in which a row is loaded.
        shared = value_dim == _power_of_two(head_dim + 1) // 2 >= _SMALLEST
        token_gen = tokens <= _DECODE_TOKENS
        slots = _power_of_two(tokens) if token_gen else 1
        group = query.shape[1] // key.shape[1]
        return cls(
            target, query.dtype, head_dim, value_dim, group, token_gen, is_view and shared, slots
        )

    # Shape

    @property
    def _has_tensor_cores(self) -> bool:
        return self.target.has_matrix_cores(self.dtype)

    @property
    def _has_warpgroups(self) -> bool:
        return self.target.architecture in ("sm_90", "sm_100")

    @property
    def _lacks_fast_mma(self) -> bool:
        """Without tensor cores, or in fp32, operands crowd the registers: tiles stay smallest."""
        return not self._has_tensor_cores or self.dtype == torch.float32

    @property
    def _is_wide(self) -> bool:
        """A row's sums fill the registers, so tiles stay smallest. On RDNA they do so sooner."""
        return self._width > (128 if self.target.is_rdna else 256)

    @property
    def block_v(self) -> int:
        return max(_power_of_two(self.value_dim), _SMALLEST)

    @property
    def _width(self) -> int:
        return max(self.block_v, sum(self.head_dim_parts))

    @property
    def _max_rows(self) -> int:
        if self._lacks_fast_mma or self._is_wide:
            return 16
        if self.target.is_rdna and self.token_gen:  # the next block of K takes registers too
            return 32
        return 128 if self._width <= 128 and not self.token_gen else 64

    @property
    def heads_per_tile(self) -> int:
        return min(self.group, self._max_rows // self.q_seq_len) if self.token_gen else 1

    @property
    def block_m(self) -> int:
        if not self.token_gen:
            return self._max_rows
        return max(_power_of_two(self.heads_per_tile * self.q_seq_len), _MIN_ROWS)

    @property
    def tokens_per_tile(self) -> int:
        return self.q_seq_len if self.token_gen else self.block_m

    @property
    def block_n(self) -> int:
        """The number of keys in a block."""
        # WMMA takes whole blocks of K and V from registers.
        if self._lacks_fast_mma or self._is_wide or self.target.is_rdna:
            return _MIN_KEYS
        if self.token_gen and self.block_m == 16:
            if self._width <= 64 and self.target.is_amd:  # on NVIDIA, so many keys spill
                return 128
            return 64 if self._width <= 128 else 32
        if self.ragged_mask and self._width > 64:  # each entry's address takes two registers
            roomy = self.target.is_cdna or (self.target.name == "sm_90" and not self.token_gen)
            return 32 if roomy else _MIN_KEYS
        # mma.sync takes its operands from registers, and so leaves fewer for the scores.
        widest = 128 if self.target.is_amd or self._has_warpgroups else 64
        return 64 if self._width <= widest and not self.token_gen else 32

    @property
    def warps(self) -> int:
        if self.target.is_cdna:
            return 4
        return 8 if self._lacks_fast_mma or self._width > 128 or self.block_m > 64 else 4

    @property
    def mma_shape(self) -> tuple[int, int, int] | None:
        """The (M, N, K) of the MMA that multiplies Q and K, or None where Triton emits none."""
        if not self._has_tensor_cores:
            return None
        if not self.target.is_amd:
            by_warpgroup = self._has_warpgroups and self.block_m >= 64
            return (64, self.block_n, 16) if by_warpgroup else (16, 8, 16)
        if self.target.is_rdna:
            return 16, 16, 16
        side = 16 if self.token_gen or min(self.block_m, self.block_n) < 32 else 32
        elements = (
            64 if self.dtype == torch.float32 else 512 if self.target.name == "gfx950" else 256
        )
        return side, side, elements // side

    # Staging

    @property
    def head_dim_padded(self) -> bool:
        """Whether rows are padded to a power of two. If not, they are split: 576 is 512 + 64."""
        return self.target.name != "gfx950" and self.head_dim <= 128 and not self.mla_mode

    @property
    def head_dim_parts(self) -> tuple[int, int]:
        if self.head_dim_padded or self.head_dim <= _SMALLEST:
            return max(_power_of_two(self.head_dim), _SMALLEST), 0
        first = _power_of_two(self.head_dim + 1) // 2
        rest = self.head_dim - first
        return first, rest and max(_power_of_two(rest), _SMALLEST)

    @property
    def shared_kv(self) -> bool:
        """Whether V is loaded after K is used, into its place. If not, both are in flight."""
        return self.token_gen and self.head_dim > 256

    @property
    def full_kv(self) -> bool:
        """Whether whole rows of K are staged. If not, Q and K come in slices of head_dim."""
        if self.target.name == "gfx950":
            return True
        if self.target.is_rdna and self._is_wide:  # the whole of Q would stay in registers
            return False
        small = self._has_tensor_cores or self._width <= 32
        return small and self._staged_bytes(whole=True) <= self.target.shared_memory

    @property
    def slice_width(self) -> int:
        if self._has_tensor_cores:
            return 64
        # With fewer and longer slices, LLVM unrolls their loop and loads them all at once.
        return 4 if self.target.is_rdna else _SMALLEST

    @property
    def double_buffer(self) -> bool:
        """Whether Triton pipelines the loads of K and V. On RDNA they would wait in registers."""
        if self.token_gen:
            return not (self.target.is_amd or self._lacks_fast_mma or self._is_wide)
        return not self.target.is_rdna

    @property
    def stages(self) -> int:
        """Decode waits for memory alone, so it loads further ahead where it has the room."""
        is_deep = self.token_gen and self.target.shared_memory >= 160 << 10
        return 1 + self.double_buffer * (1 + is_deep)

    @property
    def double_buffer_k_only(self) -> bool:
        """Whether the kernel itself loads the next block of K ahead."""
        return self.token_gen and not self.double_buffer and self.block_n <= 64 and self.full_kv

    def _staged_bytes(self, whole: bool) -> int:
        width, size = sum(self.head_dim_parts) if whole else self.slice_width, self.dtype.itemsize
        query, keys = self.block_m * width * size, self.block_n * width * size
        values, copies = self.block_n * self.block_v * size, self.stages
        # Decode's MMA reads registers, so the block that it multiplies has left shared memory.
        copies -= self.token_gen and self.double_buffer and self.block_m < 64
        # Weights, masks and results pass through shared memory too, to change their layout.
        scores, result = (size + 4) * self.block_m * self.block_n, 4 * self.block_m * self.block_v
        if not whole:  # only the loop over the slices is pipelined
            return max((query + keys) * copies + self.token_gen * values, values + scores, result)
        both = max(keys, values) if self.shared_kv else keys + values
        # AMD holds Q in registers, and pads what it stages.
        held = 2048 if self.target.is_amd else query
        return max(held + both * copies + scores, query, result)

    @property
    def shared_memory(self) -> int:
        """The most bytes that a program needs. Triton may manage with fewer."""
        return self._staged_bytes(self.full_kv)

    # Programs. flash_templates._locate computes the same maps on the device.

    @property
    def head_tiles(self) -> int:
        return _ceil_div(self.group, self.heads_per_tile)

    def query_tiles(self, tokens: int) -> int:
        return _ceil_div(tokens, self.tokens_per_tile)

    def programs(self, batch: int, kv_heads: int, tokens: int) -> int:
        return batch * kv_heads * self.head_tiles * self.query_tiles(tokens)

    def place(self, program: int, kv_heads: int, tokens: int) -> Place:
        """A head's last query tile comes first, because under a causal mask it takes longest."""
        rest, from_last = divmod(program, self.query_tiles(tokens))
        rest, head_tile = divmod(rest, self.head_tiles)
        batch, kv_head = divmod(rest, kv_heads)
        first_head = kv_head * self.group + head_tile * self.heads_per_tile
        return Place(batch, kv_head, first_head, self.query_tiles(tokens) - 1 - from_last)

    def offsets(self, place: Place, tokens: int, strides: Sequence[int]) -> list[int]:
        """Returns the offset of each unpadded row, in a query or an output with these strides."""
        rows = (
            divmod(row, self.heads_per_tile)
            for row in range(self.heads_per_tile * self.tokens_per_tile)
        )
        return [
            place.batch * strides[0] + head * strides[1] + token * strides[2]
            for slot, member in rows
            if (head := place.first_head + member) < (place.kv_head + 1) * self.group
            and (token := place.query_tile * self.tokens_per_tile + slot) < tokens
        ]


def most_programs(target: Target) -> int:
    """Split-KV aims at this many programs, so that each processor has several blocks in flight."""
    return 4 * target.processors


def key_splits(tile: AttentionTile, programs: int, keys: int) -> int:
    """Chooses the splits from the shapes alone. The kernel divides the visible keys among them."""
    if not tile.token_gen or keys <= _MOST_UNSPLIT_KEYS:
        return 1
    shares = _ceil_div(keys, max(tile.block_n, _KEYS_PER_SPLIT))
    return max(min(most_programs(tile.target) // programs, shares, MAX_SPLITS), 1)


def schedule_size(mask_shape: Sequence[int], tokens: int, keys: int) -> int:
    """Returns the integers of scratch that list each tile's visible key blocks, for any tile."""
    lists = mask_shape[0] * mask_shape[1] * _ceil_div(tokens, _MIN_ROWS)
    return lists * (1 + _ceil_div(keys, _MIN_KEYS))
