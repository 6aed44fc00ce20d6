"""`fxweld chat`: a conversation whose cache is kept between turns."""

import argparse
import contextlib
import io
import itertools
import operator
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from rich.console import Console
from torch import Tensor

from fxweld.bench.decode import cache_keyword
from fxweld.bench.results import INTERRUPTED
from fxweld.cli import answers, is_text, loading
from fxweld.errors import UsageError
from fxweld.weights.calibration.text import context_length

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase


def run(args: argparse.Namespace) -> int:
    with answers.quiet() as console:
        model = loading.model(args)
        tokenizer = loading.tokenizer(args, model.config)
        if not tokenizer.chat_template:
            raise UsageError(f"{args.model!r} has no chat template: use `fxweld generate`.")
        chat = _Chat(args, model, tokenizer, console)
        console.print("Ctrl-C ends an answer, and Ctrl-D ends the chat.", style="dim")
        try:
            for question in _questions():
                if is_text(question):
                    chat.ask(question)
                else:
                    console.print("That line is not text in UTF-8, so it is left out.")
        except KeyboardInterrupt:
            return INTERRUPTED
    return 0


def _questions() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_typed := sys.stdin.isatty():
        import readline  # noqa: F401 (importing it gives `input` its line editing)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_typed else "").strip():
                yield line


@contextlib.contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, so that an answer ends between two tokens, with a whole cache."""
    event = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, before)


class _Chat:
    def __init__(
        self,
        args: argparse.Namespace,
        model: "PreTrainedModel",
        tokenizer: "PreTrainedTokenizerBase",
        console: Console,
    ) -> None:
        self._model, self._tokenizer, self._console = model, tokenizer, console
        self._speaker = answers.Speaker(args, model, tokenizer, console)
        self._system, self._most_new = answers.system_messages(args), args.max_new_tokens
        self._limit = context_length(model) or sys.maxsize
        self._turns: list[answers.Message] = []
        self._cache: Cache | None = None
        self._cached: list[int] = []  # the tokens that the cache holds

    def ask(self, text: str) -> None:
        since, question = time.perf_counter(), {"role": "user", "content": text}
        prompt = self._fitting_prompt(question)
        if prompt is None:
            return
        with _interruptions() as interrupted:

            def is_interrupted(ids: Tensor, scores: object, **_: object) -> Tensor:
                return torch.full((len(ids),), interrupted.is_set(), device=ids.device)

            tokens = self._speaker.answer(
                prompt,
                since,
                max_new_tokens=min(self._most_new, self._limit - len(prompt)),
                stopping_criteria=[is_interrupted],
                **self._cache_for(prompt),
            )
        # The last token was chosen, but not read.
        self._cached = tokens[:-1]
        answer = self._tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
        self._turns += question, {"role": "assistant", "content": answer}

    def _fitting_prompt(self, question: answers.Message) -> list[int] | None:
        """Drops the oldest turns until an answer has room. None if the question is too long."""

        def prompt_without(turns: int) -> list[int]:
            messages = [*self._system, *self._turns[2 * turns :], question]
            return answers.templated(self._tokenizer, messages)

        room, count = min(self._most_new, self._limit // 4), len(self._turns) // 2
        if (least := len(prompt_without(count))) >= self._limit:
            self._console.print(
                f"That message comes to {least} tokens, and the model takes {self._limit}."
            )
            return None
        fits = (n for n in range(count) if len(prompt_without(n)) + room <= self._limit)
        dropped = next(fits, count)
        prompt, self._turns = prompt_without(dropped), self._turns[2 * dropped :]
        if dropped:
            turns = "turn is" if dropped == 1 else f"{dropped} turns are"
            self._console.print(f"The context is full, so the oldest {turns} dropped.")
        return prompt

    def _cache_for(self, prompt: list[int]) -> dict[str, "Cache"]:
        """The argument for a cache of as much of the prompt as the last one had."""
        from transformers import DynamicCache

        if not self._model._supports_default_dynamic_cache():
            return {}
        # A template may spell an earlier answer in other tokens than the model chose.
        alike = itertools.takewhile(bool, map(operator.eq, self._cached, prompt[:-1]))
        stale = len(self._cached) - sum(alike)
        if self._cache is None or (stale and not self._can_crop(self._cache)):
            self._cache = DynamicCache(config=self._model.config.get_text_config(decoder=True))
        elif stale:
            self._cache.crop(-stale)
        return {cache_keyword(self._model): self._cache}

    def _can_crop(self, cache: "Cache") -> bool:
        """A full window has lost its first tokens, and a recurrent state cannot go back."""
        from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

        return all(
            type(layer) is DynamicLayer
            or (
                type(layer) is DynamicSlidingWindowLayer
                and len(self._cached) < layer.sliding_window
            )
            for layer in cache.layers
        )
