"""rotary: the rotary embedding of a query and a key, with their norms and the cache's update.

    x = rms_norm(x) * (offset + norm)                 if x has a norm
    x[:R] = x[:R] * cos + swapped(x[:R]) * sin        R is the width of cos
    keys[:, :, slots] = key, and values[:, :, slots] = value        if there are keys

`swapped` maps each pair (a, b) to (-b, a). A pair is R / 2 apart, or adjacent if `interleaved`.
The slots are `positions`, or else they follow `length`, which then advances. It is for inference.

`rotate` is the rotation of one tensor alone, and has a gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.operands import Norm
from fxweld.ops import library
from fxweld.ops.matmul import normalized
from fxweld.torch_private import known

OP, OUT_OP = library.define(
    "rotary",
    "Tensor query, Tensor key, Tensor cos, Tensor sin, bool interleaved, bool tokens_first, "
    "Tensor? query_norm, Tensor? key_norm, float eps, float offset, Tensor? value, "
    "Tensor(k!)? keys, Tensor(v!)? values, Tensor? positions, Tensor(l!)? length",
    scratch=(),
    settings=(),
    several=True,
    # Functionalization takes no list from an op that writes.
    returns="(Tensor, Tensor)",
)
# A row is one tile of the GPU's kernel.
MAX_HEAD_DIM = 1024


class Arguments(NamedTuple):
    """The op's arguments, in its order."""

    query: Tensor  # [batch, heads, tokens, head_dim], like the key
    key: Tensor
    cos: Tensor  # broadcasts to [batch, heads, tokens, R], like sin; it may be float32
    sin: Tensor
    interleaved: bool = False
    tokens_first: bool = False  # the results are [batch, tokens, heads, head_dim]
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0
    value: Tensor | None = None
    keys: Tensor | None = None  # [batch, heads, slots, head_dim], like the values
    values: Tensor | None = None
    positions: Tensor | None = None
    length: Tensor | None = None

    @property
    def result_shapes(self) -> list[tuple[int, ...]]:
        order = (0, 2, 1, 3) if self.tokens_first else (0, 1, 2, 3)
        return [tuple(x.shape[axis] for axis in order) for x in (self.query, self.key)]


def _rotated(a: Arguments, x: Tensor, weight: Tensor | None) -> Tensor:
    x = x if weight is None else normalized(x, Norm(a.eps, offset=a.offset, weight=weight))
    part, rest = x[..., : a.cos.shape[3]], x[..., a.cos.shape[3] :]
    axis = -1 if a.interleaved else -2
    half = part.shape[3] // 2
    first, second = part.unflatten(3, (half, 2) if a.interleaved else (2, half)).unbind(axis)
    swapped = torch.stack((-second, first), axis).flatten(3)
    return torch.cat(((part * a.cos + swapped * a.sin).to(x.dtype), rest), 3)


def reference(*args: Any) -> list[Tensor]:
    a = Arguments(*args)
    results = [_rotated(a, a.query, a.query_norm), _rotated(a, a.key, a.key_norm)]
    if a.keys is not None:
        assert a.value is not None
        assert a.values is not None
        slots, tokens = a.positions, a.key.shape[2]
        if slots is None:
            assert a.length is not None
            slots = torch.arange(tokens, device=a.key.device) + a.length
            a.length.add_(tokens)
        a.keys.index_copy_(2, slots, results[1])
        a.values.index_copy_(2, slots, a.value)
    return [(x.transpose(1, 2) if a.tokens_first else x).contiguous() for x in results]


def check(a: Arguments) -> None:
    check_activation(a.query, "query")

    def operand(name: str, *shape: int | str, dtype: torch.dtype | None = None) -> None:
        check_operand(name, getattr(a, name), a.query, *shape, beside="query", dtype=dtype)

    leading = "batch", "heads", "tokens"
    operand("query", *leading, "head_dim")
    head_dim = a.query.shape[3]
    operand("key", *leading, head_dim)
    tables = torch.float32 if a.cos.dtype == torch.float32 else None
    operand("cos", *leading, "R", dtype=tables)
    operand("sin", *a.cos.shape, dtype=tables)
    if a.cos.shape[3] % 2 or not a.cos.shape[3] <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"cos must have an even width, within heads at most {MAX_HEAD_DIM} wide")
    for x in (a.query, a.key):
        if any(n != 1 and n != own for n, own in zip(a.cos.shape[:3], x.shape[:3], strict=True)):
            raise ValueError(f"cos must broadcast to {list(x.shape)}")
    operand("query_norm", head_dim)
    operand("key_norm", head_dim)
    if a.keys is None:
        return
    if a.value is None or a.values is None or (a.positions is None) == (a.length is None):
        raise ValueError("keys needs value, values, and either positions or length")
    batch, heads, tokens, _ = a.key.shape
    operand("value", batch, heads, tokens, "width")
    operand("keys", batch, heads, "slots", head_dim)
    operand("values", *a.keys.shape[:3], a.value.shape[3])
    operand("positions", tokens, dtype=torch.int64)
    if a.length is not None:
        operand("length", *[1] * a.length.dim(), dtype=torch.int64)


def _fake(a: Arguments) -> tuple[Tensor, ...]:
    check(a)
    return tuple(map(a.query.new_empty, a.result_shapes))


library.register_fake(OP, Arguments, _fake)


library.LIBRARY.define(
    "rotate(Tensor x, Tensor cos, Tensor sin, bool interleaved, bool tokens_first) -> Tensor"
)
ROTATE_OP = torch.ops.fxweld.rotate.default


def without_heads(cos: Tensor) -> tuple[slice, ...]:
    """Indexes an empty key out of a query. If the tables vary along every axis, it is the query."""
    return tuple(slice(0) if known(size == 1) else slice(None) for size in cos.shape[:3])


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, tokens_first: bool) -> Tensor:
    return OP(*Arguments(x, x[without_heads(cos)], cos, sin, interleaved, tokens_first))[0]


def _save(ctx: library.Context, inputs: tuple[object, ...], output: Tensor) -> None:
    if any(ctx.needs_input_grad[1:]):
        raise RuntimeError("fxweld::rotate has no gradient for cos or sin")
    library.save_arguments(ctx, inputs[1:])


def _backward(ctx: library.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The transpose of a rotation is one too, with each pair's sines exchanged and negated."""
    cos, sin, interleaved, tokens_first = library.saved_arguments(ctx)
    pairs = sin.unflatten(3, (-1, 2) if interleaved else (2, -1))
    opposite = -pairs.flip(-1 if interleaved else -2).flatten(3)
    grad = grad.transpose(1, 2) if tokens_first else grad
    found = ROTATE_OP(grad, cos, opposite, interleaved, tokens_first)
    return found.transpose(1, 2) if tokens_first else found, None, None, None, None


library.LIBRARY.impl(ROTATE_OP, _rotate, "CompositeExplicitAutograd")
torch.library.register_fake(ROTATE_OP, _rotate, lib=library.LIBRARY)
library.register_autograd(ROTATE_OP, _save, _backward)
