"""Greedy search and sampling, a token at a time."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
    from transformers.generation import BaseStreamer


class Search:
    """Chooses each token as transformers does, and keeps what `generate` returns."""

    def __init__(
        self,
        ids: Tensor,
        processors: "LogitsProcessorList",
        criteria: "StoppingCriteriaList",
        config: "GenerationConfig",
        streamer: "BaseStreamer | None",
    ) -> None:
        self.ids, self.config, self.streamer, self.is_done = ids, config, streamer, False
        self.processors, self._criteria = processors, criteria
        is_kept = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if is_kept and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if is_kept and config.output_logits else None
        self._pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._finished: Tensor | None = None  # None while every sequence goes on
        self._unsent: Tensor | None = None

    def add(self, logits: Tensor) -> Tensor:
        """Takes the model's logits, and returns the new tokens as a column."""
        logits = logits[:, -1].to(self.ids.device, torch.float32, copy=True)
        scores = self.processors(self.ids, logits) if self.processors else logits
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        if self.config.do_sample:
            column = torch.multinomial(scores.softmax(-1), num_samples=1)
        else:
            column = scores.argmax(-1, keepdim=True)
        if self._pads and self._finished is not None:
            pad = self.config._pad_token_tensor.to(column.device)
            column = torch.where(self._finished[:, None], pad, column)
        self.ids = torch.cat([self.ids, column], dim=-1)
        stopped = self._criteria(self.ids, self.scores)
        self._unsent = column
        if self._finished is not None or stopped.any():
            self._finished = stopped if self._finished is None else self._finished | stopped
            self.is_done = bool(self._finished.all())
        return column

    def send(self) -> None:
        """Hands the newest tokens to the streamer, unless it has them."""
        column, self._unsent = self._unsent, None
        if self.streamer is not None and column is not None:
            self.streamer.put(column[:, 0].to("cpu", copy=True))
