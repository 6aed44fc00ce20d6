"""Quantized weights, beside our own bf16 and torch's kernels."""

import copy
import functools
import math
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.backend import Backend
from fxweld.bench import decode, memory, timing
from fxweld.bench.results import Ratio, Row
from fxweld.formats import planes
from fxweld.ops import linear
from fxweld.weights.checkpoints.loading import load
from fxweld.weights.checkpoints.saving import save
from fxweld.weights.layers import QuantWeight, dequantized
from fxweld.weights.rounding import quantize
from fxweld.weights.traffic import bytes_a_token

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MODELS = {"cpu": "SmolLM2-360M", "cuda": "Llama-3 1B"}
_PASSAGES, _PASSAGE_TOKENS = 16, 256
_IN_GROUPS_OF_32 = "int4", {"group_size": 32}
# Each model is listed with the (scheme, settings) that it is quantized with.
TRAINED_MODELS: dict[str, tuple[tuple[str, dict[str, int]], ...]] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        ("int8", {}),
        ("fp8", {}),
        ("int4", {}),
        _IN_GROUPS_OF_32,
    ),
    "HuggingFaceTB/SmolLM2-360M-Instruct": (_IN_GROUPS_OF_32,),
}
_MIB = 2**20


def _name(scheme: str, activations: str | None) -> str:
    return f"{scheme}, {activations} activations" if activations else scheme


def _quantized(model: Any, scheme: str, activations: str | None, **settings: Any) -> Any:
    model = copy.deepcopy(model)
    quantize(model, scheme, activations=activations, **settings)
    return model


def matmul(device: torch.device) -> Iterator[Row]:
    return _matmul_on_gpu(device) if device.type == "cuda" else _matmul_on_cpu()


def _torch_kernels(int4: QuantWeight, int8: QuantWeight) -> dict[str, Callable[[Tensor], Tensor]]:
    """Runs torch's kernels on our codes. Its int8 one has a scale per channel, so less work."""
    aten = torch.ops.aten
    packed = aten._convert_weight_to_int4pack_for_cpu(planes.unpack(int4.codes).int(), 1)
    assert int4.zeros is not None
    offsets = (8 - int4.zeros.to(int4.dtype)) * int4.scales
    tables = torch.stack((int4.scales.t(), offsets.t()), -1).contiguous()
    signed, scales = (int8.codes ^ 128).view(torch.int8), int8.scales[:, 0].contiguous()
    return {
        "torch int4": lambda x: aten._weight_int4pack_mm_for_cpu(x, packed, int4.group, tables),
        "torch int8": lambda x: aten._weight_int8pack_mm(x, signed, scales),
    }


def _dequantizing(weight: QuantWeight) -> Callable[[Tensor], Tensor]:
    """Compiles "dequantize, then multiply" in plain torch, with stock Inductor."""
    return torch.compile(lambda x: F.linear(x, weight.dequantize()), dynamic=False)


def _matmul_on_cpu() -> Iterator[Row]:
    dense = nn.Linear(1024, 151936, bias=False, dtype=torch.bfloat16)
    forms = ("int4", "int8"), ("int4", None), ("int8", "int8"), ("int8", None), ("fp8", None)
    ours = {_name(*form): _quantized(dense, *form) for form in forms}
    others = _torch_kernels(ours["int4"].weight, ours["int8"].weight)
    others["our bf16"] = functools.partial(linear.linear, weight=dense.weight)
    floors = {f"floor {n}": timing.reading([layer.weight.codes]) for n, layer in ours.items()}
    for rows in (1, 8, 32):
        x = torch.randn(rows, dense.in_features, dtype=torch.bfloat16)
        calls = {name: functools.partial(peer, x) for name, peer in (ours | others).items()}
        ms = timing.interleaved({**calls, **floors}, 41 if rows == 1 else 7, x.device)
        for name in ours:
            held = (rows, name) == (1, _name(*forms[0]))
            best = min(ms["torch int4"], ms["torch int8"])
            ratios = [
                Ratio("x our bf16", ms["our bf16"] / ms[name], at_least=2.8 if held else None),
                Ratio("x torch's best", best / ms[name], at_least=1 if held else None),
            ]
            figures = {"floor": ms[f"floor {name}"], "fxweld": ms[name]} | {
                n: ms[n] for n in others
            }
            yield Row(f"151936 x 1024, M={rows}, {name}", figures, ratios)
    yield from _above_small_m(ours["int4"], "151936 x 1024")


def _above_small_m(layer: Any, shape: str) -> Iterator[Row]:
    peers = {"fxweld": layer, "dequantize, multiply": _dequantizing(layer.weight)}
    for rows in (64, 512):
        x = layer.weight.scales.new_empty(rows, layer.in_features).normal_()
        ms = timing.interleaved({n: functools.partial(p, x) for n, p in peers.items()}, 7, x.device)
        ratio = Ratio("x dequantizing", ms["dequantize, multiply"] / ms["fxweld"], at_least=1)
        yield Row(f"{shape}, M={rows}, int4", ms, [ratio], note="ATen fallback")


