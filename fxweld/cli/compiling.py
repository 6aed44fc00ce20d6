"""Sets a model up for `generate`, so that its decode steps share one graph."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxweld.backend import Backend
from fxweld.bench.decode import cache_keyword

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def compiled_generate(
    model: "PreTrainedModel", backend: Backend, prompt_tokens: int, length: int
) -> Callable[..., object]:
    """The model's `generate`, compiled, for such a prompt and at most `length` tokens in all."""
    from transformers import CompileConfig

    # A model that does not declare this gives wrong tokens with a static cache.
    is_static, settings = model._can_compile_fullgraph, {}
    if is_static and model.device.type == "cuda":
        settings["compile_config"] = CompileConfig(backend=backend)
    else:
        _compile_forward(model, backend, prompt_tokens)

    def generate(**arguments: object) -> object:
        cache = _static_cache(model, length) if is_static else {"cache_implementation": None}
        return model.generate(**arguments, **settings, **cache)

    return generate


def _compile_forward(model: "PreTrainedModel", backend: Backend, prompt_tokens: int) -> None:
    """The prompt is compiled apart, so that the step's sizes stay static.

    Whatever does change from step to step then becomes symbolic, and costs one more graph instead
    of one for each token.
    """
    prompt = torch.compile(model.forward, backend=backend, dynamic=False)
    step = torch.compile(model.forward, backend=backend)

    @functools.wraps(model.forward)
    def forward(input_ids: Tensor, **kwargs: object) -> object:
        compiled = prompt if input_ids.shape[1] == prompt_tokens > 1 else step
        return compiled(input_ids=input_ids, **kwargs)

    model.forward = forward


def _static_cache(model: "PreTrainedModel", length: int) -> dict[str, object]:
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
