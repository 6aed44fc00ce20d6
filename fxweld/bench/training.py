"""Training, in bf16: one MLP, and whole steps that return only their loss."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxweld.backend import Backend
from fxweld.bench import decode, memory
from fxweld.bench.results import Ratio, Row
from fxweld.measuring import timing
from fxweld.proof.matmul_cases import Mlp

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BATCH, LENGTH = 4, 512
_MLPS = {"cpu": ("SmolLM2-135M",), "cuda": ("Llama-3 1B", "Llama-3 8B")}
_MODELS = {"cpu": "SmolLM2-135M", "cuda": "Llama-3 1B"}
_MIB = 2**20


def _peers(forward: Callable[..., Tensor]) -> dict[str, Callable[..., Tensor]]:
    backends: dict[str, Backend | str] = {
        "inductor": "inductor",
        "recomputing": Backend(strict=True),
        "keeping": Backend(strict=True, recompute=False),
    }
    compiled = {
        name: torch.compile(forward, backend=b, dynamic=False, fullgraph=True)
        for name, b in backends.items()
    }
    return {"eager": forward, **compiled}


def _with_liger(module: Mlp) -> dict[str, Callable[..., Tensor]]:
    """Adds Liger as a peer where it is installed. Its kernels are Triton's, so it needs a GPU."""
    if not (module.gate.weight.is_cuda and importlib.util.find_spec("liger_kernel")):
        return {}
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    gating = LigerSiLUMulFunction.apply
    return {"liger": lambda x: module.down(gating(module.gate(x), module.up(x)))}


def _step(
    forward: Callable[..., Tensor], x: Tensor, trained: Sequence[Tensor], seed: Tensor | None = None
) -> None:
    with torch.enable_grad():
        torch.autograd.grad(forward(x), trained, seed)


def _saved_sizes(forward: Callable[..., Tensor], x: Tensor) -> list[int]:
    """Counts the elements of each tensor that a call saves for backward."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.data_ptr()] = tensor.numel()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        forward(x)
    return list(saved.values())


def _time_ratios(ms: dict[str, float], most: tuple[float | None, ...]) -> list[Ratio]:
    best = min(ms["eager"], ms["inductor"])
    pairs = zip(("recomputing", "keeping"), most, strict=True)
    return [Ratio(f"{name} / best", ms[name] / best, at_most=bound) for name, bound in pairs]


def _peaks(steps: Mapping[str, timing.Work], device: torch.device) -> dict[str, float]:
    return {name: memory.allocated_by(step, device) / _MIB for name, step in steps.items()}


def mlp(device: torch.device, names: Sequence[str] = ()) -> Iterator[Row]:
    for name in names or _MLPS[device.type]:
        torch.compiler.reset()
        hidden, intermediate = decode.SHAPES[name][1:3]
        tokens = BATCH * LENGTH * (1 if device.type == "cpu" else 6)
        module = Mlp(hidden, intermediate, bias=False, dtype=torch.bfloat16, device=device)
        x, seed = torch.randn(2, tokens, hidden, dtype=torch.bfloat16, device=device).unbind()
        x = x.clone().requires_grad_()
        peers, work = _peers(module.forward) | _with_liger(module), f"{name}, {tokens:,} tokens"
        trained = [x, *module.parameters()]
        steps = {n: functools.partial(_step, f, x, trained, seed) for n, f in peers.items()}

        forwards = {n: functools.partial(torch.enable_grad()(f), x) for n, f in peers.items()}
        for part, calls in (("forward", forwards), ("forward and backward", steps)):
            ms = timing.wall_clock(calls, 21, device)
            rate = Ratio("tokens/s, recomputing", tokens / ms["recomputing"] * 1e3)
            yield Row(f"{work}: {part}", ms, [*_time_ratios(ms, (None, None)), rate])
        yield Row(f"{work}: peak", _peaks(steps, device), unit="MiB")
        saved = {
            n: float(_saved_sizes(f, x).count(tokens * intermediate)) for n, f in peers.items()
        }
        target = Ratio("saved, recomputing", saved["recomputing"], at_most=0)
        yield Row(f"{work}: saved", saved, [target], unit="tokens x intermediate tensors")


def steps(device: torch.device, name: str | None = None) -> Iterator[Row]:
    name = name or _MODELS[device.type]
    return _step_rows(name, decode.build(name, device).train(), 1.15)


def lora_steps(device: torch.device) -> Iterator[Row]:
    import peft

    name, config = _MODELS[device.type], peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(decode.build(name, device).train(), config)
    return _step_rows(f"{name}, LoRA", model, 1.25)


def _step_rows(name: str, model: "PreTrainedModel", most: float) -> Iterator[Row]:
    torch.compiler.reset()
    device, on_cpu = model.device, model.device.type == "cpu"
    ids = torch.randint(model.config.vocab_size, (BATCH, LENGTH), device=device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    peers = _peers(lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss)
    calls = {peer: functools.partial(_step, f, ids, trained) for peer, f in peers.items()}
    ms = timing.wall_clock(calls, 5, device)
    yield Row(f"{name}: step", ms, _time_ratios(ms, (most, 1) if on_cpu else (None, None)))
    peaks = _peaks(calls, device)
    share = Ratio("/ Inductor", peaks["recomputing"] / peaks["inductor"], at_most=0.5)
    yield Row(f"{name}: peak", peaks, [share], unit="MiB")
