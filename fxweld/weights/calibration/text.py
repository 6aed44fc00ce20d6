"""The tokens that calibration runs on: the caller's, or text that the model writes itself."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

PASSAGES, PASSAGE_TOKENS = 32, 128
# All tokens pass through a layer at once, so memory grows with their number.
MOST_TOKENS = 1 << 18


class _Ticks:
    """A streamer that only reports each step."""

    def __init__(self, tick: Callable[[], object]) -> None:
        self.tick = tick

    def put(self, tokens: Tensor) -> None:
        self.tick()

    def end(self) -> None:
        pass


def context_length(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def written_by(
    model: Any, seed: int, tick: Callable[[], object], passages: int = PASSAGES
) -> Tensor:
    """Samples from random first tokens, with none of the model's own settings for generating."""
    from transformers import GenerationConfig

    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(
            "Only a causal language model can write its own text: give calibrate token ids."
        )
    config, own = model.config.get_text_config(), model.generation_config
    tokens = min(PASSAGE_TOKENS, context_length(model) or PASSAGE_TOKENS)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        first = torch.randint(config.vocab_size, (passages, 1)).to(model.device)
        model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=tokens)
        try:
            return model.generate(
                first, attention_mask=torch.ones_like(first), streamer=_Ticks(tick)
            )
        finally:
            model.generation_config = own


def joined(batches: Iterable[object], vocabulary: int, context: int = MOST_TOKENS) -> Tensor:
    """Joins the unpadded sequences into rows as long as the longest, or as the model's context."""
    sequences, count = [], 0
    if isinstance(batches, str | Mapping | Tensor) or not isinstance(batches, Iterable):
        batches = [batches]
    for batch in batches:
        fields = batch if isinstance(batch, Mapping) else {"input_ids": batch}
        ids = _token_ids(fields.get("input_ids"), vocabulary)
        mask = (
            torch.as_tensor(fields.get("attention_mask", torch.ones_like(ids)))
            .cpu()
            .view(ids.shape)
        )
        sequences += [row[kept != 0] for row, kept in zip(ids, mask, strict=True)]
        if (count := count + int(mask.count_nonzero())) > MOST_TOKENS:
            raise ValueError(f"calibrate takes at most {MOST_TOKENS} tokens.")
    if not count:
        raise ValueError("calibrate has no tokens.")
    tokens, longest = torch.cat(sequences), min(max(map(len, sequences)), context)
    return torch.cat([tokens, tokens[: -count % longest]]).view(-1, longest)


def _token_ids(given: object, vocabulary: int) -> Tensor:
    if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
        # A DataLoader gives a list of a data set's fields, and only one can be the ids.
        given = given[0] if len(given) == 1 else None
    ids = torch.as_tensor(given).cpu() if isinstance(given, Tensor | list) else None
    if ids is None or ids.dim() not in (1, 2) or ids.is_floating_point():
        raise TypeError("calibrate must be True, or batches of token ids, each [batch, tokens].")
    if ((ids < 0) | (ids >= vocabulary)).any():
        raise ValueError(
            f"calibrate has a token id outside the model's vocabulary of {vocabulary}."
        )
    return torch.atleast_2d(ids).long()
