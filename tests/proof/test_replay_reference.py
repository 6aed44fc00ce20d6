"""On a GPU, a replay must be bit-equal to its reference, so both need the same graph."""

import pytest
import torch

from fxweld.backend import Backend
from fxweld.proof import device_graphs, levels, replay, simulation
from fxweld.proof.op_info import OpInfo


# The first leaves its residual to Inductor, and the second takes it as an epilogue.
@pytest.mark.parametrize("name", ["linear", "linear_fused"])
def test_reduce_overhead_and_its_reference_run_the_same_passes(monkeypatch, name):
    build, graphs = OpInfo.model, {}

    def small_model(info, width, inner, dtype, device):
        return build(info, 32, 16, dtype, simulation.CPU)

    def record(backend, module, inputs, mode, options):
        graphs[mode] = backend.inner, module.code
        return lambda *args: (torch.empty(4, 32),)

    def call_both(model, forward, width, captured, *rest):
        for each in (forward, captured.compiled):
            each(torch.zeros(4, 32, dtype=torch.bfloat16))

    monkeypatch.setattr(OpInfo, "model", small_model)
    monkeypatch.setattr(Backend, "_compile", record)
    monkeypatch.setattr(replay, "stress", call_both)
    monkeypatch.setattr(device_graphs._OnDevice, "__init__", lambda self: None)
    with torch.no_grad(), simulation.simulating("sm_90"):
        levels.replayed_on_gpu(name, by_inductor=True)
    assert f"fxweld.{name}.default" in graphs[None][1]
    assert graphs["reduce-overhead"] == graphs[None]
