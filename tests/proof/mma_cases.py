"""Launches of the MMA layer alone. Triton is imported only in the process that runs them."""

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def launch(target, operands, k, sums=None):
    from fxweld.kernels.gpu.runtime import mma
    from tests.proof import mma_kernels

    torch.manual_seed(0)
    if operands == "int8":
        a, b = torch.randint(-128, 128, (2, 64, k), dtype=torch.int8)
    else:
        a, b = torch.randn(2, 64, k).to(DTYPES.get(operands, torch.float32))
    out = torch.empty(
        2, 64, 64, dtype=sums or (torch.int32 if operands == "int8" else torch.float32)
    )
    form = mma.form(target, operands) if a.itemsize == 1 else operands
    form = form if form != "tf32" or mma.is_native(target, form) else "fp32"
    given = (each.view(torch.uint8) if operands == "fp8" else each for each in (a, b))
    mma_kernels.both_ways[(1,)](*given, out, k, form)
    return a, b, out


def convert():
    from tests.proof import mma_kernels

    every = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (every[1:] + every[:-1]) / 2
    values = torch.cat([every, ties, ties * 1.001, ties * 0.999, torch.full((7,), 1e-9)])
    values = torch.cat([values, -values])
    encoded, decoded = torch.empty(1024, dtype=torch.uint8), torch.empty(256, dtype=torch.float16)
    mma_kernels.conversions[(1,)](values, encoded, decoded)
    return values, encoded, decoded
