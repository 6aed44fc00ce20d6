"""The C++ steps of the chunked ops. gpu/training/steps.py has those from `gate` on."""

import torch

from fxweld.torch_private import OpOverload

_LIBRARY = torch.library.Library("fxweld", "FRAGMENT")
_GATING = "str activation, float[]? gate_ramp, float[]? up_ramp, Tensor gate, Tensor up"
_LOGITS = "Tensor(a!) chunk, int first, Tensor target, int ignore_index, float scale, float? cap"


def _step(name: str, arguments: str) -> OpOverload:
    _LIBRARY.define(f"{name}_step({arguments}) -> ()")
    return getattr(torch.ops.fxweld, f"{name}_step").default


multiply = _step(
    "multiply", "Tensor a, Tensor b, Tensor? addend, Tensor(a!) workspace, Tensor(b!) out"
)
dequantize = _step(
    "dequantize",
    "Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, str encoding, int group, "
    "Tensor? bias, str? activations, Tensor(a!) out",
)
gate = _step("gate", f"{_GATING}, Tensor(a!) hidden")
gate_backward = _step(
    "gate_backward",
    f"{_GATING}, Tensor(a!) d_gate, Tensor(b!) d_up, Tensor(c!) hidden, bool flat_corners",
)
loss = _step("loss", f"{_LOGITS}, int vocabulary, Tensor(b!) statistics, Tensor(c!) losses")
loss_backward = _step("loss_backward", f"{_LOGITS}, Tensor statistics, Tensor grad")
