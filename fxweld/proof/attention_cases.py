"""The test cases of attention."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.checks import DTYPES
from fxweld.kernels.gpu.attention import flash_tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.ops import attention
from fxweld.proof import simulation
from fxweld.proof.op_info import Case, Context, OpInfo, TensorFactory


class Size(NamedTuple):
    tokens: int
    keys: int
    head_dim: int
    value_dim: int
    group: int = 3
    kv_heads: int = 1
    batch: int = 1
    # "sdpa" has a boolean mask, and "by hand" an additive one, a cap and sinks. "lowest" has a mask
    # for each head, filled with the dtype's minimum. "causal" has the flag alone. In "latent", V is
    # a view of K. "tensors" passes the scale and the cap as tensors.
    kind: str = "sdpa"
    layout: str = "plain"


# No tile divides these sizes, and their masks hide whole blocks, splits and rows.
EDGE_SIZES = (
    Size(1, 300, 24, 24, kv_heads=2, batch=2),
    Size(3, 270, 40, 12, kind="by hand", layout="sliced"),
    Size(8, 150, 16, 16, group=10, kind="lowest", layout="transposed"),
    Size(2, 70, 48, 32, kind="latent"),
    Size(3, 9, 8, 8, kind="causal"),
    Size(2, 40, 16, 16, kind="tensors"),
    Size(20, 140, 20, 33, group=2, kind="by hand"),
    Size(19, 80, 16, 16, group=1, batch=2, kind="lowest", layout="sliced"),
    Size(33, 20, 72, 72, group=2, kind="causal", layout="transposed"),
    Size(1, 0, 8, 8, kind="lowest"),
    Size(0, 5, 8, 8),
)
_WIDE = (
    Size(1, 40, 576, 512, group=16, kind="latent"),
    Size(2, 40, 320, 256, group=2),
    Size(130, 150, 192, 128, group=1, kind="causal"),
)
# This stands for padded sequences of any length, whose masks' rows are not aligned.
MASKED_PROMPT = Size(255, 255, 128, 128, group=1)
_RAGGED = (
    MASKED_PROMPT,
    Size(255, 255, 256, 256, group=1),
    Size(7, 255, 128, 128, group=32, kind="by hand"),
)
# Each (head_dim, value_dim) here is the largest of a class that shares its tiles.
_WIDTHS = ((64, 64), (128, 128), (192, 128), (256, 256), (576, 512))


def _visible(shape: tuple[int, ...], keys: int, device: torch.device) -> Tensor:
    """Each row sees two short runs of keys; the last of several rows sees none."""
    position = torch.arange(keys, device=device) - torch.randint(9, (*shape, 1), device=device)
    visible = (position < keys // 8) | (position > keys - 16)
    if math.prod(shape) > 1:
        visible[-1, -1, -1] = False
    return visible


def _arguments(size: Size, make: TensorFactory) -> attention.Arguments:
    heads = size.kv_heads * size.group

    def tensor(count: int, length: int, width: int) -> Tensor:
        return make.matrix(size.batch * count * length, width).unflatten(
            0, (size.batch, count, length)
        )

    key = tensor(size.kv_heads, size.keys, size.head_dim)
    latent = size.kind == "latent"
    value = (
        key[..., : size.value_dim] if latent else tensor(size.kv_heads, size.keys, size.value_dim)
    )
    args = attention.Arguments(tensor(heads, size.tokens, size.head_dim), key, value)
    rows = size.batch, heads if size.kind == "lowest" else 1, size.tokens
    visible = _visible(rows, size.keys, make.device)
    if size.kind == "causal":
        return args._replace(causal=True, tokens_first=True)
    if size.kind == "tensors":
        return args._replace(scale=make.number(-0.3), cap=make.number(4.0))
    if size.kind == "lowest":
        return args._replace(mask=visible, fill=torch.finfo(make.dtype).min, empty_is_nan=True)
    if size.kind == "by hand":
        bias = torch.randn_like(visible, dtype=make.dtype).where(visible, -math.inf)
        sinks = make.matrix(heads, 1)[None, :, None] if size.tokens % 2 else None
        return args._replace(mask=bias, sinks=sinks, scale=0.04, cap=5.0, empty_is_nan=True)
    return args._replace(mask=visible)


def splitting(splits: int) -> Context:
    """Makes decode split its keys this many ways, however few they are."""
    return mock.patch.object(
        flash_tiles, "key_splits", lambda tile, *sizes: splits if tile.token_gen else 1
    )


def _cases(device: torch.device) -> Iterator[Case]:
    on_gpu = targets.target_of(device) is not None
    for dtype in DTYPES:
        for size in (*EDGE_SIZES, *_WIDE):
            yield Case(size, dtype)
            if on_gpu and size.tokens <= attention.DECODE_TOKENS and dtype != torch.float16:
                yield Case(size, dtype, functools.partial(splitting, 3))
        if not simulation.is_active():
            yield Case(Size(1, 9000, 128, 128, group=4, kv_heads=3), dtype)
            yield Case(Size(700, 700, 64, 64, kv_heads=2, kind="by hand"), dtype)


def _compile_cases(target: targets.Target) -> Iterator[Case]:
    """Selects each tile once, with the mask, cap and sinks that need the most registers."""
    shapes = [(1, 4), (2, 16), (7, 32), (255, 1)]
    seen = set()
    choices: dict[object, Callable[[], Context]] = defaultdict(
        lambda: functools.partial(splitting, 2)
    )
    for dtype, widths, (tokens, group) in itertools.product(DTYPES[::-1], _WIDTHS, shapes):
        for kind in ("by hand", "latent") if widths[0] > 256 else ("by hand",):
            size = Size(tokens, 64, widths[0], widths[1], group, kind=kind)
            args = _arguments(size, TensorFactory(dtype, torch.device("cpu"), size.layout))
            tile = flash_tiles.AttentionTile.of(target, *args[:3])
            # fp16 and bf16 take the same tiles, and differ in one instruction.
            key = dtype.itemsize, widths, kind, tile.token_gen, tile.block_m
            if key not in seen or (dtype == torch.float16 and widths == _WIDTHS[1]):
                seen.add(key)
                choice = tile.token_gen, tile.block_m, tile.block_n, tile.warps
                staging = tile.full_kv, tile.shared_kv, tile.double_buffer, tile.mla_mode
                yield Case(size, dtype, choices[choice, staging])
    # Strides and alignment specialise a kernel too.
    yield from (Case(size, torch.bfloat16) for size in EDGE_SIZES[:6])
    yield from (Case(size, torch.bfloat16) for size in _RAGGED)


class _Layer(nn.Module):
    """The rows are the tokens of one sequence, which attend to part of a fixed cache."""

    visible: Tensor

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        head_dim = math.gcd(width, 128)
        shape = 1, max(width // head_dim // 4, 1), 9 * inner, head_dim
        self.keys, self.values = (nn.Parameter(torch.randn(shape)) for _ in range(2))
        self.register_buffer("visible", torch.arange(9 * inner).view(1, 1, 1, -1) < 3 * inner)

    def forward(self, x: Tensor) -> Tensor:
        query = x.unflatten(1, (-1, self.keys.shape[3]))[None].transpose(1, 2)
        result = F.scaled_dot_product_attention(
            query, self.keys, self.values, self.visible, enable_gqa=True
        )
        return result.transpose(1, 2).reshape(x.shape)


ATTENTION = OpInfo(
    attention.OP,
    attention.reference,
    _arguments,
    _cases,
    _compile_cases,
    functools.partial(splitting, 2),
    _Layer,
)
