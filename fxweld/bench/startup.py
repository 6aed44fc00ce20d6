"""What `backend="fxweld"` costs: the wait for the first tokens, and recompiles."""

import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

import torch

from fxweld import torch_private
from fxweld.backend import Backend
from fxweld.bench import decode, generate
from fxweld.bench.results import Ratio, Row

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PEERS = "inductor", "fxweld"
_PROMPTS = 20


def _backend(peer: str) -> Backend | str:
    return Backend() if peer == "fxweld" else peer


def _first_tokens(peer: str, cache: str) -> float:
    """Returns the seconds until both the prompt's graph and the step's have run."""
    # Inductor keeps its precompiled headers under the temporary folder.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = cache
    model = decode.build(generate.MODEL, torch.device("cpu"))
    start = time.perf_counter()
    model.compile(backend=_backend(peer))
    generate.clock(model, generate.prompt(model), 4, "static")()
    return time.perf_counter() - start


def first_tokens(device: torch.device) -> Iterator[Row]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        for state, most in (("cold", 0.6), ("warm", 1.0)):
            seconds = {}
            for peer, cache in zip(_PEERS, (theirs, ours), strict=True):
                with ProcessPoolExecutor(1, context) as process:
                    seconds[peer] = process.submit(_first_tokens, peer, cache).result()
            ratio = Ratio("of Inductor's", seconds["fxweld"] / seconds["inductor"], at_most=most)
            yield Row(f"first tokens, {state} cache", seconds, [ratio], unit="s")


def count_graphs(model: "PreTrainedModel", backend: Backend | str, cache: str) -> int:
    """Counts the graphs that are compiled for prompts of different lengths and batch sizes."""
    torch.compiler.reset()
    compiled, rng = generate.compiled(model, backend, dynamic=None), random.Random(0)
    before = torch_private.compiled_graph_count()
    for _ in range(_PROMPTS):
        ids = generate.prompt(model, rng.choice((1, 1, 2, 3, 8)), rng.randint(2, 70))
        generate.clock(compiled, ids, 3, cache)()
    return torch_private.compiled_graph_count() - before


def recompiles(device: torch.device) -> Iterator[Row]:
    # The count does not depend on the number of layers.
    model = decode.build(generate.MODEL, device, num_hidden_layers=1)
    for cache in ("static", "dynamic"):
        with torch_private.without_recompile_limit():
            counts = {peer: float(count_graphs(model, _backend(peer), cache)) for peer in _PEERS}
        ratio = Ratio("of Inductor's", counts["fxweld"] / counts["inductor"], at_most=1.0)
        yield Row(f"{_PROMPTS} prompts, {cache} cache", counts, [ratio], unit="graphs")
