"""What `generate` and `chat` share: they stream an answer to standard output, and time it."""

import argparse
import contextlib
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jinja2
import torch
from rich.console import Console
from rich.status import Status
from torch import Tensor

from fxweld.engine import api
from fxweld.errors import UsageError
from fxweld.weights.traffic import bytes_a_token

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Message = dict[str, str]


@contextlib.contextmanager
def quiet() -> Iterator[Console]:
    """Yields the console for remarks. Our own warnings appear there, and other packages' do not."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, emoji=False)

    def show(message: Warning | str, *details: object) -> None:
        if str(message).startswith(("fxweld", "quantize")):
            console.print(str(message))

    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            yield console
    finally:
        logging.disable(logging.NOTSET)


def system_messages(args: argparse.Namespace) -> list[Message]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def templated(tokenizer: "PreTrainedTokenizerBase", messages: Sequence[Message]) -> list[int]:
    try:
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )
    except jinja2.TemplateError as error:
        raise UsageError(f"the model's chat template refuses: {str(error).rstrip('.')}.") from error
    return encoded["input_ids"]


class Speaker:
    """It is also the streamer that `generate` calls, with the prompt first."""

    def __init__(
        self,
        args: argparse.Namespace,
        model: "PreTrainedModel",
        tokenizer: "PreTrainedTokenizerBase",
        console: Console,
    ) -> None:
        from transformers import TextStreamer

        self._model, self._console = api.compile(model, speculate=args.speculate), console
        self._text = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._status = Status("Reading the prompt; a first run also compiles", console=console)
        self._arrivals: list[float] = []
        pad = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
        self._settings = {
            "num_beams": 1,
            "pad_token_id": pad,
            "cache_implementation": None,
            **_sampling(args),
        }
        torch.seed() if args.seed is None else torch.manual_seed(args.seed)

    def answer(self, prompt: list[int], since: float, **settings: object) -> list[int]:
        """Returns what `generate` does. The first token's time counts from `since`."""
        ids = torch.tensor([prompt], device=self._model.device)
        self._arrivals = []
        with self._status:
            arguments = {"attention_mask": torch.ones_like(ids), **self._settings, **settings}
            sequences = self._model.generate(ids, streamer=self, **arguments)
        self._console.print(self._summary(since), style="dim")
        return sequences[0].tolist()

    def put(self, tokens: Tensor) -> None:
        self._arrivals.append(time.perf_counter())
        if len(self._arrivals) == 2:
            self._status.stop()
        self._text.put(tokens)

    def end(self) -> None:
        self._text.end()

    def _summary(self, since: float) -> str:
        _, first, *rest = self._arrivals
        summary = f"{1 + len(rest)} tokens; the first after {first - since:.2f} s"
        if not rest:
            return summary
        rate = len(rest) / (rest[-1] - first)
        summary += f", then {rate:.1f} tokens/s"
        # An encoder's weights are not read at each token.
        if self._model.config.is_encoder_decoder:
            return summary
        if speculator := getattr(self._model.generate, "speculator", None):
            tally = speculator.tally
            share = (
                f"{tally.accepted / max(tally.guessed, 1):.0%} of {tally.guessed} guesses accepted"
            )
            return f"{summary}; {share}, {tally.added_bytes / 2**20:.0f} MiB added"
        return f"{summary}, {rate * bytes_a_token(self._model) / 1e9:.1f} GB/s"


def _sampling(args: argparse.Namespace) -> dict[str, object]:
    """Greedy, unless an option asks for sampling. Then no other filter applies."""
    if args.temperature == 0 or (args.temperature is None and args.top_p is None):
        return {"do_sample": False}
    temperature, top_p = args.temperature or 1.0, args.top_p or 1.0
    return {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
