"""Single ops, in bf16, on weights that are larger than the cache."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.backend import Backend
from fxweld.bench.results import Ratio, Row
from fxweld.kernels.gpu.runtime import targets
from fxweld.measuring import timing
from fxweld.shapes import SMALL_M
from fxweld.weights.prepack import prepack

Forward = Callable[[Tensor], Tensor]

DTYPE = torch.bfloat16
# Inductor's fastest code. On a GPU, the timer captures the graph itself.
_BEST_MODE = {"cuda": "max-autotune-no-cudagraphs", "cpu": None}


class _Mlp(nn.Module):
    def __init__(self, hidden: int, intermediate: int, device: torch.device) -> None:
        super().__init__()
        self.gate, self.up = (_layer(intermediate, hidden, device) for _ in range(2))
        self.down = _layer(hidden, intermediate, device)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def _layer(out_features: int, in_features: int, device: torch.device) -> nn.Linear:
    return nn.Linear(in_features, out_features, bias=False, dtype=DTYPE, device=device)


def _compiled(module: nn.Module, **settings: Any) -> Forward:
    return torch.compile(lambda x: module(x), fullgraph=True, **settings)


def _packed(layer: nn.Linear, dynamic: bool) -> Forward:
    model = nn.Sequential(copy.copy(layer))  # the same weight, in a layer of its own
    prepack(model)
    return _compiled(model, backend=Backend(strict=True, measure=False), dynamic=dynamic)


def _on_our_kernels(module: nn.Module) -> Forward:
    """Runs our GEMV even where the tile table would fall back to cuBLAS."""
    compiled = _compiled(module, backend=Backend("eager", measure=False), dynamic=False)
    target = targets.target_of(next(module.parameters()).device)
    forced = target and replace(target, forces_gemv=True)

    def call(x: Tensor) -> Tensor:
        with mock.patch.object(targets, "target_of", return_value=forced):
            return compiled(x)

    return call


def _time(
    peers: dict[str, Forward], x: Tensor, rounds: int, **others: timing.Work
) -> dict[str, float]:
    calls = {name: functools.partial(peer, x) for name, peer in peers.items()}
    return timing.interleaved({**others, **calls}, rounds, x.device)


def _note(backend: Backend) -> str | None:
    (site,) = backend.reports[-1].sites
    if not site.fused:
        raise RuntimeError(f"the benchmark's own site did not fuse: {site}")
    return site.note


def head(device: torch.device) -> Iterator[Row]:
    return _head_on_gpu(device) if device.type == "cuda" else _head_on_cpu(device)


def _head_on_cpu(device: torch.device) -> Iterator[Row]:
    layer, backend = _layer(151936, 1024, device), Backend(strict=True, measure=False)
    # Every M above 1 runs in one compiled graph.
    peers: dict[str, Forward] = {
        "eager": layer,
        "fxweld": _compiled(layer, backend=backend, dynamic=True),
        "packed": _packed(layer, dynamic=True),
    }
    for rows in (*range(1, SMALL_M + 2), 512):
        x = torch.randn(rows, layer.in_features, dtype=DTYPE)
        ms = _time(peers, x, 41 if rows <= 4 else 9, floor=timing.reading([layer.weight]))
        ceiling = 1.1 if rows == 1 else 1.4 if rows <= 4 else None
        ratios = [
            Ratio("time / floor", ms["fxweld"] / ms["floor"], at_most=ceiling),
            Ratio("x eager", ms["eager"] / ms["fxweld"], at_least=1.25 if rows <= SMALL_M else 1),
            Ratio("packed gain", ms["fxweld"] / ms["packed"]),
        ]
        note = _note(backend) if rows > SMALL_M else None
        yield Row(f"151936 x 1024, M={rows}", ms, ratios, note=note)


def _head_on_gpu(device: torch.device) -> Iterator[Row]:
    layer, bandwidth = _layer(128256, 4096, device), timing.copy_bandwidth(device)
    for rows in (1, 4, 8, 16, 32):
        ms, note = _beside_inductor(layer, rows, layer.in_features, device)
        ratios = [
            Ratio("share of bandwidth", layer.weight.nbytes / bandwidth / ms["fxweld"], 0.9),
            Ratio("x library", ms["eager"] / ms["fxweld"], at_least=1),
            Ratio("packed gain", ms["fxweld"] / ms["packed"]),
        ]
        yield Row(f"128256 x 4096, M={rows}", ms, ratios, note=note)


def mlp(device: torch.device) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    bandwidth = timing.copy_bandwidth(device) if on_gpu else 0
    for name, hidden, intermediate in (("Llama-3 8B", 4096, 14336), ("Llama-3 1B", 2048, 8192)):
        module = _Mlp(hidden, intermediate, device)
        for rows in (1, 4, 16, 64):
            ms, note = _beside_inductor(module, rows, hidden, device)
            floor = (
                sum(p.nbytes for p in module.parameters()) / bandwidth if on_gpu else ms["floor"]
            )
            target = 1.1 if on_gpu and rows <= 16 else None
            ratios = [
                Ratio("share of bandwidth", floor / ms["fxweld"]),
                Ratio("x Inductor", ms["inductor"] / ms["fxweld"], at_least=target),
            ]
            yield Row(f"{name}, M={rows}", ms, ratios, note=note)


def _beside_inductor(
    module: nn.Module, rows: int, in_features: int, device: torch.device
) -> tuple[dict[str, float], str | None]:
    torch.compiler.reset()
    backend = Backend(strict=True, measure=False)
    peers: dict[str, Forward] = {
        "eager": module,
        "inductor": _compiled(module, mode=_BEST_MODE[device.type], dynamic=False),
        "fxweld": _compiled(module, backend=backend, dynamic=False),
    }
    x = torch.randn(rows, in_features, dtype=DTYPE, device=device)
    if isinstance(module, nn.Linear):
        peers["packed"] = _packed(module, dynamic=False)
    if device.type == "cuda":
        if rows <= SMALL_M:
            peers["our kernel"] = _on_our_kernels(module)
        return _time(peers, x, 50), _note(backend)
    floor = timing.reading(list(module.parameters()))
    return _time(peers, x, max(3, 20 // rows), floor=floor), _note(backend)
