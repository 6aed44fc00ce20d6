"""Every private torch name that the proofs use. All hold for torch 2.11 to 2.14."""

import contextlib
import functools
import importlib.util
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fxweld import torch_private
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.proof import triton_private
from fxweld.torch_private import OpOverload

# Capture

POISON = 0xFF  # a NaN in every floating-point type
outside_modes = _disable_current_modes


class TransparentMode(TorchDispatchMode):
    """A mode under which compiled code still runs compiled."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def has_cpu_kernel(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def call_python_kernel(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def poison(storage: torch.UntypedStorage) -> Tensor:
    """Fills the storage with POISON, and returns its bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).fill_(POISON)


def is_freed(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor uses this storage any more."""
    return torch._C._storage_Use_Count(storage._cdata) == 1


def free_device_blocks() -> Iterator[Tensor]:
    """Yields the caching allocator's blocks that no tensor owns, graph pools included."""
    for segment in torch.cuda.memory_snapshot():
        address, device = segment["address"], torch.device("cuda", segment["device"])
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                storage = torch._C._construct_storage_from_data_pointer(
                    address, device, block["size"]
                )
                yield torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
            address += block["size"]


def recorded_graph_count() -> int:
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    return sum(map(len, manager.roots.values())) if manager else 0


# Inductor's CUDA wrapper, without CUDA


class Wrapper(NamedTuple):
    source: str
    static_inputs: list[int]


class _Generated(BaseException):
    """Carries the wrapper out of Inductor, past the handlers that would call it a failure."""


@contextlib.contextmanager
def _pretending_cuda(target: Target) -> Iterator[None]:
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config, scheduler

    major, minor = divmod(int(target.name.removeprefix("sm_")), 10)
    properties = SimpleNamespace(
        name=target.name,
        gcnArchName=target.name,
        major=major,
        minor=minor,
        multi_processor_count=target.processors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=target.warp_size,
        total_memory=80 << 30,
    )
    answers = [
        (torch.cuda, "get_device_properties", properties),
        (torch.cuda, "current_device", 0),
        (CudaInterface, "is_bf16_supported", True),
        (CudaInterface, "get_device_properties", properties),
        (CudaInterface.Worker, "get_device_properties", properties),
        (CudaInterface, "current_device", 0),
        (scheduler, "has_triton", True),
        (torch._inductor.async_compile.AsyncCompile, "wakeup", None),
        (torch._subclasses.fake_tensor, "init_gpu_context", None),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, return_value=answer))
        stack.enter_context(triton_private.pretending_driver(target))
        # Folding constants would run CUDA kernels, and a cache hit would generate no code.
        settings = {"joint_graph_constant_folding": False, "force_disable_caches": True}
        stack.enter_context(config.patch(settings | {"compile_threads": 1}))
        yield


@contextlib.contextmanager
def generating_cuda_wrappers(target: Target) -> Iterator[list[Wrapper]]:
    """Sends the backend's graphs to Inductor as if their CPU tensors were on a GPU.

    What comes back runs Inductor's CUDA wrapper on the CPU tensors, under Triton's interpreter.
    """
    from torch._inductor.graph import GraphLowering

    compile_with_inductor = torch_private.compile_with_inductor
    wrappers: list[Wrapper] = []

    def stop_at_source(graph: GraphLowering) -> None:
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
        wrappers.append(Wrapper(graph.codegen()[0].value, list(static)))
        raise _Generated

    def compile_for_cuda(module: GraphModule, inputs: object, *rest: Any) -> Callable[..., object]:
        examples = [n.meta["example_value"] for n in module.graph.find_nodes(op="placeholder")]
        with (
            _pretending_cuda(target),
            mock.patch.object(GraphLowering, "compile_to_module", stop_at_source),
            contextlib.suppress(_Generated),
        ):
            compile_with_inductor(module, [_as_cuda(each) for each in examples], *rest)
        call = _load_wrapper(wrappers[-1].source)
        return lambda *args: call(list(args))

    with mock.patch.object(torch_private, "compile_with_inductor", compile_for_cuda):
        yield wrappers


def _as_cuda(example: object) -> object:
    if not isinstance(example, Tensor):
        return example
    with torch._guards.TracingContext.get().fake_mode or contextlib.nullcontext():
        shape, strides = example.shape, example.stride()
        return torch.empty_strided(shape, strides, dtype=example.dtype, device="cuda:0")


# Lines that only select a device or a stream, and what stands in for them.
_HOST_SPELLINGS = {
    r"^from torch._C import _cuda_getCurrentRawStream as (\w+)": r"\1 = lambda device: 0",
    r"torch\.cuda\._DeviceGuard\(0\)": "torch.no_grad()",
    r"torch\.cuda\.set_device\(0\)": "pass",
    r"^async_compile = .*": "",
}


def _load_wrapper(source: str) -> Callable[[list[object]], object]:
    for pattern, replacement in _HOST_SPELLINGS.items():
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    compiler = SimpleNamespace(triton=_interpreted_pointwise, wait=lambda scope: None)
    scope: dict[str, Any] = {"__name__": "wrapper", "async_compile": compiler}
    exec(source, scope)
    scope["empty_strided_cuda"] = _poisoned
    return scope["call"]


def _poisoned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    buffer = torch.empty_strided(shape, strides, dtype=dtype)
    with outside_modes():
        poison(buffer.untyped_storage())
    return buffer


@functools.cache
def _kernel_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _interpreted_pointwise(name: str, source: str, device_str: str) -> SimpleNamespace:
    """Loads one of Inductor's elementwise kernels, without the decorator that would tune it."""
    source = re.sub(r"@triton_heuristics\.pointwise\(.*?(?=@triton\.jit)", "", source, flags=re.S)
    source = source.replace("triton_helpers.set_driver_to_gpu()", "")
    # Triton reads a kernel's source from its file.
    path = Path(tempfile.mkdtemp(dir=_kernel_folder().name)) / "kernel.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    kernel, block = getattr(module, name), 4096

    def run(*args: Any, stream: int) -> None:
        kernel[(-(-args[-1] // block),)](*args, XBLOCK=block)

    return SimpleNamespace(run=run)
