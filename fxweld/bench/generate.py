"""`model.generate` on a CPU, as users call it, beside llama.cpp where that is installed."""

import collections
import contextlib
import copy
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fxweld import torch_private
from fxweld.backend import Backend
from fxweld.bench import decode, llama_cpp, peer_files
from fxweld.bench.decode import NEW_TOKENS, PROMPT_TOKENS
from fxweld.bench.results import Ratio, Row
from fxweld.engine import api
from fxweld.measuring import timing
from fxweld.weights.checkpoints.loading import load
from fxweld.weights.rounding import quantize
from fxweld.weights.traffic import bytes_a_token

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODEL = "SmolLM2-360M"
LONG_PROMPT = 256
_MODELS = MODEL, "SmolLM2-1.7B"
_ROUNDS = 5
# Each stock peer is Inductor with these options.
_STOCK = {"inductor": None, "freezing": {"freezing": True}}


class Stamps(list[float]):
    """A streamer that notes when the prompt, and then each token, arrives."""

    def put(self, tokens: object = None) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass

    def milliseconds(self) -> float:
        """Returns the time to the first token if it is the only one, or else per later token."""
        stamps = self if len(self) == 2 else self[1:]
        return (stamps[-1] - stamps[0]) / (len(stamps) - 1) * 1e3


def prompt(model: "PreTrainedModel", batch: int = 1, tokens: int = PROMPT_TOKENS) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(3, model.config.vocab_size, (batch, tokens), generator=seeded)


def clock(
    model: "PreTrainedModel", ids: torch.Tensor, count: int, cache: str | None = None
) -> timing.Clock:
    # This end token never comes, so the loop pays for checking it and still makes every token.
    settings = {"max_new_tokens": count, "eos_token_id": model.config.vocab_size, "pad_token_id": 0}

    def run() -> float:
        stamps = Stamps()
        model.generate(ids, cache_implementation=cache, streamer=stamps, **settings)
        return stamps.milliseconds()

    return run


def compiled(
    model: "PreTrainedModel",
    backend: Backend | str,
    dynamic: bool | None = False,
    **settings: object,
) -> "PreTrainedModel":
    """Returns a compiled shallow copy of the model, which shares its weights."""
    clone = copy.copy(model)
    clone.compile(backend=backend, dynamic=dynamic, **settings)
    return clone


def with_programs(model: "PreTrainedModel", strict: bool = True) -> "PreTrainedModel":
    """Returns a shallow copy of the model after `fxweld.compile`."""
    return api.compile(copy.copy(model), strict=strict)


def _peers(model: "PreTrainedModel", *stock: str) -> dict[str, "PreTrainedModel"]:
    torch.compiler.reset()
    theirs = {name: compiled(model, "inductor", options=_STOCK[name]) for name in stock}
    return {"eager": model, **theirs, "fxweld": compiled(model, Backend(strict=True))}


