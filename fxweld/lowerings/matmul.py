"""Plans and launches a `Matmul`, over weights of any format.

With a small M, each step is one GEMV: all the projections, or gate and up with their gating and
then down. With more rows, ATen multiplies, and the gating and the epilogue are separate launches.

On a GPU the norm is always its own launch. Inside the GEMV, each program would repeat it, and x
could no longer be copied straight to shared memory.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fxweld.formats import format_of
from fxweld.formats.format import Route, joined, may_fall_back, route_on_gpu
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.operands import Matmul, Quantized
from fxweld.ops import matmul
from fxweld.shapes import Buffer, row_count
from fxweld.torch_private import known


def route(target: Target | None, m: Matmul) -> Route:
    target = target and replace(target, invariant=m.batch_invariant)
    each = joined(
        [
            format_of(p.weight).route(target, m.x, p, k, gated=bool(m.gating) and place < 2)
            for place, (p, k) in enumerate(zip(m.projections, m.in_features, strict=True))
        ]
    )
    if target is None or m.gating or not _is_shared_launch(m):
        return each
    form, n = (
        format_of(m.projections[0].weight).form(target, m),
        sum(p.out_features for p in m.projections),
    )
    whole = route_on_gpu(target, m.x, form, n, m.in_features[0], len(m.projections))
    return each._replace(max_rows=whole.max_rows, untuned=whole.untuned)


def _is_shared_launch(m: Matmul) -> bool:
    own = format_of(m.projections[0].weight)
    return len(m.projections) > 1 and m.epilogue.is_empty and own.share_a_launch(m.projections)


def gemvs(m: Matmul, hidden: Tensor | None = None) -> list[Matmul]:
    """The GEMVs that compute m on a GPU, less its norm. An MLP's `hidden` is down's input."""
    if hidden is not None:
        down = Matmul(hidden, m.projections[2:], epilogue=m.epilogue)
        return [*gemvs(Matmul(m.x, m.projections[:2], m.gating)), down]
    if format_of(m.projections[0].weight).has_gated_gemv if m.gating else _is_shared_launch(m):
        return [m._replace(norm=None)]
    return [Matmul(m.x, [p], epilogue=m.epilogue) for p in m.projections]


def _plan(has_note: bool, target: Target | None, m: Matmul) -> Plan:
    own, rows, dtype = route(target, m), row_count(m.x), m.x.dtype
    scratch = format_of(m.projections[0].weight).scratch(target, m, own)
    if m.norm:
        scratch["normed"] = Buffer((rows, m.x.shape[-1]), dtype)
    if m.gating:
        scratch["hidden"] = scratch["spare"] = Buffer((rows, m.in_features[-1]), dtype)
    results = [Buffer(shape, dtype) for shape in m.result_shapes]
    return Plan(scratch, results, _note(m.x, own) if has_note else None, own.max_rows)


def _note(x: Tensor, route: Route) -> str | None:
    remarks, most = [route.description], max(route.max_rows, route.gemm_rows)
    if most == 0 or known(row_count(x) > most):
        remarks.append("ATen fallback")
    else:
        remarks.append(route.untuned and f"untuned on {route.untuned}")
        if may_fall_back(x, most):
            remarks.append(f"ATen fallback above {most} rows")
    return "; ".join(filter(None, remarks)) or None


def _launch(m: Matmul, call: Call) -> None:
    from fxweld.kernels.gpu.matmul import pointwise

    assert call.target
    call = call._replace(target=replace(call.target, invariant=m.batch_invariant))
    x, projections = m.x, m.projections
    if m.norm:
        x = call.scratch["normed"]
        pointwise.normalize(m.x, m.norm, x)
    if m.gating:
        hidden = call.scratch["hidden"]
        multiply(Matmul(x, projections[:2], m.gating), call, [hidden])
        x, projections = hidden, projections[2:]
    outs = [result.view(len(x), result.shape[-1]) for result in call.results]
    multiply(Matmul(x, projections, epilogue=m.epilogue), call, outs)


def multiply(m: Matmul, call: Call, outs: Sequence[Tensor]) -> None:
    """One step on a GPU: each of m's projections, or with a gating, its gate and up."""
    from fxweld.kernels.gpu.matmul import pointwise

    assert call.target
    own = format_of(m.projections[0].weight)
    takes_gemv, is_alone = len(m.x) <= call.max_rows, len(m.projections) == 1
    if m.gating and not (takes_gemv and own.has_gated_gemv):
        spare = call.scratch["spare"]
        multiply(m._replace(gating=None), call, [outs[0], spare])
        pointwise.gate(m.gating, outs[0], spare, outs[0])
    elif takes_gemv and (is_alone or m.gating or _is_shared_launch(m)):
        own.gemv(call.target, m, call.scratch, outs)
    elif is_alone:
        own.gemm(call.target, m, call.scratch, outs[0])
    else:
        for p, out in zip(m.projections, outs, strict=True):
            multiply(m._replace(projections=[p]), call, [out])


LOWERINGS = [
    Lowering(
        each.op,
        each.out_op,
        each.read,
        matmul.check,
        # The site that a fused op grew from has the note.
        functools.partial(_plan, not each.is_fused),
        _launch,
        keeps_strides=each.weights is Quantized,
        matrices=("x", "residual" if each.is_fused else "out"),
    )
    for each in matmul.OPS.values()
]