def _matmul_on_gpu(device: torch.device) -> Iterator[Row]:
    dense = nn.Linear(8192, 8192, bias=False, dtype=torch.float16, device=device)
    forms = ("int4", None), ("int4", "int8"), ("int8", None), ("fp8", None), ("fp8", "fp8")
    ours = {_name(*form): _quantized(dense, *form) for form in forms}
    for rows in (1, 4, 16, 32):
        x = torch.randn(rows, dense.in_features, dtype=torch.float16, device=device)
        calls = {name: functools.partial(peer, x) for name, peer in {"": dense, **ours}.items()}
        ms = timing.interleaved(calls, 50, device)
        for name in ours:
            target = 2.2 if name == "int4" and rows <= 16 else None
            ratio = Ratio("x library", ms[""] / ms[name], at_least=target)
            figures = {"library, fp16": ms[""], "fxweld": ms[name]}
            yield Row(f"8192 x 8192, M={rows}, {name}", figures, [ratio])
    yield from _above_small_m(ours["int4"], "8192 x 8192")


def steps(device: torch.device) -> Iterator[Row]:
    name, on_cpu = _MODELS[device.type], device.type == "cpu"
    models = {"our bf16": decode.build(name, device)}
    for activations in ("int8", None) if on_cpu else (None,):
        models[_name("int4", activations)] = _quantized(models["our bf16"], "int4", activations)
    peers = {
        peer: decode.stepper(model, decode.compiled(model, Backend(strict=True)), batch=1)
        for peer, model in models.items()
    }
    ms = timing.wall_clock(peers, decode.TIMED_STEPS, device)
    for index, peer in enumerate(list(models)[1:]):
        target = 1.8 if on_cpu and index == 0 else None
        ratios = [
            Ratio("x our bf16", ms["our bf16"] / ms[peer], at_least=target),
            Ratio("GB/s", bytes_a_token(models[peer]) / ms[peer] / 1e6),
        ]
        yield Row(f"{name}, {peer}", {"our bf16": ms["our bf16"], "fxweld": ms[peer]}, ratios)


def _loaded(folder: str, warm_up: str) -> tuple[float, ...]:
    """Returns, in MiB, the quantized layers' size, their size in bf16, and loading's peak."""
    load(warm_up)  # pays for the imports
    before = memory.peak_resident()
    weights = [each for each in load(folder).modules() if isinstance(each, QuantWeight)]
    held = sum(part.nbytes for weight in weights for part in weight.buffers())
    dense = sum(2 * math.prod(weight.shape) for weight in weights)
    return held / _MIB, dense / _MIB, memory.peak_resident() - before


def footprint(device: torch.device) -> Iterator[Row]:
    name = _MODELS["cpu"]
    model = decode.build(name, torch.device("cpu"))
    quantize(model, "int4")
    with tempfile.TemporaryDirectory() as work:
        save(model, f"{work}/model")
        config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.vocab_size = 1, 256
        save(_quantized(type(model)(config), "int4", None), f"{work}/small")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            loading = fresh_process.submit(_loaded, f"{work}/model", f"{work}/small")
            held, dense, peak = loading.result()
    for work, own, most in (("quantized layers", held, 0.33), ("peak while loading", peak, 1)):
        ratio = Ratio("/ bf16", own / dense, at_most=most)
        yield Row(f"{name}: {work}", {"bf16": dense, "int4": own}, [ratio], unit="MiB")


def _perplexity(model: "PreTrainedModel", passages: Tensor) -> float:
    """Feeds 32 tokens a call, so that every matmul runs as it does in decoding."""
    from transformers import DynamicCache

    total = 0.0
    for ids in passages:
        cache = {decode.cache_keyword(model): DynamicCache(config=model.config)}
        logits = torch.cat([model(part[None], **cache).logits[0] for part in ids.split(32)])
        total += F.cross_entropy(logits[:-1].float(), ids[1:]).item()
    return math.exp(total / len(passages))


def quality(device: torch.device) -> Iterator[Row]:
    for name in TRAINED_MODELS:
        yield from _quality_of(name, device)


def _quality_of(name: str, device: torch.device) -> Iterator[Row]:
    """Measures perplexity on Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    dense = load(name, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = (" ".join(topics[topic].split()) for topic in sorted(topics))
    encoded = (
        tokenizer(text, truncation=True, max_length=_PASSAGE_TOKENS).input_ids for text in texts
    )
    whole = [ids for ids in encoded if len(ids) == _PASSAGE_TOKENS]
    passages = torch.tensor(whole[:_PASSAGES], device=device)
    in_bf16 = _perplexity(dense, passages)
    for scheme, settings in TRAINED_MODELS[name]:
        unpacked = _perplexity(dequantized(_quantized(dense, scheme, None, **settings)), passages)
        for activations in (None, "int8") if scheme != "fp8" else (None,):
            own = _perplexity(_quantized(dense, scheme, activations, **settings), passages)
            most = 1 if scheme == "int8" else None
            ratios = [
                Ratio("% over dequantized", 100 * (own / unpacked - 1), at_most=1),
                Ratio("% over bf16", 100 * (own / in_bf16 - 1), at_most=most),
            ]
            work = ", ".join(
                [
                    name.split("/")[1],
                    _name(scheme, activations),
                    *(f"{k}={v}" for k, v in settings.items()),
                ]
            )
            figures = {"bf16": in_bf16, "dequantized": unpacked, "fxweld": own}
            yield Row(work, figures, ratios, "perplexity")
