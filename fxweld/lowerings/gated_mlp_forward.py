"""gated_mlp_forward: each chunk of tokens computes gate and up, the gating, and then down."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import chunks
from fxweld.lowerings.chunks import Multiplier, matrix_in
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.ops import gated_mlp_forward as op
from fxweld.ops.gated_mlp_forward import Arguments
from fxweld.shapes import Buffer, row_count, sym_max, sym_min


def chunk_length(target: Target | None, x: Tensor) -> int:
    """The tokens in a chunk. Fewer would save less scratch than the weights' fp32 sums take."""
    return sym_max(chunks.least_length(target), 2 * x.shape[-1])


def scratch(target: Target | None, a: Arguments, is_backward: bool) -> dict[str, Buffer]:
    """Plans the matmuls' scratch, the matrices of one chunk, and one in the adapters' dtype."""
    matrices = 3 if is_backward else 1 if a.keep else 2
    size = sym_min(row_count(a.x), chunk_length(target, a.x)) * a.gate_weight.shape[0]
    dtype = a.x.dtype if a.adapter is None else a.adapter.dtype
    return {
        **chunks.scratch_for(target, a.mlp, is_backward),
        "chunks": Buffer((matrices, size), a.x.dtype),
        "wide": Buffer((size if dtype != a.x.dtype or a.down_mask is not None else 0,), dtype),
    }


def _plan(target: Target | None, a: Arguments) -> Plan:
    return Plan(scratch(target, a, is_backward=False), a.results, chunks.note(target, a.x))


def as_rows(tensor: Any) -> Any:
    return None if tensor is None else tensor.reshape(row_count(tensor), tensor.shape[-1])


class Chunk:
    """The arguments of some of the tokens, and the steps that forward and backward share."""

    def __init__(self, a: Arguments, span: slice, call: Call) -> None:
        self.a, self.span = a, span
        self.layers = dict(zip(("gate", "up", "down"), a.mlp.projections, strict=True))
        self.multiply, self.wide = Multiplier(call), call.scratch["wide"]
        self.x, self.mask = self.of(a.x), self.of(a.down_mask)
        self.shape = len(self.x), len(a.gate_weight)
        self.matrices = [matrix_in(each, *self.shape) for each in call.scratch["chunks"]]

    def of(self, rows: Any) -> Any:
        return None if rows is None else rows[self.span]

    def project(self, gate: Tensor, up: Tensor) -> None:
        a = self.a
        for name, low, b, out in (
            ("gate", a.gate_low, a.gate_b, gate),
            ("up", a.up_low, a.up_b, up),
        ):
            self.multiply.project(self.x, self.layers[name], out)
            if b is not None:
                self.add_product(self.of(low), b.t(), out)

    def for_adapters(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Casts to the adapters' dtype, and masks. The result is valid until the next call."""
        if values.dtype == self.wide.dtype and mask is None:
            return values
        wide = matrix_in(self.wide, *self.shape).copy_(values)
        return wide if mask is None else wide.mul_(mask)

    def add_product(self, low: Tensor, weight: Tensor, out: Tensor) -> None:
        wide = self.for_adapters(out)
        self.multiply(low, weight, wide, wide)
        if wide is not out:
            out.copy_(wide)


def with_rows(a: Arguments) -> Arguments:
    names = "x", "gate_low", "up_low", "down_mask"
    return a._replace(**{name: as_rows(getattr(a, name)) for name in names})


def _launch(a: Arguments, call: Call) -> None:
    a, steps = with_rows(a), chunks.steps_for(call.target)
    for span in chunks.spans(len(a.x), chunk_length(call.target, a.x)):
        chunk = Chunk(a, span, call)
        outs = [chunk.of(as_rows(each)) for each in call.results]
        (gate, up), hidden = outs[-2:] if a.keep else chunk.matrices, chunk.matrices[0]
        chunk.project(gate, up)
        steps.gate(*a.gating, gate, up, hidden)
        chunk.multiply.project(hidden, chunk.layers["down"], outs[0])
        if a.down_a is not None:
            chunk.multiply(chunk.for_adapters(hidden, chunk.mask), a.down_a.t(), outs[1])


LOWERING = Lowering(op.OP, op.OUT_OP, Arguments.read, op.check, _plan, _launch, serves_cpu=True)
QUANT_LOWERING = replace(LOWERING, op=op.QUANT_OP, out_op=op.QUANT_OUT_OP, keeps_strides=True)
