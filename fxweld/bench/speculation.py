"""Speculation on a real model and real prompts, against our own speed without it."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fxweld.bench import generate, llama_cpp
from fxweld.bench.results import Ratio, Row
from fxweld.engine import api
from fxweld.engine.speculation.lookup import Lookup
from fxweld.measuring import timing
from fxweld.weights.checkpoints.loading import load

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODEL, _TOKENS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 96
_LETTER = (
    "Dear neighbour, thank you for your letter of the third of March. The roof of the old mill "
    "was inspected on Tuesday, and the surveyor found that two of the beams must be replaced "
    "before the winter. We expect the work to take about three weeks. During that time the north "
    "entrance will be closed, and visitors should use the gate beside the river."
)
_CODE = """def mean_by_key(rows):
    totals, counts = {}, {}
    for key, amount in rows:
        totals[key] = totals.get(key, 0) + amount
        counts[key] = counts.get(key, 0) + 1
    result = {}
    for key in totals:
        result[key] = totals[key] / counts[key]
    return result"""
_HOT: dict[str, object] = {"do_sample": True, "temperature": 3.0, "top_k": 0}
# Each has its target, its settings and its prompts. The worst is one that nothing can guess.
_WORK: dict[str, tuple[float, dict[str, object], list[str]]] = {
    "open questions": (
        1.4,
        {},
        [
            "Why do cities grow up beside rivers?",
            "How should I start to learn the violin as an adult?",
        ],
    ),
    "editing or quoting": (
        2.5,
        {},
        [
            f"Repeat this letter word for word, but change Tuesday to Friday:\n\n{_LETTER}",
            f"Rename amount to price in this function, and give only the code:\n\n{_CODE}",
        ],
    ),
    "sampling at temperature 3": (0.95, _HOT, ["Write a list of unrelated words."]),
    "a short answer": (0.95, {}, ["Name the capital of Peru, in one sentence."]),
    "random digits": (
        0.95,
        {"do_sample": True},
        ["Write 200 random digits, with no pattern: 7 3 9 0 4 1 8 2 6 5 3 8 1"],
    ),
}


def _clock(
    model: "PreTrainedModel", prompts: list[list[int]], settings: dict[str, object]
) -> timing.Clock:
    def run() -> float:
        seconds, count = 0.0, 0
        for prompt in prompts:
            torch.manual_seed(0)
            ids, stamps = torch.tensor([prompt]), generate.Stamps()
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=_TOKENS,
                streamer=stamps,
                **settings,
            )
            seconds, count = seconds + stamps[-1] - stamps[1], count + len(stamps) - 2
        return 1e3 * seconds / count

    return run


def _in_llama_cpp(
    engine: llama_cpp.Engine,
    prompts: list[list[int]],
    end: int,
    guess: Callable[[list[int], Lookup], list[int]],
) -> timing.Clock:
    """Its binding has no loop that speculates, so this is the greedy one of its examples."""

    def run() -> float:
        seconds, count = 0.0, 0
        for prompt in prompts:
            tokens = [*prompt, *engine.choices(prompt, len(prompt) - 1)]
            lookup, start = Lookup(tokens), time.perf_counter()
            while len(tokens) < len(prompt) + _TOKENS and tokens[-1] != end:
                guesses = guess(tokens, lookup)
                chosen = engine.choices(tokens + guesses, len(tokens) - 1)
                for token, guessed in zip(chosen, [*guesses, None], strict=True):
                    tokens.append(token)
                    if token != guessed or token == end:
                        break
            seconds, count = (
                seconds + time.perf_counter() - start,
                count + len(tokens) - len(prompt) - 1,
            )
        return 1e3 * seconds / count

    return run


def _llama_cpp_clocks(
    path: Path, stack: contextlib.ExitStack
) -> Callable[[list[list[int]], int], dict[str, timing.Clock]]:
    engine, draft = (
        stack.enter_context(contextlib.closing(llama_cpp.Engine(each, 512)))
        for each in (path, llama_cpp.quantized(path, "Q4_0"))
    )

    def drafted(tokens: list[int], lookup: Lookup) -> list[int]:
        own = list(tokens)
        for _ in range(3):
            own += draft.choices(own, len(own) - 1)
        return own[len(tokens) :]

    def looked_up(tokens: list[int], lookup: Lookup) -> list[int]:
        guesses, match = lookup.guess(15)
        return guesses[: 2 * match - 1]

    ways = {
        "llama.cpp": lambda tokens, lookup: [],
        "llama.cpp, Q4_0 draft": drafted,
        "llama.cpp, lookup": looked_up,
    }
    return lambda prompts, end: {
        n: _in_llama_cpp(engine, prompts, end, way) for n, way in ways.items()
    }


def speeds(device: torch.device) -> Iterator[Row]:
    from transformers import AutoTokenizer

    model, tokenizer = load(MODEL, dtype="bfloat16"), AutoTokenizer.from_pretrained(MODEL)
    ours = {
        "fxweld": generate.with_programs(model),
        "fxweld, speculating": api.compile(copy.copy(model), speculate=True),
    }
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(generate.as_gguf(model))
        theirs = path and _llama_cpp_clocks(path, stack)
        for work, (target, settings, texts) in _WORK.items():
            messages = ([{"role": "user", "content": text}] for text in texts)
            prompts = [
                tokenizer.apply_chat_template(m, add_generation_prompt=True, return_dict=True)[
                    "input_ids"
                ]
                for m in messages
            ]
            clocks = {name: _clock(each, prompts, settings) for name, each in ours.items()}
            clocks |= theirs(prompts, tokenizer.eos_token_id) if theirs and not settings else {}
            if work == next(iter(_WORK)):
                clocks["eager"] = generate.clock(model, torch.tensor(prompts[:1]), 16)
            # Only the first call of all compiles, and its wait comes before its first token.
            ms = {
                name: clock() for name, clock in (clocks | {"floor": generate.floor(model)}).items()
            }
            own = ms["fxweld, speculating"]
            ratios = [Ratio("x without", ms["fxweld"] / own, at_least=target)]
            if best := min((ms[n] for n in ms if n.startswith("llama.cpp")), default=None):
                ratios.append(Ratio("x llama.cpp's best", best / own))
            tally = ours["fxweld, speculating"].generate.speculator.tally
            yield Row(
                work,
                ms,
                ratios,
                note=f"the last prompt: {tally.accepted} of {tally.guessed} accepted",
            )
