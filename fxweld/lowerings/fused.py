"""The ops of ops/fused.py: the norm into `normed`, then the base op's launches, with the tail as
their epilogue. Siblings share one launch.

On a GPU the norm is a launch of its own. Inside the matmul, each program would repeat it, and x
could no longer be copied straight to shared memory.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import gated_mlp, linear, quant_gated_mlp, quant_linear
from fxweld.lowerings.lowering import Lowering, Plan
from fxweld.ops import fused
from fxweld.ops.quant_linear import Layer
from fxweld.shapes import Buffer, row_count


def _plan(form: fused.Form, base: Lowering, *args: Any) -> Plan:
    a = form.read(*args)
    plans = [base.plan(*call, invariant=a.invariant) for call in form.base_calls(a)]
    band = min(plan.band or 0 for plan in plans)

    def largest(place: int) -> Buffer:
        sizes = (plan.buffers[place].shape[0] for plan in plans)
        return Buffer((functools.reduce(torch.sym_max, sizes),), plans[0].buffers[place].dtype)

    unused = Buffer((0,), a.x.dtype)
    normed = unused if a.norm.eps is None else Buffer((row_count(a.x), a.x.shape[-1]), a.x.dtype)
    dense = largest(1) if form.is_quantized else unused
    if form.is_quantized and not form.is_gated:
        # A sibling that the library takes brings the others with it.
        shapes = ((layer[0].shape[0], a.x.shape[-1]) for layer in a.layers)
        dense = quant_linear.dense_for(a.x, band, *shapes)
    inner = plans[0].buffers[-3:-1] if form.is_gated else []
    results = [Buffer(shape, a.x.dtype) for shape in form.result_shapes(a)]
    matrices = (0,) if a.tail.residual is None else (0, len(args) - 1)
    buffers = [normed, largest(0), dense, *inner, *results]
    return Plan(buffers, None, band, results=len(results), matrices=matrices)


def _launch_on_gpu(form: fused.Form, base: Any, target: Target, *args: Any) -> None:
    from fxweld.kernels.gpu.attention import rope
    from fxweld.kernels.gpu.matmul import gemv

    count = len(args) - (7 if form.is_gated else 5)
    a = form.read(*args[:count])
    target = replace(target, invariant=a.invariant)
    normed, scratch, dense, *inner, results, band = args[count:]
    if a.norm.eps is not None:
        rope.normalize(a.x, a.norm, normed)
        a = a._replace(x=normed)
    outs: list[Tensor] = [result.view(len(a.x), result.shape[-1]) for result in results]
    tail = a.tail if a.tail.residual is not None or a.tail != fused.Tail() else None
    kernels: Any = quant_launch if form.is_quantized else launch
    if len(outs) > 1 and len(a.x) <= band:
        layer_type: Any = Layer if form.is_quantized else gemv.Layer
        layers = [layer_type(*layer) for layer in a.layers]
        if tail is None and kernels.are_alike(layers):
            siblings = list(zip(layers[1:], outs[1:], strict=True))
            kernels.stream(target, a.x, layers[:1], None, scratch, outs[0], siblings=siblings)
            return
    buffers = scratch, *[dense] * form.is_quantized, *inner
    for call, out in zip(form.base_calls(a), outs, strict=True):
        base.launch(target, *call, *buffers, out, band, tail=tail)


LOWERINGS = [
    Lowering(
        form.op,
        form.out_op,
        form.check,
        functools.partial(_plan, form, base.LOWERING),
        functools.partial(_launch_on_gpu, form, base.LOWERING),
        keeps_strides=form.is_quantized,
    )
    for form, base in zip(
        fused.FORMS, (linear, quant_linear, gated_mlp, quant_gated_mlp), strict=True
    )
]
