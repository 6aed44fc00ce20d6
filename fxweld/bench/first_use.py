"""What a user of `fxweld.compile` waits for: a whole script, and calls of ever new sizes."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch

from fxweld.bench import decode, generate
from fxweld.bench.results import Ratio, Row

_MODEL, _TOKENS, _CALLS, _LONGEST = "SmolLM2-135M", 8, 20, 2000
# It prints its peak memory in KiB, which does not count the C++ compiler's.
_SCRIPT = f"""
import sys, torch, transformers
folder, peer, length = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
if peer == "fxweld":
    import fxweld
    fxweld.compile(model)
ids = torch.arange(3, 3 + int(length))[None]
model.generate(ids, min_new_tokens={_TOKENS}, max_new_tokens={_TOKENS}, pad_token_id=0)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def _process(folder: str, cache: str, peer: str, length: int) -> tuple[float, float]:
    """Returns a whole process's seconds and its peak MiB."""
    command = [sys.executable, "-c", _SCRIPT, folder, peer, str(length)]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
    start = time.perf_counter()
    printed = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    return time.perf_counter() - start, int(printed) / 1024


def processes(device: torch.device) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        decode.build(_MODEL, device).save_pretrained(folder)
        _process(folder, cache, "eager", 12)
        for state, lengths, most in (("nothing cached", [12], 5.0), ("warm", [9, 14, 17], 1.25)):
            peers = "eager", "fxweld"
            runs = [{peer: _process(folder, cache, peer, n) for peer in peers} for n in lengths]
            for place, (unit, limit) in enumerate((("s", most), ("MiB", 1.1))):
                found = {
                    peer: statistics.median(run[peer][place] for run in runs) for peer in peers
                }
                ratio = Ratio("of eager's", found["fxweld"] / found["eager"], at_most=limit)
                yield Row(f"a process to token {_TOKENS}, {state}", found, [ratio], unit=unit)


def stalls(device: torch.device) -> Iterator[Row]:
    """After one call, the call of another size that is slowest beside eager's, and all of them."""
    model, rng = decode.build(_MODEL, device), random.Random(0)
    peers = {"eager": model, "fxweld": generate.with_programs(model)}
    lengths = [1, _LONGEST, *(round(_LONGEST ** rng.random()) for _ in range(_CALLS - 2))]
    rng.shuffle(lengths)
    calls = []
    for length in (12, *lengths):
        ids = generate.prompt(model, rng.choice((1, 2, 3, 8)) if length < 100 else 1, length)
        mask = torch.ones_like(ids)
        mask[0, : rng.choice((0, length // 2))] = 0
        seconds = {}
        for name, peer in peers.items():
            start = time.perf_counter()
            counts = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
            peer.generate(ids, attention_mask=mask, pad_token_id=0, **counts)
            seconds[name] = time.perf_counter() - start
        calls.append(seconds)
    worst = max(calls[1:], key=lambda seconds: seconds["fxweld"] / seconds["eager"])
    total = {name: sum(seconds[name] for seconds in calls[1:]) for name in peers}
    for work, seconds in ((f"the worst of {_CALLS} calls", worst), ("all of them", total)):
        ratio = Ratio("of eager's", seconds["fxweld"] / seconds["eager"], at_most=1.0)
        yield Row(work, seconds, [ratio], unit="s")
