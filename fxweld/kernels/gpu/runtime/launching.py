"""What every launch shares. No launch allocates, synchronises, tunes or keeps state."""

from torch import Tensor

from fxweld.kernels.gpu.runtime.targets import Target


def strided(tensor: Tensor | None) -> tuple[Tensor | int, ...] | None:
    """Returns a tensor as the templates take it: itself, then a stride for each axis."""
    return None if tensor is None else (tensor, *tensor.stride())


def compiler_options(target: Target, registers: int = 255) -> dict[str, int]:
    """Left to itself, ptxas spills to reach an occupancy that shared memory rules out anyway."""
    return {} if target.is_amd else {"maxnreg": registers}
