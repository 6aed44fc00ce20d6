"""Every rewrite must leave the same tensors sharing memory as did before it.

`contiguous` and `reshape` choose between a view and a copy by their operand's strides. So where a
replacement has the strides of what it replaces, and is a view of the same tensors, every later
node makes the choice that it makes in eager.
"""

import itertools
from collections.abc import Collection, Mapping

from torch import Tensor
from torch.fx import Node

from fxweld.graph import conditions
from fxweld.graph.calls import is_tensor, value
from fxweld.graph.conditions import require
from fxweld.torch_private import known, same_size


def require_unchanged(results: Mapping[Node, Node], operands: Collection[Node]) -> None:
    """`results` maps each old node to its replacement. The operands stay in the graph."""
    for old, new in results.items():
        require(
            _same_layout(value(old), value(new)),
            "its replacement has other strides, so a later view could become a copy",
        )
        for operand in filter(is_tensor, operands):
            require(
                conditions.shares_memory(old, operand) == conditions.shares_memory(new, operand),
                "it or its replacement is a view of an operand, and the other is not",
            )
    for pair in itertools.combinations(results, 2):
        require(
            conditions.shares_memory(*pair)
            == conditions.shares_memory(*(results[old] for old in pair)),
            "its results, or their replacements, share memory and the others do not",
        )


def _same_layout(old: Tensor, new: Tensor) -> bool:
    if old is new:
        return True
    if old.dim() != new.dim():
        return False
    if conditions.is_dense(old) and conditions.is_dense(new):
        return True
    # A symbolic stride has several spellings, such as n and 16 * (n // 16) after a reshape.
    axes = zip(old.shape, old.stride(), new.stride(), strict=True)
    return all(known(size == 1) or same_size(own, other) for size, own, other in axes)
