"""Every private Triton name that the proofs use. All hold for Triton 3.6 to 3.8."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np
import torch

from fxweld.kernels.gpu.runtime.targets import TARGETS, Target
from fxweld.proof import ptx
from fxweld.proof.op_info import replanning

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


def mend_interpreter() -> None:
    """Patches the faults of Triton's interpreter that our kernels would meet.

    It keeps bf16 as bare bits, which it multiplies as integers and truncates to. On Triton 3.6 it
    also fails on a loop bound that is a run-time value. It has no inline assembly.
    """
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import TensorHandle

    builder = interpreter.InterpreterBuilder
    cast, dot, patch_tensor = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor

    def widened(handle: TensorHandle) -> TensorHandle:
        if handle.dtype.scalar == tl.float8e4nv:
            floats = torch.tensor(handle.data).view(torch.float8_e4m3fn).float().numpy()
            return TensorHandle(floats, tl.float32)
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        floats = (handle.data.astype(np.uint32) << 16).view(np.float32)
        return TensorHandle(floats, tl.float32)

    def cast_impl(self: object, source: TensorHandle, to: tl.dtype) -> TensorHandle:
        if to.scalar != tl.bfloat16:
            return cast(self, widened(source), to)
        rounded = torch.from_numpy(widened(source).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def binary_op(
        self: object, left: TensorHandle, right: TensorHandle, op: object
    ) -> TensorHandle:
        result = binary(self, widened(left), widened(right), op)
        rounds = left.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return cast_impl(self, result, tl.bfloat16) if rounds else result

    def patch_lang_tensor(tensor: type, scope: "interpreter._LangPatchScope") -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def inline_asm(
        self: object,
        text: str,
        constraints: str,
        values: list[TensorHandle],
        types: list,
        *rest: object,
    ) -> SimpleNamespace:
        results = [
            TensorHandle(e, tl.int16) for e in ptx.elementwise(text, values[0].data, len(types))
        ]
        return SimpleNamespace(get_result=results.__getitem__)

    binary = builder.binary_op
    builder.create_inline_asm = inline_asm
    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    interpreter._patch_lang_tensor = patch_lang_tensor


def intercepting_launches(launch: Callable[..., None]) -> contextlib.AbstractContextManager[object]:
    """Each interpreted launch becomes `launch(run, *args, **kwargs)`."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def intercepted(kernel: InterpretedFunction, *args: object, **kwargs: object) -> None:
        launch(lambda *a, **k: run(kernel, *a, **k), *args, **kwargs)

    return mock.patch.object(InterpretedFunction, "run", intercepted)


def pretending_driver(target: Target) -> contextlib.AbstractContextManager[object]:
    """Makes Triton believe that the current device is of this target."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    if target.is_amd:
        described = GPUTarget("hip", target.name, target.warp_size)
    else:
        described = GPUTarget("cuda", int(target.name.removeprefix("sm_")), target.warp_size)
    stub = SimpleNamespace(
        get_current_target=lambda: described,
        # Triton keeps its compiled kernels by device. No real one has a negative index.
        get_current_device=lambda: -1 - [*TARGETS, target.name].index(target.name),
        get_current_stream=lambda device: 0,
    )
    return mock.patch.object(driver, "_active", stub)


@contextlib.contextmanager
def compiling_for(target: Target) -> Iterator[list["CompiledKernel"]]:
    """Each launch is specialised and compiled as a real one would be, collected, and not run."""
    from triton.runtime.jit import JITFunction

    run = JITFunction.run
    kernels: list[CompiledKernel] = []

    def compile_only(function: JITFunction, *args: object, **kwargs: object) -> None:
        kernel = run(function, *args, **{**kwargs, "warmup": True})
        if kernel not in kernels:
            kernels.append(kernel)

    with replanning(pretending_driver(target), mock.patch.object(JITFunction, "run", compile_only)):
        yield kernels


def cuobjdump(cubin: bytes, option: str) -> str:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, option, file.name]
        environment = {"PATH": os.path.dirname(knobs.nvidia.nvdisasm.path)}
        return subprocess.check_output(command, env=environment, text=True)


def spilled_bytes(kernel: "CompiledKernel") -> int:
    """Returns the bytes that each thread of the kernel keeps in local memory."""
    if "amdgcn" in kernel.asm:
        return int(re.findall(r"\.private_segment_fixed_size:\s*(\d+)", kernel.asm["amdgcn"])[0])
    return int(re.findall(r"STACK:(\d+)", cuobjdump(kernel.asm["cubin"], "-res-usage"))[0])
