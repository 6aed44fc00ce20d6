"""Launches a matmul's norm, gating and epilogue, where they are not part of a GEMV."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.matmul import pointwise_templates
from fxweld.kernels.gpu.runtime.launching import strided
from fxweld.operands import Epilogue, Gating, Norm

BLOCK = 1024


def gating_arguments(gating: Gating | None) -> dict[str, object]:
    activation, *clamps = gating or (None, None, None)
    gate_clamp, up_clamp = (clamp and tuple(map(float, clamp)) for clamp in clamps)
    return {"ACTIVATION": activation, "gate_clamp": gate_clamp, "up_clamp": up_clamp}


def epilogue_argument(epilogue: Epilogue) -> tuple[object, ...]:
    if epilogue.is_empty:
        return None, None, None
    cap = None if epilogue.cap is None else float(epilogue.cap)
    return float(epilogue.scale), cap, *(strided(epilogue.residual) or (None,))


def normalize(x: Tensor, norm: Norm, out: Tensor) -> None:
    if x.numel():
        pointwise_templates.normalize[(len(x),)](
            *map(strided, (x, norm.weight, norm.bias)),
            *(out, x.shape[1], float(norm.eps), float(norm.offset), norm.centered),
            BLOCK=min(next_power_of_2(x.shape[1]), 4 * BLOCK),
            num_warps=8,
        )


def gate(gating: Gating, gates: Tensor, ups: Tensor, hidden: Tensor) -> None:
    if count := hidden.numel():
        pointwise_templates.apply_gating[(cdiv(count, BLOCK),)](
            gates, ups, hidden, count, **gating_arguments(gating), BLOCK=BLOCK
        )


def apply_epilogue(out: Tensor, epilogue: Epilogue) -> None:
    if out.numel() and not epilogue.is_empty:
        grid = len(out), cdiv(out.shape[1], BLOCK)
        pointwise_templates.apply_epilogue[grid](
            out, *out.shape, epilogue_argument(epilogue), BLOCK
        )
