"""The levels of proof. Each takes an op's name, raises Mismatch, or says what it has shown."""

import contextlib

import torch

from fxweld.backend import Backend
from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.proof import cross_compile, generated_code, replay, simulation, torch_private, values
from fxweld.proof.device_graphs import InductorGraphs, UserGraphs
from fxweld.proof.op_db import OP_DB
from fxweld.proof.op_info import Sample
from fxweld.proof.simulated_graphs import SimulatedGraphs

DEVICE_REPLAYS = 10_000
# Targets of one vendor differ in their tiles alone, and these two have them all.
INTERPRETED_TARGETS = ("sm_90", "gfx950")
# There is a batch for each tile height, and one above the small-M threshold.
_INTERPRETED_BATCHES = (4, 17, 33)


def reference(name: str, device: torch.device) -> str:
    return values.check(OP_DB[name], device)


def replayed_on_cpu(name: str, replays: int = 200) -> str:
    """Replays the C++ kernels in simulated graphs."""
    model = OP_DB[name].model(96, 40, torch.bfloat16, simulation.CPU)
    cpu.load(cpu.QUANT)
    with OP_DB[name].splitting():
        return _stress(name, model, 96, "eager", SimulatedGraphs(), replays)


def replayed_on_gpu(name: str, by_inductor: bool, replays: int = DEVICE_REPLAYS) -> str:
    # K is large and N is small, so that K is split and the partial sums need their scratch.
    model = OP_DB[name].model(4096, 1008, torch.bfloat16, torch.device("cuda"))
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
    backend = Backend(inner, True, OP_DB[name].disable, measure=False)
    return torch.compile(model, backend=backend, mode=mode, dynamic=True, fullgraph=True)


def _stress(
    name: str,
    model: torch.nn.Module,
    width: int,
    inner: str,
    graphs: replay.Graphs[replay.G],
    replays: int,
    sizes: tuple[int, ...] = replay.BATCH_SIZES,
) -> str:
    torch.compiler.reset()
    replay.stress(model, _compiled(name, model, inner), width, graphs, replays, sizes)
    return f"{replays:,} replays"


# The rest run in `simulation.processes`; all but the last with `interpret=True`.


def interpreted(name: str, target: str, sample: Sample = list) -> str:
    with simulation.simulating(target):
        return values.check(OP_DB[name], simulation.CPU, sample)


def replayed_in_simulation(name: str, target: str, replays: int = 4) -> str:
    """Replays the Triton kernels in simulated graphs, for NVIDIA through Inductor's wrapper."""
    through_inductor = not TARGETS[target].is_amd
    with contextlib.ExitStack() as stack:
        stack.enter_context(simulation.simulating(target))
        stack.enter_context(OP_DB[name].splitting())
        if through_inductor:
            stack.enter_context(torch_private.generating_cuda_wrappers(TARGETS[target]))
        model = OP_DB[name].model(48, 16, torch.bfloat16, simulation.CPU)
        del model.layers[1 + through_inductor :]
        inner = "inductor" if through_inductor else "eager"
        return _stress(name, model, 48, inner, SimulatedGraphs(), replays, _INTERPRETED_BATCHES)


def wrapper_inspected(name: str) -> str:
    return generated_code.check(OP_DB[name])


def cross_compiled(name: str, target: str, sample: Sample = list) -> str:
    return cross_compile.check(OP_DB[name], target, sample)
