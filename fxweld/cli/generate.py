"""`fxweld generate`: streams text to standard output, and the figures to standard error."""

import argparse
import time
from typing import TYPE_CHECKING

from fxweld.cli import answers, loading
from fxweld.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def run(args: argparse.Namespace) -> int:
    with answers.quiet() as console:
        model = loading.model(args, takes_encoders=True)
        tokenizer = loading.tokenizer(args, model.config)
        loaded, prompt = time.perf_counter(), _encode(tokenizer, args)
        lengths = len(prompt), args.max_new_tokens
        loading.require_room(
            model, max(lengths) if model.config.is_encoder_decoder else sum(lengths)
        )
        speaker = answers.Speaker(args, model, tokenizer, console)
        speaker.answer(prompt, loaded, max_new_tokens=args.max_new_tokens)
    return 0


def _encode(tokenizer: "PreTrainedTokenizerBase", args: argparse.Namespace) -> list[int]:
    if tokenizer.chat_template:
        question = {"role": "user", "content": args.prompt}
        ids = answers.templated(tokenizer, [*answers.system_messages(args), question])
    elif args.system is not None:
        raise UsageError(f"--system needs a chat template, and {args.model!r} has none.")
    else:
        ids = tokenizer(args.prompt)["input_ids"]
    if not ids:
        raise UsageError("the prompt has no tokens: it is empty, or the model has no tokenizer.")
    return ids
