"""The test cases of the rotary embedding."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxweld.kernels.gpu.runtime import targets
from fxweld.ops import rotary
from fxweld.proof.matmul_cases import SPLITTING, across_dtypes
from fxweld.proof.op_info import Case, OpInfo, TensorFactory


class Heads(NamedTuple):
    tokens: int
    head_dim: int
    width: int
    interleaved: bool = False
    normed: bool = False
    slots: str | None = None  # "positions" or "length"
    layout: str = "plain"


_HEADS = (
    Heads(1, 64, 64, slots="length"),
    Heads(3, 40, 24, normed=True, slots="positions", layout="sliced"),
    Heads(5, 20, 20, interleaved=True, normed=True, layout="transposed"),
    Heads(2, 70, 36, interleaved=True, slots="length", layout="sliced"),
    Heads(9, 128, 128, normed=True, slots="length"),
    Heads(1, 2, 2),
    Heads(4, 8, 0, slots="positions"),
    Heads(2, 18, 18, layout="transposed"),
    Heads(1, rotary.MAX_HEAD_DIM, 32, normed=True),
    Heads(0, 16, 16, slots="length"),
)


def _rotary(size: Heads, make: TensorFactory) -> tuple[object, ...]:
    def heads(count: int, tokens: int = size.tokens, head_dim: int = size.head_dim) -> Tensor:
        return (
            make.matrix(2 * tokens * count, head_dim)
            .unflatten(0, (2, tokens, count))
            .transpose(1, 2)
        )

    angles = 3 * torch.randn(2, 1, size.tokens, size.width, device=make.device)
    angles = angles if size.layout == "transposed" else angles.to(make.dtype)
    a = rotary.Arguments(heads(3), heads(2), angles.cos(), angles.sin(), size.interleaved)
    a = a._replace(tokens_first=size.layout != "sliced")
    if size.normed:
        first, second = make.matrix(size.head_dim, 2).unbind(1)
        a = a._replace(query_norm=first, key_norm=second, eps=0.01, offset=float(size.interleaved))
    if size.slots:
        wider = size.head_dim + 30
        a = a._replace(
            value=heads(2, head_dim=wider), keys=heads(2, 12), values=heads(2, 12, wider)
        )
    if size.slots == "positions":
        a = a._replace(positions=torch.randperm(12)[: size.tokens].to(make.device))
    elif size.slots == "length":
        a = a._replace(length=torch.tensor(3, device=make.device))
    return tuple(a)


class _Rotating(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.heads = width // 16
        self.cos, self.sin = (nn.Parameter(torch.rand(1, 1, 1, 16)) for _ in range(2))
        self.norms = nn.ModuleList(nn.RMSNorm(16, eps=1e-6) for _ in range(2))
        nn.init.normal_(self.norms[1].weight)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        def rotated(v: Tensor) -> Tensor:
            return v * self.cos + torch.cat((-v[..., 8:], v[..., :8]), -1) * self.sin

        query, key = (rotated(norm(x.view(1, len(x), self.heads, 16))) for norm in self.norms)
        return (query + key).view(len(x), -1)


def _compile_cases(target: targets.Target) -> Iterator[Case]:
    return (Case(size, torch.bfloat16) for size in (*_HEADS[:3], _HEADS[8]))


ROTARY = OpInfo(
    rotary.OP,
    rotary.reference,
    _rotary,
    functools.partial(across_dtypes, _HEADS),
    _compile_cases,
    SPLITTING,
    _Rotating,
    disable=("sequence",),
)
