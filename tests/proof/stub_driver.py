"""Lets Triton's real launcher run with no GPU, over a driver that computes nothing.

That shows faults of compiling and launching, the grids and arguments, and the host's cost.
"""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from fxweld.proof import simulation
from fxweld.proof.op_info import replanning

_CALLBACK = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p)
)
_files_by_function = {}


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    parameters: tuple[int, ...]  # the bits of each
    files: dict[str, Path]  # what Triton compiled, by suffix


@functools.cache
def _library():
    from triton import knobs
    from triton.backends.nvidia import driver

    folder = tempfile.TemporaryDirectory()
    path, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    flags = "-shared", "-fPIC", f"-Wl,-soname,{path.name}", f"-I{driver.include_dirs[0]}"
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name

    def note(module, function, name, files, digest):
        _files_by_function[function] = name, {Path(f).suffix: Path(f) for f in files.values()}

    knobs.runtime.kernel_load_end_hook.add(note)
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL), folder


@contextlib.contextmanager
def running():
    """Ops on CPU tensors take an H100's route, as far as the driver. Triton must not interpret."""
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import driver

    _library()
    stub = CudaDriver()
    stub.get_current_device, stub.get_current_stream = lambda: 0, lambda device: 0
    stub.get_device_capability = lambda device: (9, 0)
    with replanning(simulation.simulating("sm_90"), mock.patch.object(driver, "_active", stub)):
        yield


@contextlib.contextmanager
def launches():
    """Lists the launches that reach the driver."""
    found = []

    def note(function, config, parameters):
        name, files = _files_by_function[function]
        formals = re.search(r"\.entry \w+\((.*?)\)", files[".ptx"].read_text(), re.S)[1]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", formals)]
        bits = (ctypes.string_at(parameters[i], size) for i, size in enumerate(sizes))
        own = tuple(int.from_bytes(each, "little") for each in bits)
        found.append(Launch(name, tuple(config[:3]), own, files))

    hook, callback = ctypes.c_void_p.in_dll(_library()[0], "on_launch"), _CALLBACK(note)
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield found
    finally:
        hook.value = None
