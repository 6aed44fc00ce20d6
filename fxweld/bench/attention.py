"""Attention, in bf16. Decode walks enough layers' caches to exceed the processor's."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxweld.backend import Backend
from fxweld.bench import memory
from fxweld.bench.results import Ratio, Row
from fxweld.measuring import timing
from fxweld.ops.attention import attention

DTYPE = torch.bfloat16
# Each model has (KV heads, query heads per KV head, head_dim).
_HEADS = {"SmolLM2-135M": (3, 3, 64), "Llama-3 8B": (8, 4, 128), "Qwen2.5 3B": (2, 8, 128)}
_CACHE_BYTES, _MOST_LAYERS = 1 << 27, 128
_CAP = 50.0

Layer = tuple[Tensor, ...]


def _layer(name: str, batch: int, tokens: int, keys: int, device: torch.device) -> Layer:
    kv_heads, group, head_dim = _HEADS[name]
    shapes = [(kv_heads * group, tokens), (kv_heads, keys), (kv_heads, keys)]
    return tuple(
        torch.randn(batch, *shape, head_dim, dtype=DTYPE, device=device) for shape in shapes
    )


def _grouped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def _folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """A group's heads pose as tokens, so that the stock kernel too reads K and V once."""
    return F.scaled_dot_product_attention(q.view(*k.shape[:2], -1, q.shape[3]), k, v, mask)


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.tanh(q @ k.mT * q.shape[3] ** -0.5 / _CAP) * _CAP + mask
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def _over(
    layers: list[Layer], function: Callable[..., Tensor], backend: Backend | str | None = None
) -> timing.Work:
    def run() -> list[Tensor]:
        return [function(*layer) for layer in layers]

    return torch.compile(run, backend=backend, dynamic=False, fullgraph=True) if backend else run


def _stock(layers: list[Layer], *functions: Callable[..., Tensor]) -> dict[str, timing.Work]:
    """Makes a peer of each function, on a GPU once for each fused SDPA backend that takes it."""
    if not layers[0][0].is_cuda:
        return {f"sdpa{f.__name__.replace('_', ' ')}": _over(layers, f) for f in functions}
    peers = {}
    backends = (
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
    )
    for function, backend in itertools.product(functions, backends):
        work = sdpa_kernel(backend)(_over(layers, function))
        try:
            work()
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
        else:
            peers[
                f"sdpa{function.__name__.replace('_', ' ')} {backend.name.split('_')[0].lower()}"
            ] = work
    return peers


def _best_stock(ms: dict[str, float]) -> float:
    return min(figure for peer, figure in ms.items() if peer.startswith("sdpa"))


def _time(peers: dict[str, timing.Work], layers: list[Layer], rounds: int) -> dict[str, float]:
    """Returns each peer's milliseconds per layer."""
    ms = timing.interleaved(peers, rounds, layers[0][0].device)
    torch.compiler.reset()
    return {peer: figure / len(layers) for peer, figure in ms.items()}


def decode(device: torch.device) -> Iterator[Row]:
    sizes = (8, (8_000, 32_000)) if device.type == "cuda" else (1, (1_000, 8_000, 32_000))
    return decode_at(device, list(_HEADS), *sizes)


def decode_at(
    device: torch.device, names: Sequence[str], batch: int, lengths: Sequence[int]
) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    bandwidth = timing.copy_bandwidth(device) if on_gpu else 0
    for name, keys in itertools.product(names, lengths):
        layers = [_layer(name, batch, 1, keys, device)]
        size = 2 * layers[0][1].nbytes
        count = 1 if on_gpu else min(-(-_CACHE_BYTES // size), _MOST_LAYERS)
        layers += [tuple(t.clone() for t in layers[0]) for _ in range(count - 1)]
        peers = _stock(layers, _grouped, _folded)
        peers["fxweld"] = _over(layers, _grouped, Backend(strict=True, measure=False))
        if not on_gpu:
            peers["direct call"] = _over(layers, attention)
            peers["floor"] = timing.reading([torch.ones(count * size // 8, dtype=torch.int64)])
        ms = _time(peers, layers, 21)
        floor = size / bandwidth if on_gpu else ms["floor"]
        ratios = [
            Ratio(
                "share of bandwidth",
                floor / ms["fxweld"],
                0.85 if on_gpu and keys == 8_000 else None,
            ),
            Ratio("x best SDPA", _best_stock(ms) / ms["fxweld"], at_least=1 if on_gpu else 1.5),
        ]
        yield Row(f"{name}, batch {batch}, {keys:,} keys", ms, ratios)


def static_cache(device: torch.device) -> Iterator[Row]:
    for name in _HEADS:
        peers = {}
        for slots in (128, 4096):
            mask = torch.arange(slots, device=device).view(1, 1, 1, -1) < 128
            layers = [(*_layer(name, 1, 1, slots, device), mask) for _ in range(30)]
            peers[f"{slots:,} slots"] = _over(layers, _grouped, Backend(strict=True, measure=False))
        ms = _time(peers | {"sdpa, 4,096 slots": _over(layers, _folded)}, layers, 51)
        target = None if device.type == "cuda" else 1.5
        ratio = Ratio("4,096 / 128", ms["4,096 slots"] / ms["128 slots"], at_most=target)
        yield Row(f"{name}, 128 keys", ms, [ratio])


def _additive_causal(tokens: int, device: torch.device) -> Tensor:
    lowest = torch.full((1, 1, tokens, tokens), torch.finfo(DTYPE).min, dtype=DTYPE, device=device)
    return lowest.triu(1)


def prefill(device: torch.device) -> Iterator[Row]:
    on_cpu = device.type == "cpu"
    for name, tokens in itertools.product(list(_HEADS)[:2], (128, 1024, 4096)):
        rounds = max(3, int(2000 / math.sqrt(tokens) / _HEADS[name][0]))
        layers, backend = (
            [_layer(name, 1, tokens, tokens, device)],
            Backend(strict=True, measure=False),
        )
        ms = _time(
            _stock(layers, _causal) | {"fxweld": _over(layers, _causal, backend)}, layers, rounds
        )
        ratio = Ratio("x stock", _best_stock(ms) / ms["fxweld"], at_least=1 if on_cpu else None)
        yield Row(f"{name}, {tokens:,} tokens", ms, [ratio], note=backend.reports[0].sites[0].note)

        layers = [(*layers[0], _additive_causal(tokens, device))]
        backends: dict[str, Backend | str] = {
            "inductor": "inductor",
            "fxweld": Backend(strict=True, measure=False),
        }
        ms = _time(
            {peer: _over(layers, _capped, b) for peer, b in backends.items()}, layers, rounds
        )
        ratio = Ratio("x stock", ms["inductor"] / ms["fxweld"], at_least=1.5 if on_cpu else None)
        yield Row(f"{name}, {tokens:,} tokens, soft cap", ms, [ratio])


def peak_memory(device: torch.device) -> Iterator[Row]:
    """Measures what a soft-capped call allocates, its result included."""
    figures = {}
    for tokens in (1024, 10_240):
        layers = [
            (*_layer("SmolLM2-135M", 1, tokens, tokens, device), _additive_causal(tokens, device))
        ]
        work = _over(layers, _capped, Backend(strict=True, measure=False))
        work()
        figures[f"{tokens:,} tokens"] = memory.allocated_by(work, device) / 2**20
    ratio = Ratio("growth", figures["10,240 tokens"] / figures["1,024 tokens"], at_most=10.5)
    yield Row("SmolLM2-135M, soft cap", figures, [ratio], unit="MiB")
