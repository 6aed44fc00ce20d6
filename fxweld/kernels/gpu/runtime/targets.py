"""The GPU architectures that the templates are built for."""

import functools
from dataclasses import dataclass

import torch

_KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    shared_memory: int  # bytes that one program may use
    processors: int  # SMs, CUs, or RDNA's pairs of CUs; sets how finely work is split
    warp_size: int = 32
    has_flash_attention: bool = True  # whether torch's SDPA has a fused kernel there
    forces_gemv: bool = False  # no shape with a small M falls back, whatever the table says
    invariant: bool = False  # every row count takes one tile, and none falls back to cuBLAS
    card: str = ""  # a real one's name

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def is_cdna(self) -> bool:
        """It multiplies with MFMA, and a wave has 64 lanes of 512 registers."""
        return self.is_amd and self.warp_size == 64

    @property
    def is_rdna(self) -> bool:
        """It multiplies with WMMA, and a wave has 32 lanes of 256 registers."""
        return self.is_amd and self.warp_size == 32

    @property
    def architecture(self) -> str:
        """The name of the listed target whose instructions it shares, or else its own."""
        relatives = (listed for start, listed in _RELATIVES.items() if self.name.startswith(start))
        return next(relatives, self.name)

    def has_matrix_cores(self, dtype: torch.dtype) -> bool:
        """Whether Triton multiplies this type on them. In fp32 that means IEEE, not TF32."""
        if self.name.startswith(("sm_7", "gfx10")):
            return False
        return self.is_cdna or dtype != torch.float32


# These are cross-compiled, with the limits of a typical card. A real card is asked for its own.
TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", 64 * _KIB, 40, has_flash_attention=False),
        Target("sm_80", 163 * _KIB, 108),
        Target("sm_86", 99 * _KIB, 82),
        Target("sm_89", 99 * _KIB, 128),
        Target("sm_90", 227 * _KIB, 132),
        Target("sm_100", 227 * _KIB, 148),
        Target("sm_120", 99 * _KIB, 170),
        Target("gfx942", 64 * _KIB, 304, warp_size=64),
        Target("gfx950", 160 * _KIB, 256, warp_size=64),
        Target("gfx1100", 64 * _KIB, 48),
        Target("gfx1201", 64 * _KIB, 32),
    )
}
# An unlisted GPU goes by its prefix: sm_103 is built like sm_100, and gfx1151 like gfx1100.
_RELATIVES = {
    "sm_7": "sm_75",
    "sm_10": "sm_100",
    "sm_12": "sm_120",
    "gfx11": "gfx1100",
    "gfx120": "gfx1201",
}


def target_of(device: torch.device) -> Target | None:
    """Returns the target whose templates serve this device, or None for the CPU."""
    return _installed(device.index) if device.type == "cuda" else None


@functools.cache
def _installed(index: int | None) -> Target:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        name = properties.gcnArchName.split(":")[0]
        shared_memory = properties.shared_memory_per_block
    else:
        name = f"sm_{properties.major}{properties.minor}"
        # Triton opts in to more than the 48 KiB that a block has by default.
        shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    limits = shared_memory, properties.multi_processor_count, properties.warp_size
    return Target(
        name, *limits, has_flash_attention=not name.startswith("sm_7"), card=properties.name
    )
