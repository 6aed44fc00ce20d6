"""The test cases of the matmuls with a prologue, an epilogue or QKV fusion."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.operands import Epilogue, Norm, Quantized
from fxweld.ops import matmul
from fxweld.proof import matmul_cases, quant_cases
from fxweld.proof.matmul_cases import Mlp, Size, across_dtypes, forcing
from fxweld.proof.op_info import Case, OpInfo, TensorFactory

_Size = Size | quant_cases.Size


def _fused_arguments(base: OpInfo, size: _Size, make: TensorFactory) -> tuple[object, ...]:
    """Adds QKV fusion after RMSNorm, LayerNorm with a residual, or a cap, as the layout selects."""
    op = matmul.OPS[base.op]
    m = op.read(*base.arguments(size, make))
    out_features, vector = (
        m.projections[-1].out_features,
        lambda: make.matrix(size.in_features, 2)[:, 0],
    )
    norm, epilogue = Norm(1e-5, offset=1.0, weight=vector()), Epilogue()
    if size.layout == "sliced":
        norm = Norm(0.1, centered=True, weight=vector(), bias=vector())
        epilogue = Epilogue(0.5, residual=make.matrix(size.rows, out_features))
    elif size.layout == "transposed" or op.is_gated:
        epilogue = Epilogue(-0.25, 3.0, make.matrix(size.rows, out_features))
    if not op.is_gated and size.layout != "transposed" and size.rows % 2 == 0:
        others = (op.read(*base.arguments(size._replace(out_features=n), make)) for n in (16, 48))
        projections = [*m.projections, *(other.projections[0] for other in others)]
        m, epilogue = m._replace(projections=projections), Epilogue()
    # A normed x would no longer be exact in the type that it is rounded to.
    is_rounded = m.projections[0].activations is not None
    return matmul.FUSED[op].flatten(
        m._replace(norm=None if is_rounded else norm, epilogue=epilogue)
    )


class _SharedInput(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm, self.out = nn.RMSNorm(width, eps=1e-6), nn.Linear(inner, width)
        self.first, self.second = nn.Linear(width, inner), nn.Linear(width, inner)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.out(self.first(x) * 0.5 - self.second(x))


def _normed_mlp(width: int, inner: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), Mlp(width, inner))


def _fused(base: OpInfo) -> OpInfo:
    form = matmul.FUSED[matmul.OPS[base.op]]
    is_quantized = form.weights is Quantized
    sizes: Sequence[_Size] = [*matmul_cases.EDGE_SIZES, Size(4, 40, 48, "sliced"), Size(34, 20, 24)]
    whole: _Size = Size(32, 256, 512)
    count = len(tiles.QUANTIZED_TILES) if is_quantized else matmul_cases.TILE_COUNT
    if is_quantized:
        sizes, whole = quant_cases.EDGE_SIZES, quant_cases.Size(32, 256, 512)
    short = whole._replace(rows=3, out_features=32, layout="sliced")
    split_with_residual = Case(short, torch.bfloat16, functools.partial(forcing, 0, 2))

    def cases(device: torch.device) -> Iterator[Case]:
        yield from across_dtypes(sizes, device)
        yield split_with_residual

    def compile_cases(target: targets.Target) -> Iterator[Case]:
        """The main loops are the base op's, and an MLP has the projections' epilogue."""
        for index in range(1 if form.is_gated else count):
            choice = functools.partial(forcing, index, 2)
            for size in (whole, whole._replace(rows=31, layout="transposed"))[: 2 - form.is_gated]:
                yield Case(size, torch.bfloat16, choice)
        yield Case(whole._replace(rows=33, layout="sliced"), torch.float16)
        yield split_with_residual

    return replace(
        base,
        op=form.op,
        reference=form.reference,
        arguments=functools.partial(_fused_arguments, base),
        cases=cases,
        compile_cases=compile_cases,
        layer=_normed_mlp if form.is_gated else _SharedInput,
        disable=("sequence",),
        stock_kernels=1 if form.is_gated else 4,
    )


LINEAR_FUSED = _fused(matmul_cases.LINEAR)
GATED_MLP_FUSED = _fused(matmul_cases.GATED_MLP)
PACKED_LINEAR_FUSED = _fused(matmul_cases.PACKED_LINEAR)
PACKED_GATED_MLP_FUSED = _fused(matmul_cases.PACKED_GATED_MLP)
QUANT_LINEAR_FUSED = _fused(quant_cases.QUANT_LINEAR)
QUANT_GATED_MLP_FUSED = _fused(quant_cases.QUANT_GATED_MLP)
