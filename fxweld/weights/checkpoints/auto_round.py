"""auto-round's own format: GPTQ's or AWQ's tensors, under settings of its own."""

import re

from fxweld.weights.checkpoints.awq import Awq
from fxweld.weights.checkpoints.gptq import Gptq
from fxweld.weights.checkpoints.settings import Merged, Settings

# The layout that each packing has.
_LAYOUTS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "gemm"),
}


def reader(settings: Merged) -> Gptq | Awq:
    settings.get("data_type", ("int",), None)
    # Older files name their packing as a backend.
    key = "packing_format" if "packing_format" in settings.values else "backend"
    packing = settings.get(key, _LAYOUTS, "auto")
    if packing == "auto_round" and settings.get("act_bits", int, 16) <= 8:
        settings.fail("act_bits", "is 8 or less, and this packing then has another layout")
    # A layer's settings are under its whole name, or else under a pattern for a part of it.
    own = settings.get("extra_config", dict, {})
    dynamic = {f"{re.escape(name)}$": each for name, each in own.items()}
    dynamic |= {
        f".*(?:{settings.pattern('extra_config', name).pattern})": each
        for name, each in own.items()
    }
    first = settings.sources[0]
    implied = Settings({"format": _LAYOUTS[packing], "dynamic": dynamic}, first.file, first.path)
    merged = Merged([implied, *settings.sources])
    return Awq(merged) if _LAYOUTS[packing] == "gemm" else Gptq(merged)
