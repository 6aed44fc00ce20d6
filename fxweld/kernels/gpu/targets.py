"""The GPU architectures that the templates are built for."""

import functools
from dataclasses import dataclass

import torch

_KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    shared_memory: int  # bytes that one program may use
    processors: int  # SMs or CUs of a typical card; sets how finely work is split
    invariant: bool = False  # every row count takes one tile, and none goes to the library

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")


TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", 64 * _KIB, 40),
        Target("sm_80", 163 * _KIB, 108),
        Target("sm_89", 99 * _KIB, 128),
        Target("sm_90", 227 * _KIB, 132),
        Target("sm_100", 227 * _KIB, 148),
        Target("gfx942", 64 * _KIB, 304),
        Target("gfx950", 160 * _KIB, 256),
    )
}

# Set in a process that runs the templates on CPU tensors, under Triton's interpreter.
simulated: Target | None = None


def target_of(device: torch.device) -> Target | None:
    """The target whose templates serve this device; None for the CPU."""
    if simulated is not None or device.type != "cuda":
        return simulated
    return _installed(device.index)


@functools.cache
def _installed(index: int | None) -> Target:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        name = properties.gcnArchName.split(":")[0]
    else:
        name = f"sm_{properties.major}{properties.minor}"
    # Every GPU that Triton supports has 64 KiB.
    return TARGETS.get(name) or Target(name, 64 * _KIB, properties.multi_processor_count)
