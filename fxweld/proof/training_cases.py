"""The test cases of the chunked ops: those of training, and of LoRA."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from fxweld.checks import DTYPES
from fxweld.formats import FORMATS
from fxweld.kernels.gpu.runtime import targets
from fxweld.lowerings import chunks
from fxweld.lowerings import gated_mlp_forward as forward_lowering
from fxweld.operands import AffineClamp, Dense, Projection, Weight
from fxweld.ops import gated_mlp_backward, gated_mlp_forward, matmul
from fxweld.ops import linear_cross_entropy as loss
from fxweld.proof import matmul_cases, quant_cases, simulation
from fxweld.proof.op_info import Case, Context, OpInfo, TensorFactory, replanning
from fxweld.torch_private import OpOverload
from fxweld.weights.layers import QuantWeight


class Size(NamedTuple):
    rows: int
    out_features: int
    in_features: int
    layout: str = "plain"
    # An MLP takes "keep", "frozen", "dropout", and "LoRA" (in fp32) or "narrow LoRA". A loss takes
    # "cap", and "tensors" to pass its scale and cap as tensors.
    extras: tuple[str, ...] = ()


EDGE_SIZES = (
    Size(70, 50, 24),
    Size(83, 45, 19, "sliced", ("keep", "cap")),
    Size(35, 90, 30, "transposed", ("LoRA", "frozen", "tensors")),
    Size(45, 20, 16, "sliced", ("narrow LoRA", "dropout", "keep", "cap", "tensors")),
    Size(3, 33, 20, "plain", ("narrow LoRA",)),
    Size(0, 16, 8, "sliced"),
)


def chunking(length: int = 40) -> Context:
    """Makes every chunk this short, of tokens and of the vocabulary."""
    return replanning(
        mock.patch.object(chunks, "least_length", return_value=length),
        mock.patch.object(forward_lowering, "chunk_length", return_value=length),
    )


def _cases(device: torch.device) -> Iterator[Case]:
    for dtype in DTYPES:
        yield from (Case(size, dtype, chunking) for size in EDGE_SIZES)
        yield Case(Size(40, 1100, 16, extras=("cap",)), dtype)
        if not simulation.is_active():
            yield Case(Size(4200, 4200 if device.type == "cuda" else 1100, 64), dtype)


def _compile_cases(target: targets.Target) -> Iterator[Case]:
    """The steps have no tiles. Dtypes, extras and alignment specialise them."""
    for size, dtype in itertools.product((Size(64, 64, 16), *EDGE_SIZES[:3]), DTYPES):
        yield Case(size, dtype)


def _packed(weight: Tensor, layout: str) -> Weight:
    encoding, group = {"plain": ("uint4", 32), "sliced": ("nf4", 64)}.get(layout, ("fp8", 0))
    return FORMATS[encoding].pack(weight, group)


def _quantized(a: gated_mlp_forward.Arguments, layout: str) -> gated_mlp_forward.Arguments:
    gate, up, down = (_packed(weight, layout) for weight in a[1:4])
    tables = [each for w in (gate, up, down) for each in matmul.tables_of(Projection(w))]
    return a._replace(gate_weight=gate[0], up_weight=up[0], down_weight=down[0], tables=tables)


def _mlp(size: Size, make: TensorFactory, is_quantized: bool) -> gated_mlp_forward.Arguments:
    plain = matmul_cases.GATED_MLP.arguments(size[:4], make)
    args = gated_mlp_forward.Arguments.of(*plain, keep="keep" in size.extras)
    args = _quantized(args, size.layout) if is_quantized else args
    if not {"LoRA", "narrow LoRA"} & set(size.extras):
        return args
    own = TensorFactory(torch.float32, make.device, make.layout) if "LoRA" in size.extras else make
    lows, bs = ([own.weight(rows, 5) for _ in range(2)] for rows in size[:2])
    mask = make.matrix(size.rows, size.out_features) < 1 if "dropout" in size.extras else None
    return args._replace(
        gate_low=lows[0],
        gate_b=bs[0],
        up_low=lows[1],
        up_b=bs[1],
        down_a=own.weight(5, size.out_features),
        down_mask=mask,
    )


def _mlp_forward(is_quantized: bool, size: Size, make: TensorFactory) -> tuple[object, ...]:
    return _mlp(size, make, is_quantized).flat


def _mlp_backward(is_quantized: bool, size: Size, make: TensorFactory) -> tuple[object, ...]:
    a = _mlp(size, make, is_quantized)
    if make.dtype != torch.float32:
        # At a clamp, one rounding decides between a whole gradient and none.
        clamps = [r and [*r[:2], *AffineClamp()[2:]] for r in (a.gate_ramp, a.up_ramp)]
        a = a._replace(gate_ramp=clamps[0], up_ramp=clamps[1])
    results = gated_mlp_forward.reference(*a.flat)
    low_grad = None if a.down_a is None else torch.randn_like(results[1])
    needed = [each is not None for each in a[: gated_mlp_forward.DIFFERENTIABLE]]
    if "frozen" in size.extras:
        needed[1:7] = [False] * 6
    elif is_quantized:
        needed[1:4] = [False] * 3
    gate, up = results[-2:] if a.keep else [None, None]
    grad = make.matrix(size.rows, size.in_features)
    return gated_mlp_backward.Arguments(a, grad, low_grad, gate, up, needed).flat


def _loss(is_quantized: bool, size: Size, make: TensorFactory) -> tuple[object, ...]:
    target = torch.randint(size.out_features, (size.rows, 2), device=make.device)[:, 0]
    target[::3] = 7
    layer = make.weight(size.out_features, size.in_features), make.bias(size.out_features)
    args = loss.Arguments(make.matrix(size.rows, size.in_features), *layer, target, ignore_index=7)
    if is_quantized:
        head = Projection(_packed(args.weight, size.layout), args.bias)
        args = loss.Arguments.of(args.x, head, *args[3:7])
    number = make.number if "tensors" in size.extras and not is_quantized else float
    if "cap" in size.extras:
        return args._replace(scale=number(0.25), cap=number(8.0)).flat
    return args._replace(scale=number(1.0)).flat


def _loss_backward(is_quantized: bool, size: Size, make: TensorFactory) -> tuple[object, ...]:
    a = _loss(is_quantized, size, make)
    trains = "frozen" not in size.extras
    grad = TensorFactory(torch.float32, make.device, make.layout).matrix(size.rows, 2)[:, 0]
    needed = [True, trains and not is_quantized, trains and a[2] is not None]
    return *a, loss.reference(*a)[1], grad, needed


class _Direct(nn.Module):
    """Calls an op where it is compiled, and its reference where it is not."""

    targets: Tensor

    def __init__(self, step: Callable[..., Tensor], width: int, inner: int) -> None:
        super().__init__()
        self.step, self.mlp = step, matmul_cases.Mlp(width, 6 * inner)
        self.register_buffer("targets", torch.randint(6 * inner, (128,)))

    def forward(self, x: Tensor) -> Tensor:
        layers = [
            Projection(w.parts if isinstance(w, QuantWeight) else Dense(w))
            for w in (self.mlp.gate.weight, self.mlp.up.weight, self.mlp.down.weight)
        ]
        gate, up, down = (p.weight[0] for p in layers)
        tables = [each for p in layers for each in matmul.tables_of(p)]
        a = gated_mlp_forward.Arguments(x, gate, up, down, tables=tables)
        return self.step(a, self.targets[: x.shape[0]], torch.compiler.is_compiling())


def _forward_step(a: gated_mlp_forward.Arguments, target: Tensor, compiled: bool) -> Tensor:
    return (a.op if compiled else gated_mlp_forward.reference)(*a.flat)[0]


def _backward_step(
    a: gated_mlp_forward.Arguments, target: Tensor, compiled: bool, is_frozen: bool = False
) -> Tensor:
    needed = [True, not is_frozen] + [False] * (gated_mlp_forward.DIFFERENTIABLE - 2)
    b = gated_mlp_backward.Arguments(a, a.x, None, None, None, needed)
    d_x, *d_gate = (b.op if compiled else gated_mlp_backward.reference)(*b.flat)
    return d_x + d_gate[0][0] / 16 if d_gate else d_x


def _head(a: gated_mlp_forward.Arguments, target: Tensor) -> loss.Arguments:
    """The gate stands for a head."""
    tables = a.tables[: len(a.tables) // 3]
    return loss.Arguments(a.x, a.gate_weight, None, target, -100, 1.0, None, tables)


def _loss_step(a: gated_mlp_forward.Arguments, target: Tensor, compiled: bool) -> Tensor:
    args = _head(a, target)
    op = loss.QUANT_OP if args.tables else loss.OP
    return (op if compiled else loss.reference)(*args.flat)[0][:, None].to(a.x.dtype) / 16


def _loss_backward_step(
    a: gated_mlp_forward.Arguments, target: Tensor, compiled: bool, is_frozen: bool = False
) -> Tensor:
    args = _head(a, target)
    ops = (loss.QUANT_OP, loss.QUANT_BACKWARD_OP) if args.tables else (loss.OP, loss.BACKWARD_OP)
    calls = ops if compiled else (loss.reference, loss.backward_reference)
    losses, statistics = calls[0](*args.flat)
    d_x, *d_weight = calls[1](*args.flat, statistics, losses, [True, not is_frozen, False])
    return d_x + d_weight[0][0] / 16 if d_weight else d_x


def _op_info(
    op: OpOverload,
    reference: Callable[..., Sequence[Tensor]],
    arguments: Callable[[Size, TensorFactory], tuple[object, ...]],
    step: Callable[..., Tensor],
) -> OpInfo:
    layer = functools.partial(_Direct, step)
    return OpInfo(op, reference, arguments, _cases, _compile_cases, chunking, layer)


MLP_FORWARD = _op_info(
    gated_mlp_forward.OP,
    gated_mlp_forward.reference,
    functools.partial(_mlp_forward, False),
    _forward_step,
)
MLP_BACKWARD = _op_info(
    gated_mlp_backward.OP,
    gated_mlp_backward.reference,
    functools.partial(_mlp_backward, False),
    _backward_step,
)
QUANT_MLP_FORWARD = replace(
    MLP_FORWARD,
    op=gated_mlp_forward.QUANT_OP,
    arguments=functools.partial(_mlp_forward, True),
    prepare=quant_cases.with_order,
)
QUANT_MLP_BACKWARD = replace(
    MLP_BACKWARD,
    op=gated_mlp_backward.QUANT_OP,
    arguments=functools.partial(_mlp_backward, True),
    layer=functools.partial(_Direct, functools.partial(_backward_step, is_frozen=True)),
    prepare=quant_cases.with_order,
)
LOSS = _op_info(loss.OP, loss.reference, functools.partial(_loss, False), _loss_step)
LOSS_BACKWARD = _op_info(
    loss.BACKWARD_OP,
    loss.backward_reference,
    functools.partial(_loss_backward, False),
    _loss_backward_step,
)
QUANT_LOSS = replace(
    LOSS, op=loss.QUANT_OP, arguments=functools.partial(_loss, True), prepare=quant_cases.with_order
)
QUANT_LOSS_BACKWARD = replace(
    LOSS_BACKWARD,
    op=loss.QUANT_BACKWARD_OP,
    arguments=functools.partial(_loss_backward, True),
    layer=functools.partial(_Direct, functools.partial(_loss_backward_step, is_frozen=True)),
    prepare=quant_cases.with_order,
)
