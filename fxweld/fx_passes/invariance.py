"""With `batch_invariant`, each projection and MLP with a small M keeps one order of reduction.

    y = fxweld.linear(x, w)      ->      y = fxweld.linear_fused(x, w, invariant=True)

The CPU's kernels always do. On a GPU, the flag fixes the tile and rules out the cuBLAS fallback.
"""

import functools
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxweld.fx_passes import matmuls, projections
from fxweld.graph import editing
from fxweld.graph.calls import is_tensor, read, value
from fxweld.graph.conditions import Candidate, Declined, Settings
from fxweld.operands import Dense, Projection
from fxweld.ops import gated_mlp_forward, matmul
from fxweld.shapes import SMALL_M, has_contiguous_axis, row_count
from fxweld.torch_private import known

_MATMULS = *matmul.OPS, gated_mlp_forward.OP, gated_mlp_forward.QUANT_OP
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
    call = matmuls.find(node)
    if call is None:
        raise Declined("it needs gradients, or has a LoRA or a tensor subclass")
    with node.graph.inserting_before(node):
        own = [_with_contiguous_axis(p) for p in call.matmul.projections]
    invariant = call.matmul._replace(projections=own, batch_invariant=True)
    return call.replace(invariant, call.nodes, call.results, node)


def _with_contiguous_axis(p: Projection[Node]) -> Projection[Node]:
    """The CPU hands a dense weight that has no contiguous axis to ATen."""
    if not isinstance(p.weight, Dense) or has_contiguous_axis(value(p.weight.weight)):
        return p
    return p._replace(weight=Dense(editing.add_call("contiguous", p.weight.weight)))
