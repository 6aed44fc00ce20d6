"""Quantized weights, beside our own bf16 and torch's kernels."""

import copy
import functools
import math
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.backend import Backend
from fxweld.bench import decode, memory
from fxweld.bench.results import Ratio, Row
from fxweld.formats import planes
from fxweld.measuring import timing
from fxweld.ops import linear
from fxweld.weights.checkpoints.loading import load
from fxweld.weights.checkpoints.saving import save
from fxweld.weights.layers import QuantWeight
from fxweld.weights.rounding import quantize
from fxweld.weights.traffic import bytes_a_token

_MODELS = {"cpu": "SmolLM2-360M", "cuda": "Llama-3 1B"}
_MIB = 2**20


def _name(scheme: str, activations: str | None) -> str:
    return f"{scheme}, {activations} activations" if activations else scheme


def _quantized(model: Any, scheme: str, activations: str | None, **settings: Any) -> Any:
    model = copy.deepcopy(model)
    quantize(model, scheme, activations=activations, **settings)
    return model


def matmul(device: torch.device) -> Iterator[Row]:
    return _matmul_on_gpu(device) if device.type == "cuda" else _matmul_on_cpu()


def _torch_int4(int4: QuantWeight) -> Callable[[Tensor], Tensor]:
    """Runs torch's kernel on our codes. On a GPU it takes only bf16."""
    aten, codes = torch.ops.aten, planes.unpack(int4.codes)
    assert int4.zeros is not None
    offsets = (8 - int4.zeros.to(int4.dtype)) * int4.scales
    tables = torch.stack((int4.scales.t(), offsets.t()), -1).contiguous()
    if codes.is_cuda:
        packed = aten._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        return lambda x: aten._weight_int4pack_mm(x, packed, int4.group, tables)
    packed = aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    return lambda x: aten._weight_int4pack_mm_for_cpu(x, packed, int4.group, tables)


def _torch_kernels(int4: QuantWeight, int8: QuantWeight) -> dict[str, Callable[[Tensor], Tensor]]:
    """torch's int8 kernel has a scale per channel, and so less work."""
    signed, scales = (int8.codes ^ 128).view(torch.int8), int8.scales[:, 0].contiguous()
    return {
        "torch int4": _torch_int4(int4),
        "torch int8": lambda x: torch.ops.aten._weight_int8pack_mm(x, signed, scales),
    }


def int4_beside_torch(device: torch.device, size: int = 8192) -> Iterator[Row]:
    dense = nn.Linear(size, size, bias=False, dtype=torch.bfloat16, device=device)
    ours = _quantized(dense, "int4", None)
    peers = {"library": dense, "torch int4": _torch_int4(ours.weight), "fxweld": ours}
    for rows in (1, 4, 16, 32, 128, 1024):
        x = torch.randn(rows, size, dtype=torch.bfloat16, device=device)
        ms = timing.interleaved({n: functools.partial(p, x) for n, p in peers.items()}, 20, device)
        target = 3 if device.type == "cuda" and rows <= 16 else None
        ratios = [
            Ratio("x library", ms["library"] / ms["fxweld"], at_least=target),
            Ratio("x torch int4", ms["torch int4"] / ms["fxweld"]),
        ]
        yield Row(f"{size} x {size}, M={rows}", ms, ratios)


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
    for rows, ahead in ((1, 2.8), (3, 2.8), (8, 2.0), (24, 1.5)):
        x = torch.randn(rows, dense.in_features, dtype=torch.bfloat16)
        calls = {name: functools.partial(peer, x) for name, peer in (ours | others).items()}
        ms = timing.interleaved({**calls, **floors}, 41 if rows == 1 else 7, x.device)
        for name in ours:
            held = name == _name(*forms[0])
            best = min(ms["torch int4"], ms["torch int8"])
            ratios = [
                Ratio("x our bf16", ms["our bf16"] / ms[name], at_least=ahead if held else None),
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
        yield Row(f"{shape}, M={rows}, int4", ms, [ratio])


def _matmul_on_gpu(device: torch.device) -> Iterator[Row]:
    dense = nn.Linear(8192, 8192, bias=False, dtype=torch.float16, device=device)
    forms = ("int4", None), ("int4", "int8"), ("int8", None), ("fp8", None), ("fp8", "fp8")
    ours = {_name(*form): _quantized(dense, *form) for form in forms}
    for rows in (1, 4, 16, 32):
        x = torch.randn(rows, dense.in_features, dtype=torch.float16, device=device)
        calls = {name: functools.partial(peer, x) for name, peer in {"": dense, **ours}.items()}
        ms = timing.interleaved(calls, 50, device)
        for name in ours:
            target = 3 if name == "int4" and rows <= 16 else None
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
