"""Decode steps at real shapes: their results under replay, their times, and their kernels."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from fxweld.backend import Backend
from fxweld.bench import decode
from fxweld.bench.results import Ratio, Row
from fxweld.engine import api
from fxweld.formats import FORMATS
from fxweld.formats.quantized import group_for
from fxweld.kernels.gpu.runtime import graphs
from fxweld.measuring import timing
from fxweld.operands import Quantized
from fxweld.proof.accuracy import expect, expect_close
from fxweld.proof.simulated_graphs import SimulatedCapturer
from fxweld.weights import layers
from fxweld.weights.rounding import DEFAULT_GROUP, quantize
from fxweld.weights.traffic import bytes_a_token

if TYPE_CHECKING:
    from transformers import PreTrainedModel, StaticCache

REPLAYS, CHECKED_SLOTS = 200, 1000
_ROUNDS, _PROFILED_STEPS, _MOST_KERNELS = 100, 4, 12


def _cache(model: "PreTrainedModel", batch: int, slots: int) -> "StaticCache":
    from transformers import StaticCache

    config, cache = model.config, StaticCache(model.config, max_cache_len=slots)
    cache.early_initialization(
        batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device
    )
    return cache


def _on_our_kernels(model: "PreTrainedModel") -> "decode.Forward":
    backend = Backend("eager", strict=True, measure=False)
    return torch.compile(model, backend=backend, dynamic=False, fullgraph=True)


def hollow(name: str, batch: int, in_int4: bool, slots: int) -> timing.Work:
    """A step of one layer, whose weights take address space and no memory. It is for building."""
    model = decode.build(name, torch.device("meta"), num_hidden_layers=1).to_empty(device="cpu")
    weights = {}
    for layer in model.modules() if in_int4 else ():
        if isinstance(layer, nn.Linear):
            (n, k), dtype = layer.weight.shape, layer.weight.dtype
            row = FORMATS["uint4"].pack(torch.zeros(1, k, dtype=dtype), group_for(k, DEFAULT_GROUP))
            parts = [t.new_empty(n, t.shape[1]) if isinstance(t, torch.Tensor) else t for t in row]
            weights[layer] = layers.QuantWeight(Quantized._make(parts), k, dtype)
    layers.install(model, weights, None)
    cache = {decode.cache_keyword(model): _cache(model, batch, slots)}
    torch.compiler.reset()
    forward, token = _on_our_kernels(model), torch.zeros(batch, 1, dtype=torch.long)
    return lambda: forward(token, **cache)


def results(device: torch.device, name: str, batches: tuple[int, ...]) -> Iterator[Row]:
    """One layer and the head. Each replay must be bit-equal to a call with a cache of its own."""
    model = decode.build(name, device, num_hidden_layers=1)
    for kind in ("bf16", "int4"):
        if kind == "int4":
            quantize(model, kind, activations=None)
        for batch in batches:
            torch.compiler.reset()
            error = _replayed(model, batch)
            yield Row(
                f"{name}, {kind}, batch {batch}",
                error,
                unit="largest error",
                note=f"{REPLAYS} replays agree",
            )


def _replayed(model: "PreTrainedModel", batch: int) -> dict[str, float]:
    device, keyword, forward = model.device, decode.cache_keyword(model), _on_our_kernels(model)
    models = model, model, layers.dequantized(model), layers.dequantized(model, torch.float32)
    caches = [{keyword: _cache(each, batch, CHECKED_SLOTS)} for each in models]
    prompt = torch.randint(model.config.vocab_size, (batch, CHECKED_SLOTS - REPLAYS), device=device)
    token = prompt[:, :1].clone()
    capturer = graphs.Capturer(device) if device.type == "cuda" else SimulatedCapturer(device)
    capturer.warm_up(lambda: forward(token, **caches[0]))
    replay, replayed = capturer.capture(lambda: forward(token, **caches[0]).logits)
    assert isinstance(replayed, torch.Tensor)
    caches[0][keyword].reset()
    for each, cache in zip(models, caches, strict=True):
        each(prompt, **cache, logits_to_keep=1)
    eager, oracle = (m(token, **c).logits for m, c in zip(models[2:], caches[2:], strict=True))
    own = first = forward(token, **caches[1]).logits
    for step in range(REPLAYS):
        own = forward(token.random_(model.config.vocab_size), **caches[1]).logits if step else own
        replay()
        expect(torch.equal(replayed, own), f"replay {step} differs from the uncaptured call")
    expect_close(first, eager, oracle)
    return {n: float((t - oracle).abs().max()) for n, t in (("eager", eager), ("fxweld", first))}


def times(device: torch.device, name: str, slots: int, is_thorough: bool) -> Iterator[Row]:
    """A thorough stage adds the peers that are slow to compile."""
    model, on_gpu = decode.build(name, device, max_position_embeddings=slots), device.type == "cuda"
    # The copy shares the weights.
    own = api.compile(copy.deepcopy(model, {id(p): p for p in model.parameters()}))
    stock: dict[str, decode.Forward] = {"eager": model}
    # These two need no long compile, so a stage that is cut short still leaves their row.
    yield _row(name, slots, model, stock, {"fxweld": own})[0]
    stock["inductor"] = decode.compiled(model, "inductor")
    ours = {"fxweld": own, "fxweld backend": decode.compiled(model, Backend(strict=True))}
    if is_thorough and on_gpu:
        stock["max-autotune"] = decode.compiled(model, "inductor", "max-autotune")
        ours["fxweld backend, uncaptured"] = decode.compiled(model, Backend(strict=True), "default")
    row, peers = _row(name, slots, model, stock, ours)
    yield row
    for peer in ("fxweld", "inductor"):
        for kernel, own_ms in _by_kernel(peers[peer], device).most_common(_MOST_KERNELS):
            yield Row(f"{peer}: {kernel[:80]}", {"a step": own_ms}, unit="ms in a profile")


def _row(
    name: str,
    slots: int,
    model: "PreTrainedModel",
    stock: Mapping[str, "decode.Forward"],
    ours: Mapping[str, "decode.Forward"],
) -> tuple[Row, dict[str, timing.Work]]:
    config, device, on_gpu = model.config, model.device, model.device.type == "cuda"
    forwards = {**stock, **ours}
    peers = {
        n: decode.stepper(model, f, 1, slots, grows=n == "fxweld") for n, f in forwards.items()
    }
    cached = 4 * slots * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    size = bytes_a_token(model) + cached
    floor = {} if on_gpu else {"floor": timing.reading([torch.ones(size // 8, dtype=torch.int64)])}
    ms = timing.wall_clock(peers | floor, _ROUNDS, device)
    if on_gpu:
        ms["floor"] = size / timing.copy_bandwidth(device)
    best, share = min(map(ms.__getitem__, stock)), decode.H100_SHARES.get(name) if on_gpu else None
    ratios = [Ratio("share of bandwidth", ms["floor"] / ms["fxweld"], at_least=share)]
    ratios += [Ratio(f"{n} x best peer", best / ms[n], at_least=1) for n in list(ours)[:2]]
    return Row(f"{name}, {slots:,} slots", ms, ratios), peers


def _by_kernel(step: timing.Work, device: torch.device) -> Counter[str]:
    activity = (
        torch.profiler.ProfilerActivity.CUDA
        if device.type == "cuda"
        else torch.profiler.ProfilerActivity.CPU
    )
    with torch.profiler.profile(activities=[activity]) as profile:
        timing.wall_clock({"step": step}, _PROFILED_STEPS - 1, device)
    field = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    return Counter(
        {e.key: getattr(e, field) / 1e3 / _PROFILED_STEPS for e in profile.key_averages()}
    )
