"""Builds every tile that can be selected, for a GPU that need not be here, and reads the result."""

import re
from typing import TYPE_CHECKING

import torch

from fxweld.kernels.gpu.runtime.targets import TARGETS, Target
from fxweld.ops import library
from fxweld.proof import simulation, triton_private
from fxweld.proof.accuracy import expect, naming
from fxweld.proof.op_info import OpInfo, Sample

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

_TENSOR_CORE = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma_|v_wmma_)\S*")


def tensor_core_instructions(kernel: "CompiledKernel") -> set[str]:
    return set(_TENSOR_CORE.findall(kernel.asm.get("amdgcn") or kernel.asm["ptx"]))


def _has_tensor_cores(target: Target, dtype: torch.dtype, tf32: bool) -> bool:
    from fxweld.kernels.gpu.runtime import mma

    names = ["fp16"] if dtype != torch.float32 else ["fp32", "tf32"] if tf32 else ["fp32"]
    return any(mma.is_native(target, name) for name in names)


def inspect(kernel: "CompiledKernel", target: Target, needs_tensor_cores: bool) -> None:
    shared, spilled = kernel.metadata.shared, triton_private.spilled_bytes(kernel)
    expect(shared <= target.shared_memory, f"{kernel.name} needs {shared} bytes of shared memory")
    expect(not spilled, f"{kernel.name} spills {spilled} bytes a thread")
    if needs_tensor_cores and "tt.dot" in kernel.asm["ttir"]:
        expect(tensor_core_instructions(kernel), f"{kernel.name} has no tensor-core instruction")


def check(info: OpInfo, target_name: str, sample: Sample = list) -> str:
    target = TARGETS[target_name]
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision
    cases = sample(info.compile_cases(target))
    with simulation.simulating(target_name), triton_private.compiling_for(target) as kernels:
        for size, dtype, choice, tf32 in cases:
            known = len(kernels)
            matmul.fp32_precision = "tf32" if tf32 else "ieee"
            try:
                with choice():
                    args = info.sample(size, dtype, simulation.CPU)
                    library.overload_for(info.op, args)(*args)
            finally:
                matmul.fp32_precision = precision
            with naming(f"{dtype}, tf32={tf32}, {size}"):
                for kernel in kernels[known:]:
                    inspect(kernel, target, _has_tensor_cores(target, dtype, tf32))
    return f"{len(kernels)} kernels"
