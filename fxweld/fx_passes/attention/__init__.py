"""Attention becomes one op, whether it is torch's function or written by hand.

    y = scaled_dot_product_attention(q, repeat_kv(k), repeat_kv(v), mask)
    y = softmax(cap(q @ repeat_kv(k).mT * scale) + mask) @ repeat_kv(v)

        ->      y = fxweld.attention(q, k, v, mask, ...)

Axes are followed by name, so that matmul and every einsum are one case.
"""

import functools
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from fxweld.fx_passes.attention import chain, scores, sources
from fxweld.fx_passes.attention.chain import Chain
from fxweld.fx_passes.attention.products import Operand
from fxweld.fx_passes.attention.site import HEAD_DIM, KEYS, TOKENS, VALUE_DIM, Site
from fxweld.fx_passes.factors import Factor
from fxweld.graph import autocast, conditions, editing
from fxweld.graph.calls import label, permutation, read, setting, value
from fxweld.graph.conditions import Candidate, Declined, Settings, require
from fxweld.ops import attention_forward


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    chooses_kernels = any("sdpa_kernel" in label(node) for node in module.graph.nodes)
    for node in list(module.graph.nodes):
        if read(node).name == "scaled_dot_product_attention":
            if not value(node).requires_grad or (not chooses_kernels and _trains_faster(node)):
                yield Candidate(node, functools.partial(_rewrite_sdpa, node))
        elif found := chain.through(node):
            yield Candidate(node, functools.partial(_rewrite_by_hand, found))


def _trains_faster(node: Node) -> bool:
    """Whether our forward beats torch's in training. If not, torch's own kernels stay."""
    call, names = read(node), ("query", "key", "value", "attn_mask")
    query, key, values, mask = (value(call.argument(*each)) for each in enumerate(names))
    grouped = call.argument(7, "enable_gqa") is True
    return attention_forward.serves(query, key, values, mask, grouped)


def _rewrite_sdpa(node: Node) -> Node:
    call = read(node)
    mask, causal = call.argument(3, "attn_mask"), call.argument(5, "is_causal", default=False)
    require(setting(call.argument(4, "dropout_p", default=0)) == 0, "it has an active dropout")
    require(isinstance(causal, bool), "its is_causal is known only at run time")
    query, key, values = (call.argument(i, n) for i, n in enumerate(("query", "key", "value")))
    conditions.require_plain(each for each in (query, key, values, mask) if each is not None)
    leading = tuple(map(str, range(value(node).dim() - 2, 0, -1)))

    def named(tensor: Node, *last: str) -> Operand:
        return Operand(tensor, (*leading, *last)[-value(tensor).dim() :])

    found = scores.Scores()
    if mask is not None:
        narrowed = value(mask).is_floating_point() and autocast.is_on(node, value(node).device)
        dtype = value(node if narrowed else mask).dtype
        found.operands, found.mask_steps = [mask], [lambda earlier: editing.cast(mask, dtype)]
    scale = call.argument(6, "scale")
    if scale is not None:
        number = setting(scale)
        require(number is not None, "its scale is known only at run time")
        found.scale = Factor(number or 0.0)
    operands = (
        named(query, TOKENS, HEAD_DIM),
        named(key, KEYS, HEAD_DIM),
        named(values, KEYS, VALUE_DIM),
    )
    axes = (*leading, TOKENS, KEYS), (*leading, TOKENS, VALUE_DIM)
    return Site(
        {node},
        *operands,
        *axes,
        found,
        default_scale=scale is None,
        causal=causal,
        saves_result=value(node).requires_grad,
    ).rewrite()


def _rewrite_by_hand(found: Chain) -> Node:
    first, second, softmax = found.first, found.second, read(found.softmax.node)
    conditions.require_plain(found.nodes)
    axis, rank = softmax.argument(1, "dim"), value(found.softmax.node).dim()
    require(isinstance(axis, int), "its softmax's axis is not a constant")
    require(read(second.node).name != "baddbmm", "its second product adds to its result")
    axis = axis % rank - rank
    weights, values = second.left, second.right
    if weights.node is not found.weights:
        weights, values = values, weights
    require(
        -axis <= min(len(first.axes), len(weights.axes)) and second.summed == [weights.axes[axis]],
        "its softmax is not over the keys",
    )
    read_scores = scores.recognise(found, axis)
    require(
        conditions.same_shape(value(weights.node).shape, value(first.node).shape),
        "its weights have another shape than its scores",
    )

    keys = first.axes[axis]
    query, key = (
        (first.left, first.right) if keys in first.right.axes else (first.right, first.left)
    )
    names = dict(zip(weights.axes, first.axes, strict=True))
    own = [each for each in values.axes if each not in names]
    rows = [each for each in first.axes if each not in key.axes and each in query.axes]
    rows = [
        each for each in rows if each not in values.renamed(names | dict.fromkeys(own, "")).axes
    ]
    require(
        len(first.summed) == len(own) == 1
        and first.summed[0] in query.axes
        and first.summed[0] in key.axes
        and keys not in query.axes
        and weights.axes[axis] in values.axes
        and rows,
        "its products are not those of queries with keys, and of weights with values",
    )
    roles = {_token_axis(query, rows): TOKENS, keys: KEYS, first.summed[0]: HEAD_DIM}
    names = {old: roles.get(new, new) for old, new in names.items()} | {own[0]: VALUE_DIM}
    query, key, values = query.renamed(roles), key.renamed(roles), values.renamed(names)
    _require_true_transpose(key, values)
    is_widened = value(first.node).dtype != value(second.node).dtype != torch.float32
    narrow_query = _narrow_source(found, query) if is_widened else sources.Source(query)
    narrow_key = _narrow_source(found, key) if is_widened else sources.Source(key)
    read_scores.scale = read_scores.scale.after("mul", narrow_query.scale * narrow_key.scale)
    fused = Site(
        {*found.nodes, *read_scores.inner_nodes},
        narrow_query.operand,
        narrow_key.operand,
        values,
        tuple(roles.get(each, each) for each in first.axes),
        tuple(names[each] for each in second.axes),
        read_scores,
        empty_is_nan=True,
    ).rewrite()
    editing.prune([*narrow_query.passed, *narrow_key.passed])
    return fused


def _token_axis(query: Operand, axes: list[str]) -> str:
    """Picks the tokens' axis among the query's own. Any is correct: the rest count as heads."""
    sizes = {axis: query.size(axis) for axis in reversed(axes)}
    return max(sizes, key=lambda axis: not isinstance(sizes[axis], int) or sizes[axis] <= 8)


def _require_true_transpose(key: Operand, values: Operand) -> None:
    """With equal sizes any permutation of K multiplies, and only one of them is attention."""
    order = permutation(key.node)
    if order is None or key.axes[-2:] != (HEAD_DIM, KEYS):
        return
    plain = list(range(len(order)))
    untransposed = [*order[:-2], order[-1], order[-2]]
    require(
        untransposed in (plain, permutation(values.node)),
        "its keys are not the transpose of a tensor that is laid out as its values are",
    )


def _narrow_source(found: Chain, operand: Operand) -> sources.Source:
    """Q and K may be widened for their product, but the op takes them in V's dtype."""
    for source in sources.sources(operand, None, set(found.nodes), scales=True):
        if value(source.operand.node).dtype == value(found.second.node).dtype:
            return source
    raise Declined("its queries or keys are more precise than its values")