def floor(model: "PreTrainedModel", cached_bytes: int = 0, reads: int = 15) -> timing.Clock:
    read = timing.reading(
        [torch.ones((bytes_a_token(model) + cached_bytes) // 8, dtype=torch.int64)]
    )
    return lambda: timing.wall_clock({"floor": read}, reads, model.device)["floor"]


@contextlib.contextmanager
def as_gguf(model: "PreTrainedModel") -> Iterator[Path | None]:
    """Yields a file of the model's weights, or None where llama.cpp is not installed."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        yield peer_files.write(model, path) if llama_cpp.is_installed() else None


@contextlib.contextmanager
def in_llama_cpp(
    path: Path | None, ids: torch.Tensor, count: int
) -> Iterator[dict[str, timing.Clock]]:
    """Yields {"llama.cpp": its clock}, or an empty dict if there is no file."""
    if path is None:
        yield {}
        return
    with contextlib.closing(llama_cpp.Engine(path, ids.numel() + count)) as engine:

        def run() -> float:
            stamps = Stamps([time.perf_counter()])
            engine.generate(ids[0].tolist(), count, stamps.put)
            return stamps.milliseconds()

        yield {"llama.cpp": run}


def against_llama_cpp(ms: dict[str, float], at_least: float | None) -> list[Ratio]:
    found = "llama.cpp" in ms
    return [Ratio("x llama.cpp", ms["llama.cpp"] / ms["fxweld"], at_least)] if found else []


def _against_torch(ms: dict[str, float], at_least: float | None = None) -> Ratio:
    best = min(ms[name] for name in ("eager", *_STOCK) if name in ms)
    return Ratio("x best torch", best / ms["fxweld"], at_least)


def share_of_floor(ms: dict[str, float], at_least: float | None = None) -> Ratio:
    return Ratio("share of the floor's speed", ms["floor"] / ms["fxweld"], at_least)


def single(device: torch.device) -> Iterator[Row]:
    for name in _MODELS:
        model = decode.build(name, device)
        ids = prompt(model)
        # A token of eager's takes as long at any count, and its tokens are most of the wait.
        clocks = {"eager": clock(model, ids, 16)}
        clocks["fxweld"] = clock(with_programs(model), ids, NEW_TOKENS)
        with as_gguf(model) as path, in_llama_cpp(path, ids, NEW_TOKENS) as theirs:
            ms = timing.medians({**clocks, "floor": floor(model), **theirs}, _ROUNDS)
        # Where llama.cpp is itself near the floor, no engine can be 1.2 times as fast.
        is_near = ms["floor"] / ms["fxweld"] >= 0.95
        ratios = against_llama_cpp(ms, None if is_near else 1.2)
        yield Row(
            f"{name}, bf16, batch 1", ms, [share_of_floor(ms, 0.9), _against_torch(ms), *ratios]
        )


def one_word(device: torch.device) -> Iterator[Row]:
    """`backend="fxweld"` alone."""
    model = decode.build(MODEL, device)
    ids, peers = prompt(model), _peers(model, "inductor")
    clocks = {name: clock(peer, ids, NEW_TOKENS, "static") for name, peer in peers.items()}
    ms = timing.medians({**clocks, "floor": floor(model)}, _ROUNDS)
    yield Row("static cache, dynamic=False", ms, [share_of_floor(ms, 0.85), _against_torch(ms)])
    yield _profile("static cache", clocks["fxweld"])

    torch.compiler.reset()
    peers = {"eager": model, "fxweld": compiled(model, Backend(strict=True), dynamic=None)}
    clocks = {name: clock(peer, ids, NEW_TOKENS) for name, peer in peers.items()}
    ms = timing.medians({**clocks, "floor": floor(model)}, 3)
    yield Row("defaults", ms, [share_of_floor(ms), _against_torch(ms)])


def in_int4(device: torch.device) -> Iterator[Row]:
    """Our int4 beside llama.cpp's Q4_0, and then the same Q4_K_M file in both."""
    for name, ahead, share in ((MODEL, 1.3, None), (_MODELS[1], 1.2, 0.9)):
        model = decode.build(name, device)
        with as_gguf(model) as path:
            quantize(model, "int4", group_size=32)
            plain = path and llama_cpp.quantized(path, "Q4_0")
            yield from _quantized_rows(f"{name}, int4", model, plain, (ahead, 1.2), share)
            if path:
                mixed = llama_cpp.quantized(path, "Q4_K_M")
                model = load(mixed, activations="int8")
                yield from _quantized_rows(f"{name}, Q4_K_M", model, mixed, (1.1, 1.1))


def _quantized_rows(
    name: str,
    model: "PreTrainedModel",
    path: Path | None,
    ahead: tuple[float, float],
    share: float | None = None,
) -> Iterator[Row]:
    ours, ids = with_programs(model), prompt(model)
    with in_llama_cpp(path, ids, NEW_TOKENS) as theirs:
        ms = timing.medians(
            {"fxweld": clock(ours, ids, NEW_TOKENS), "floor": floor(model), **theirs}, 3
        )
    is_near = ms["floor"] / ms["fxweld"] >= 0.95
    yield Row(
        f"{name}, batch 1",
        ms,
        [share_of_floor(ms, share), *against_llama_cpp(ms, None if is_near else ahead[0])],
    )
    ids = prompt(model, tokens=LONG_PROMPT)
    with in_llama_cpp(path, ids, 1) as theirs:
        ms = timing.medians({"fxweld": clock(ours, ids, 1), **theirs}, 3)
    yield Row(f"{name}, {LONG_PROMPT} tokens", ms, against_llama_cpp(ms, ahead[1]))


def batched(device: torch.device) -> Iterator[Row]:
    model = decode.build(MODEL, device)
    ids = prompt(model, batch=8)
    stock = {name: compiled(model, "inductor", options=each) for name, each in _STOCK.items()}
    clocks = {name: clock(peer, ids, NEW_TOKENS, "static") for name, peer in stock.items()}
    peers = {"eager": model, "fxweld": with_programs(model)}
    clocks |= {name: clock(peer, ids, NEW_TOKENS) for name, peer in peers.items()}
    ms = timing.medians({**clocks, "floor": floor(model)}, 3)
    yield Row("bf16, batch 8", ms, [share_of_floor(ms), _against_torch(ms, 2.0)])


def prompts(device: torch.device) -> Iterator[Row]:
    for name in _MODELS:
        model = decode.build(name, device)
        ours = with_programs(model)
        for tokens, target in ((PROMPT_TOKENS, None), (LONG_PROMPT, 1.2)):
            ids = prompt(model, tokens=tokens)
            # Without instructions for bf16, eager takes minutes over the larger model's prompts.
            peers = {"eager": model, "fxweld": ours} if name == MODEL else {"fxweld": ours}
            clocks = {peer: clock(each, ids, 1) for peer, each in peers.items()}
            with as_gguf(model) as path, in_llama_cpp(path, ids, 1) as theirs:
                ms = timing.medians(clocks | theirs, 3)
            ratios = [_against_torch(ms)] if "eager" in ms else []
            yield Row(f"{name}, {tokens} tokens", ms, ratios + against_llama_cpp(ms, target))


def host(device: torch.device) -> Iterator[Row]:
    """A model so narrow that a token's time is all overhead."""
    from transformers import AutoModelForCausalLM, Qwen3Config

    widths = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 256}
    config = Qwen3Config(
        num_hidden_layers=32, num_attention_heads=2, num_key_value_heads=1, **widths
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    peers = {"eager": model, "fxweld": with_programs(model)}
    clocks = {name: clock(peer, prompt(model), NEW_TOKENS) for name, peer in peers.items()}
    ms = timing.medians(clocks, _ROUNDS)
    yield Row("32 layers of width 32", ms, [_against_torch(ms, 25.0)])


def _profile(name: str, run: timing.Clock) -> Row:
    """Breaks a step's time down. The profiler itself slows the parts that are in Python."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step = run()
    events = torch_private.profiled_events(profile)
    starts = sorted(start for each, start, _ in events if each == torch_private.GUARDS_EVENT)
    spent: dict[str, float] = collections.defaultdict(float)
    for each, start, duration in events:
        if start >= starts[-NEW_TOKENS + 1]:
            spent[each.split(":")[0] if each.startswith("Torch-") else each] += duration

    def ms(*names: str) -> float:
        return sum(spent[each] for each in names) / (NEW_TOKENS - 1)

    matmuls = ms(*[each for each in spent if each.endswith("_fused_out")])
    guards, graph = ms(torch_private.GUARDS_EVENT), ms("Torch-Compiled Region")
    between = ms("fxweld::attention_out", "fxweld::rotary_out")
    parts = {
        "matmuls": matmuls,
        "attention, rotary": between,
        "the rest of the graph": graph - matmuls - between,
        "Dynamo's guards": guards,
        "transformers' loop": step - graph - guards,
    }
    return Row(f"{name}, profiled", {}, note=", ".join(f"{k} {v:.2f}" for k, v in parts.items()))
