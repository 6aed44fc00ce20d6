"""quant_linear: one pass over the codes inside the band, dequantizing in registers.

Above it, `dense` takes the dequantized rows a chunk at a time, for the library's matmul.
"""

from typing import Any

import torch
from torch import Tensor

from fxweld.formats import quantized
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import routing
from fxweld.lowerings.lowering import Lowering, Plan
from fxweld.ops import quant_linear
from fxweld.ops.quant_linear import Layer
from fxweld.shapes import Buffer, row_count

# Elements of a chunk. On a CPU it stays in cache; on a GPU its matmul fills the device.
_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 26}


def dense_for(x: Tensor, band: int, *shapes: tuple[Any, Any]) -> Buffer:
    size = 0
    if routing.may_pass(x, band):
        for features, depth in shapes:
            chunk = torch.sym_min(features * depth, _CHUNK[x.device.type])
            size = torch.sym_max(size, torch.sym_max(chunk, depth))
    return Buffer((size,), x.dtype)


def note(x: Tensor, band: int, layers: list[Layer], routes: list[routing.Route]) -> str:
    formats = (
        quantized.describe(layer.encoding, layer.group, route.activations)
        for layer, route in zip(layers, routes, strict=True)
    )
    return "; ".join(filter(None, (*dict.fromkeys(formats), routing.note(x, band, *routes))))


def plan(x: Tensor, *args: Any, invariant: bool = False) -> Plan:
    layer = Layer(*args)
    features, depth = layer.codes.shape[0], x.shape[-1]
    route = routing.quantized_route(x, layer, depth, invariant=invariant)
    dense = dense_for(x, route.band, (features, depth))
    buffers = [routing.scratch_for(route), dense, Buffer((row_count(x), features), x.dtype)]
    return Plan(buffers, note(x, route.band, [layer], [route]), route.band)


def launch_on_gpu(target: Target, x: Tensor, *args: Any, tail: Any = None) -> None:
    from fxweld.kernels.gpu.attention import rope
    from fxweld.kernels.gpu.matmul import quant_gemv

    *fields, scratch, dense, out, band = args
    if len(x) > band:
        quant_gemv.by_library(x, Layer(*fields), dense, out)
        rope.apply_tail(out, tail)
    else:
        quant_gemv.stream(target, x, [Layer(*fields)], None, scratch, out, tail=tail)


LOWERING = Lowering(
    quant_linear.OP,
    quant_linear.OUT_OP,
    quant_linear.check,
    plan,
    launch_on_gpu,
    keeps_strides=True,
)
