"""With `batch_invariant`, each projection and MLP inside the band keeps one order of reduction.

    y = fxweld.linear(x, w)      ->      y = fxweld.linear_fused(x, w, invariant=True)

The CPU's kernels always do. On a GPU, the flag fixes the tile and rules out the library.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from fxweld.fx_passes import matmuls, projections
from fxweld.graph import editing
from fxweld.graph.calls import is_tensor, read, value
from fxweld.graph.conditions import Candidate, Declined, Settings
from fxweld.ops import fused, gated_mlp_forward
from fxweld.shapes import SMALL_M, has_contiguous_axis, row_count
from fxweld.torch_private import known

_MATMULS = (*(op for f in fused.FORMS for op in (f.op, f.base.OP)), gated_mlp_forward.OP)
_PRODUCTS = "matmul", "mv", "addmm", "addmv", "einsum", "tensordot", "inner"


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for node in list(module.graph.nodes) if settings.batch_invariant else ():
        if node.target in _MATMULS and node.users:
            if not known(row_count(value(node.all_input_nodes[0])) > SMALL_M):
                yield Candidate(node, functools.partial(_rewrite, node))
        elif read(node).name in _PRODUCTS and not projections.find(node):
            operands = filter(is_tensor, node.all_input_nodes)
            if any(value(each).dim() == 2 and projections.is_input(each) for each in operands):
                yield Candidate(node, _decline_spelling)


def _decline_spelling() -> Node:
    raise Declined("it is a product that `linear` does not read: write it as `F.linear`")


def _rewrite(node: Node) -> Node:
    matmul = matmuls.find(node)
    if matmul is None:
        raise Declined("it needs gradients, or has a LoRA or a tensor subclass")
    with node.graph.inserting_before(node):
        layers = [(_streamable(weight), *rest) for weight, *rest in matmul.args.layers]
    args = matmul.args._replace(layers=layers, invariant=True)
    return matmuls.replace(matmul.form, args, matmul.nodes, matmul.results, node)


def _streamable(weight: Any) -> Any:
    """The CPU hands a weight that has no contiguous axis to the library."""
    if has_contiguous_axis(value(weight)):
        return weight
    return editing.add_call("contiguous", weight)
