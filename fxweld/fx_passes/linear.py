"""A projection that may have at most 32 rows becomes our GEMV op.

    y = linear(x, w, b)      ->      y = fxweld.linear(x, w, b)

With a symbolic row count, the op itself falls back to ATen's matmul at run time.

A projection that has more rows is of the kind `large_linear`. It becomes the same op on a CPU for
whose 16-bit type torch has only a scalar or an emulated matmul, and is otherwise no candidate.
"""

import functools
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxweld.checks import DTYPES
from fxweld.fx_passes import prepacked, projections
from fxweld.graph import editing
from fxweld.graph.calls import value
from fxweld.graph.conditions import Candidate, Settings
from fxweld.kernels import cpu
from fxweld.operands import Matmul
from fxweld.ops import matmul
from fxweld.shapes import SMALL_M, row_count
from fxweld.torch_private import known


def kind_of(projection: projections.Projection) -> str | None:
    """Returns the kind of its site, or None if the projection is no candidate."""
    if isinstance(projection, projections.QuantProjection):
        return None
    if not known(row_count(value(projection.x)) > SMALL_M):
        return "linear"
    out = value(projection.result)
    is_slow = out.is_cpu and out.dtype in DTYPES and not cpu.aten_is_faster(out.dtype)
    return "large_linear" if is_slow else None


def candidates(kind: str, module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    inputs = prepacked.PackedInputs(module.graph)
    for node in module.graph.nodes:
        if (projection := projections.find(node)) and kind_of(projection) == kind:
            yield Candidate(node, functools.partial(_rewrite, projection, inputs, settings))


def _rewrite(
    projection: projections.Projection, inputs: prepacked.PackedInputs, settings: Settings
) -> Node:
    projection.prove()
    result = projection.result
    with result.graph.inserting_before(result):
        x, layers, note = projection.add_x(), {projection: projection.add_projection()}, None
    if prepacked.is_requested(projection) and not settings.batch_invariant:
        layers, note = inputs.add_to(layers)
    m = Matmul(x, [layers[projection]])
    op = matmul.op_for(m)
    return editing.replace(projection.nodes, op.op, op.flatten(m), note)
