"""A scale, a soft cap and a residual addition become the epilogue of a projection or an MLP.

    y = residual + cap * tanh(scale * fxweld.linear(x, w))
        ->      y = fxweld.linear_fused(x, w, scale, cap, residual)

Any of the three may be absent. Reshapes and inactive dropout may lie before the addition.
"""

import functools
import math
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxweld.fx_passes import matmuls
from fxweld.fx_passes.matmuls import Found
from fxweld.graph import conditions
from fxweld.graph.calls import (
    constant,
    is_plain_arithmetic,
    is_tensor,
    preserves_values,
    read,
    value,
)
from fxweld.graph.conditions import Candidate, Settings
from fxweld.operands import Epilogue
from fxweld.torch_private import known

# The kernels multiply in fp32.
_FACTORS = 1e-30, 1e30


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for call in matmuls.each_in(module.graph):
        if len(call.results) > 1 or not call.matmul.epilogue.is_empty:
            continue
        chain, epilogue, found = list(call.results), Epilogue[Node](), None
        while epilogue.residual is None and len(chain[-1].users) == 1:
            (user,) = chain[-1].users
            longer = _extend(epilogue, chain[-1], user)
            if longer is None:
                break
            chain.append(user)
            has_shape = longer.residual or conditions.same_shape(
                value(user).shape, value(chain[0]).shape
            )
            if longer != epilogue and has_shape:
                found = longer, list(chain)
            epilogue = longer
        if found:
            yield Candidate(found[1][-1], functools.partial(_rewrite, call, *found))


def _extend(epilogue: Epilogue[Node], node: Node, user: Node) -> Epilogue[Node] | None:
    """Returns the epilogue with the user's step appended, if the op can do that step too."""
    if not is_tensor(user) or not conditions.are_plain([user]):
        return None
    call, before, after = read(user), value(node), value(user)
    alike = (after.dtype, after.device) == (before.dtype, before.device) and after.dim() > 0
    if not (alike and known(after.shape[-1] == before.shape[-1]) and conditions.is_dense(after)):
        return None
    leads = call.input is node
    if after.requires_grad or (call.in_place and not leads):
        return None
    if preserves_values(call):
        return epilogue if leads else None
    if call.name == "tanh":
        return epilogue._replace(cap=1.0) if epilogue.cap is None else None
    other = call.other if leads else call.input
    if other is node or not is_plain_arithmetic(call):
        return None
    if call.name == "add" and is_tensor(other):
        fits = value(other).dtype == after.dtype and conditions.are_plain([other])
        shapes = (conditions.same_shape(value(each).shape, after.shape) for each in (other, node))
        return epilogue._replace(residual=other) if fits and all(shapes) else None
    number = constant(other)
    if not number or not (call.name == "mul" or (call.name == "div" and leads)):
        return None
    field = "scale" if epilogue.cap is None else "cap"
    factor = getattr(epilogue, field) * (number if call.name == "mul" else 1 / number)
    is_usual = _FACTORS[0] < math.fabs(factor) < _FACTORS[1]
    return epilogue._replace(**{field: factor}) if is_usual else None


def _rewrite(call: Found, epilogue: Epilogue[Node], chain: list[Node]) -> Node:
    nodes = {*call.nodes, *chain}
    conditions.require_no_writes(nodes)
    return call.replace(call.matmul._replace(epilogue=epilogue), nodes, chain[-1:], chain[-1])
