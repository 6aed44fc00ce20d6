"""attention: softmax(scores) @ value. Each way in which models differ is an argument.

    scores = scale * query @ key.T          query head h reads KV head h // group
    scores = cap * tanh(scores)             if there is a cap
    scores = fill                           where a boolean mask is False
    scores = mask if mask <= fill else scores + mask             for an additive mask
    scores = -inf                           right of the top-left diagonal, if causal

A sink is one more score in the softmax, whose value is zero. A row whose scores are all -inf
gives NaN if `empty_is_nan`, as a softmax does, and otherwise zeros, as SDPA does.
The `Tensor` overload reads the scale and the cap from memory, so they may change between calls.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld import torch_private
from fxweld.checks import check_activation, check_numbers, check_operand, check_types
from fxweld.ops import library
from fxweld.torch_private import known

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, {}, "
    "float? fill, bool causal, bool empty_is_nan, bool tokens_first"
)
INPUTS, _SCRATCH = _INPUTS.format("float? scale, float? cap"), ("workspace", "partials")
OP, OUT_OP = library.define("attention", INPUTS, _SCRATCH, ())
_TENSOR_OP, _ = library.define(
    "attention", _INPUTS.format("Tensor scale, Tensor? cap"), _SCRATCH, (), overload="Tensor"
)

# The widths of absorbed multi-latent attention. A wider tile fits no GPU's registers.
MAX_HEAD_DIM, MAX_VALUE_DIM = 576, 512
# Up to this many query tokens, attention is bound by reading K and V.
DECODE_TOKENS = 8


class Arguments(NamedTuple):
    """The op's arguments, in its order."""

    query: Tensor  # [batch, heads, tokens, head_dim]
    key: Tensor  # [batch, KV heads, keys, head_dim]
    value: Tensor  # [batch, KV heads, keys, value_dim]
    mask: Tensor | None = None  # four axes, which broadcast to [batch, heads, tokens, keys]
    sinks: Tensor | None = None  # four axes, which broadcast to [batch, heads, tokens, 1]
    scale: float | Tensor | None = None  # None is 1 / sqrt(head_dim)
    cap: float | Tensor | None = None
    fill: float | None = None  # None is -inf
    causal: bool = False
    empty_is_nan: bool = False
    tokens_first: bool = False  # the result is [batch, tokens, heads, value_dim]

    @property
    def result_shape(self) -> tuple[int, ...]:
        batch, heads, tokens, _ = self.query.shape
        middle = (tokens, heads) if self.tokens_first else (heads, tokens)
        return batch, *middle, self.value.shape[3]

    @property
    def factor(self) -> float | Tensor:
        return max(self.query.shape[3], 1) ** -0.5 if self.scale is None else self.scale

    @property
    def is_sdpa(self) -> bool:
        """Whether `scaled_dot_product_attention` can express these arguments."""
        masked = self.mask is not None
        extras = self.sinks, self.cap, self.fill if masked else None
        differs = isinstance(self.scale, Tensor) or (masked and (self.causal or self.empty_is_nan))
        return not differs and all(extra is None for extra in extras)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`scaled_dot_product_attention`, whose key and value may have fewer heads than the query.

    `is_causal` aligns the diagonal top left, and may be given together with a mask. Where value
    is a view of key's first columns, as in absorbed multi-latent attention, it is loaded once.
    """
    check_types({"query": query, "key": key, "value": value}, {"attn_mask": attn_mask})
    if not isinstance(is_causal, bool):
        raise TypeError(f"is_causal must be a bool, not {type(is_causal).__name__}")
    if not isinstance(scale, int | float | torch.SymFloat | Tensor | None):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    if isinstance(scale, Tensor) and (scale.numel() != 1 or scale.requires_grad):
        raise ValueError("scale must be one number, which needs no gradient")
    named = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    operands = library.autocast(query, key, value, attn_mask)
    is_plain = all(t is None or t.dim() == 4 for t in operands)
    is_plain = is_plain and query.shape[0] == key.shape[0] == value.shape[0]
    leading = None
    if not is_plain:
        operands, leading = _with_four_axes(dict(zip(named, operands, strict=True)))
    factor = None if scale is None else float(scale)
    args = Arguments(*operands)._replace(scale=factor, causal=is_causal)
    for name, tensor, most in (("query", query, MAX_HEAD_DIM), ("value", value, MAX_VALUE_DIM)):
        if tensor.shape[-1] > most:
            raise ValueError(f"{name} is {tensor.shape[-1]} wide, and the limit is {most}")
    check(args)
    # A custom op would drop tangents, and has no batching rule.
    result = reference(*args) if torch_private.in_transform() else OP(*args)
    return result if leading is None else result.reshape(*leading, *result.shape[2:])


def _with_four_axes(named: dict[str, Any]) -> tuple[list[Tensor | None], list[int]]:
    """The operands with one batch axis, and the result's axes before its tokens."""
    mask = named.pop("attn_mask")
    for name, tensor in named.items():
        if tensor.dim() < 2:
            raise ValueError(f"{name} must have at least two dimensions, not {tensor.dim()}")
    query, key, value = named.values()
    check_operand(
        "key", key, query, *["..."] * (key.dim() - 2), "keys", query.shape[-1], beside="query"
    )
    check_operand(
        "value",
        value,
        query,
        *["..."] * (value.dim() - 2),
        key.shape[-2],
        "value_dim",
        beside="query",
    )
    rank = max(tensor.dim() for tensor in named.values())
    if mask is not None and mask.dim() > rank:
        raise ValueError(f"attn_mask has {mask.dim()} dimensions, and the scores {rank}")

    def padded(tensor: Tensor) -> Tensor:
        return tensor[(None,) * (max(rank, 4) - tensor.dim())]

    def flattened(tensor: Tensor) -> Tensor:
        return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)

    named = {name: padded(tensor) for name, tensor in named.items()}
    batch = _batch_shape(named)
    mask = None if mask is None else padded(mask)
    if mask is not None and len(batch) > 1:
        _check_broadcast("attn_mask", mask, (*batch, *mask.shape[-3:]))
        mask = flattened(mask)
    leading = [*batch, named["query"].shape[-3]]
    return [*map(flattened, named.values()), mask], leading[len(leading) + 2 - rank :]


