"""Sets a model up for `generate`, so that its decode steps share one graph."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxweld.backend import Backend
from fxweld.bench.decode import cache_keyword

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def compile_on_cpu(model: "PreTrainedModel", backend: Backend, prompt_tokens: int) -> None:
    """On a CPU, transformers itself compiles nothing.

    The prompt is compiled apart, so that the step's sizes stay static. Whatever does change from
    step to step then becomes symbolic, and costs one more graph instead of one for each token.
    """
    prompt = torch.compile(model.forward, backend=backend, dynamic=False)
    step = torch.compile(model.forward, backend=backend)

    @functools.wraps(model.forward)
    def forward(input_ids: Tensor, **kwargs: object) -> object:
        compiled = prompt if input_ids.shape[1] == prompt_tokens > 1 else step
        return compiled(input_ids=input_ids, **kwargs)

    model.forward = forward


def cache_settings(model: "PreTrainedModel", length: int) -> dict[str, object]:
    """`generate`'s arguments for an empty static cache.

    A sliding layer counts its tokens in Python, and takes another path once its window is full.
    A whole layer does neither, and the mask still applies the window.
    """
    from transformers import StaticCache, StaticLayer, StaticSlidingWindowLayer

    cache = StaticCache(model.config, max_cache_len=length)
    sliding = [i for i, layer in enumerate(cache.layers) if type(layer) is StaticSlidingWindowLayer]
    if not sliding:
        return {"cache_implementation": "static", "max_cache_len": length}
    for index in sliding:
        cache.layers[index] = StaticLayer(length)
    return {cache_keyword(model): cache, "cache_implementation": None}
