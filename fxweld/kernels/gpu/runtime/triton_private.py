"""Every private Triton name that a launch uses. All hold for Triton 3.6 to 3.8."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


def launcher_of(kernel: "CompiledKernel") -> tuple[Callable[..., None], tuple[object, ...]]:
    """Its launcher, which takes a grid's three sizes, a stream, these, and every argument."""
    return kernel.run, (kernel.function, kernel.packed_metadata, None, None, None)


def stream_getter() -> Callable[[], int]:
    """Returns what gives the current stream, on the device that is current now."""
    from triton.runtime import driver

    return functools.partial(driver.active.get_current_stream, driver.active.get_current_device())