def _batch_shape(tensors: dict[str, Tensor]) -> list[int]:
    """The axes before the heads, broadcast."""
    batch = list(tensors["query"].shape[:-3])
    for name, tensor in tensors.items():
        sizes = zip(batch, tensor.shape, strict=False)
        batch = [own if size == 1 else size for size, own in sizes]
        _check_broadcast(name, tensor, (*batch, *tensor.shape[-3:]))
    return batch


def _check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.dim() != len(shape) or not all(known(a == b) or a == 1 or a == b for a, b in sizes):
        raise ValueError(f"{name} must broadcast to {list(shape)}, and is {list(tensor.shape)}")


def check(a: Arguments) -> None:
    check_activation(a.query, "query")
    beside_query = functools.partial(check_operand, beside="query")
    beside_query("query", a.query, a.query, "batch", "heads", "tokens", "head_dim")
    batch, heads, tokens, head_dim = a.query.shape
    beside_query("key", a.key, a.query, batch, "heads", "keys", head_dim)
    beside_query("value", a.value, a.query, *a.key.shape[:3], "value_dim")
    if a.key.shape[1] == 0 or heads % a.key.shape[1] != 0:
        raise ValueError(f"key has {a.key.shape[1]} heads, which do not divide query's {heads}")
    for name, tensor, columns, dtypes in (
        ("attn_mask", a.mask, a.key.shape[2], (torch.bool, torch.float32, a.query.dtype)),
        ("sinks", a.sinks, 1, (torch.float32, a.query.dtype)),
    ):
        if tensor is None:
            continue
        if tensor.dtype not in dtypes:
            allowed = " or ".join(map(str, dict.fromkeys(dtypes)))
            raise ValueError(f"{name} must be {allowed}, not {tensor.dtype}")
        if tensor.device != a.query.device:
            raise ValueError(f"{name} is on {tensor.device}, but query is on {a.query.device}")
        _check_broadcast(name, tensor, (batch, heads, tokens, columns))
    check_numbers(a.query, "query", scale=a.scale, cap=a.cap)
    if a.fill is not None and not a.fill < 0:
        raise ValueError(f"fill must be negative, not {a.fill}")


def reference(*args: Any) -> Tensor:
    a = Arguments(*args)
    wide = torch.promote_types(a.query.dtype, torch.float32)
    group = a.query.shape[1] // a.key.shape[1]
    key, value = (t.repeat_interleave(group, 1) for t in (a.key, a.value))
    scores = a.query.to(wide) @ key.to(wide).mT * a.factor
    if a.cap is not None:
        scores = a.cap * scores.tanh()
    fill = -math.inf if a.fill is None else a.fill
    if a.mask is not None and a.mask.dtype == torch.bool:
        scores = scores.where(a.mask, fill)
    elif a.mask is not None:
        # The addition rounds the score away, and still passes its gradient.
        scores = scores.where(a.mask.to(wide) > fill, scores - scores.detach()) + a.mask
    if a.causal:
        seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.where(seen, -math.inf)
    if a.sinks is not None:
        scores = torch.cat([scores, a.sinks.expand(*scores.shape[:3], 1)], -1)
    empty = scores.isneginf().all(-1, keepdim=True) & (not a.empty_is_nan)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    result = weights[..., : key.shape[2]].to(value.dtype) @ value
    return (result.transpose(1, 2) if a.tokens_first else result).contiguous()


def fallback(*args: Any) -> Tensor:
    """Computes the op with torch's SDPA, for arguments that it can express."""
    a = Arguments(*args)
    assert not isinstance(a.scale, Tensor)
    grouped = not known(a.key.shape[1] == a.query.shape[1])
    with library.without_autocast(a.query):
        result = F.scaled_dot_product_attention(
            *a[:4], is_causal=a.causal, scale=a.scale, enable_gqa=grouped
        )
    return (result.transpose(1, 2) if a.tokens_first else result).contiguous()


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.query.new_empty(a.result_shape)


def _save(ctx: library.Context, inputs: tuple[object, ...], output: Tensor) -> None:
    count = 7 if isinstance(Arguments._make(inputs).scale, Tensor) else 5
    ctx.save_for_backward(*inputs[:count])
    ctx.constants = inputs[count:]


def _backward(ctx: library.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Recomputes the result by torch's own kernel, or failing that, in plain torch."""
    a, needed = Arguments(*ctx.saved_tensors, *ctx.constants), ctx.needs_input_grad
    forward = fallback if a.is_sdpa and not library.needs_plain_backward(grad) else reference
    found = library.differentiate(lambda *args: [forward(*args)], a, needed, [grad])
    return tuple(library.in_places(found, needed))


for _op in (OP, _TENSOR_OP):
    library.register_fake(_op, Arguments, _fake)
    library.register_autograd(_op, _save, _backward)
