"""The levels of proof. Each takes an op's name, raises Mismatch, or says what it has shown."""

import contextlib
from typing import Any

import torch

from fxweld.backend import Backend
from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.proof import cross_compile, generated_code, replay, simulation, torch_private, values
from fxweld.proof.device_graphs import InductorGraphs, UserGraphs
from fxweld.proof.simulated_graphs import SimulatedGraphs
from fxweld.proof.subject import Sample
from fxweld.proof.subjects import SUBJECTS

DEVICE_REPLAYS = 10_000
# Targets of one maker differ in their tiles alone, and these two have them all.
INTERPRETED_TARGETS = ("sm_90", "gfx950")
# One for each tile height, and one above the band.
_INTERPRETED_BATCHES = (4, 17, 33)


def reference(name: str, device: torch.device) -> str:
    return values.check(SUBJECTS[name], device)


def replayed_on_cpu(name: str, replays: int = 200) -> str:
    """The C++ kernels, in simulated graphs."""
    model = SUBJECTS[name].model(96, 40, torch.bfloat16, simulation.CPU)
    cpu.load()
    with SUBJECTS[name].splitting():
        return _stress(name, model, 96, "eager", SimulatedGraphs(), replays)


def replayed_on_gpu(name: str, by_inductor: bool, replays: int = DEVICE_REPLAYS) -> str:
    # Deep and narrow, so that K is split and the partial sums need their scratch.
    model = SUBJECTS[name].model(4096, 1008, torch.bfloat16, torch.device("cuda"))
    graphs: InductorGraphs | UserGraphs
    if by_inductor:
        graphs = InductorGraphs(_compiled(name, model, "inductor", mode="reduce-overhead"))
    else:
        graphs = UserGraphs()
    return _stress(name, model, 4096, "inductor", graphs, replays)


def _compiled(
    name: str, model: torch.nn.Module, inner: str, mode: str | None = None
) -> replay.Forward:
    """A replay and its reference both come from here, since other passes would round otherwise."""
    backend = Backend(inner, True, SUBJECTS[name].disable)
    return torch.compile(model, backend=backend, mode=mode, dynamic=True, fullgraph=True)


def _stress(
    name: str,
    model: torch.nn.Module,
    width: int,
    inner: str,
    graphs: Any,
    replays: int,
    sizes: tuple[int, ...] = replay.BATCH_SIZES,
) -> str:
    torch.compiler.reset()
    replay.stress(model, _compiled(name, model, inner), width, graphs, replays, sizes)
    return f"{replays:,} replays"


# The rest run in `simulation.processes`; all but the last with `interpret=True`.


def interpreted(name: str, target: str, sample: Sample = list) -> str:
    with simulation.simulating(target):
        return values.check(SUBJECTS[name], simulation.CPU, sample)


def replayed_in_simulation(name: str, target: str, replays: int = 4) -> str:
    """The Triton templates in simulated graphs. For NVIDIA, Inductor's wrapper launches them."""
    through_inductor = not TARGETS[target].is_amd
    with contextlib.ExitStack() as stack:
        stack.enter_context(simulation.simulating(target))
        stack.enter_context(SUBJECTS[name].splitting())
        if through_inductor:
            stack.enter_context(torch_private.generating_cuda_wrappers(TARGETS[target]))
        model = SUBJECTS[name].model(48, 16, torch.bfloat16, simulation.CPU)
        del model.layers[1 + through_inductor :]
        inner = "inductor" if through_inductor else "eager"
        return _stress(name, model, 48, inner, SimulatedGraphs(), replays, _INTERPRETED_BATCHES)


def wrapper_inspected(name: str) -> str:
    return generated_code.check(SUBJECTS[name])


def cross_compiled(name: str, target: str, sample: Sample = list) -> str:
    return cross_compile.check(SUBJECTS[name], target, sample)
