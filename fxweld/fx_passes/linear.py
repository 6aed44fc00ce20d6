"""A projection that may have at most 32 rows becomes the streaming op.

    y = linear(x, w, b)      ->      y = fxweld.linear(x, w, b)

With a symbolic row count, the op itself turns to the library's matmul at run time.

A projection that has more rows is of the kind `large_linear`. It becomes the same op on a CPU for
whose 16-bit type torch has only a scalar matmul, and is otherwise no candidate.
"""

import functools
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxweld.fx_passes import editing, projections, twins
from fxweld.fx_passes.calls import value
from fxweld.fx_passes.proof import Candidate, Declined, Settings
from fxweld.ops import library, linear, packed_linear
from fxweld.torch_private import known, library_is_native


def _projections(module: GraphModule, large: bool) -> Iterator[projections.Projection]:
    for node in module.graph.nodes:
        projection = projections.find(node)
        if not projection or isinstance(projection, projections.QuantProjection):
            continue
        if known(library.row_count(value(projection.x)) > library.BAND) == large:
            yield projection


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for projection in _projections(module, large=False):
        yield Candidate(projection.nodes[0], functools.partial(_rewrite, projection, settings))


def large_candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for projection in _projections(module, large=True):
        out = value(projection.result)
        if out.is_cpu and out.dtype in library.DTYPES and not library_is_native(out.dtype):
            yield Candidate(projection.nodes[0], functools.partial(_rewrite, projection, settings))


def _rewrite(projection: projections.Projection, settings: Settings) -> Node:
    projection.prove()
    result = projection.result
    with result.graph.inserting_before(result):
        x = projection.add_x()
        layer = projection.add_weight_and_bias()
    if settings.batch_invariant or not twins.is_requested(projection):
        return editing.replace(projection.nodes, linear.OP, (x, *layer))
    try:
        twin = twins.add_twin(projection)
    except Declined as declined:
        note = f"not prepacked here: {declined}"
        return editing.replace(projection.nodes, linear.OP, (x, *layer), note)
    return editing.replace(projection.nodes, packed_linear.OP, (x, twin, *layer))
