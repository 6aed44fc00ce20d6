"""The models that guess: a 4-bit copy of the model itself, or a smaller one."""

import re
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fxweld.engine import kv_cache
from fxweld.engine.forward import CompiledForward, Role
from fxweld.engine.program import UntraceableError
from fxweld.engine.search import Search
from fxweld.engine.speculation.decoder import Decoder
from fxweld.engine.speculation.estimates import COUNTS
from fxweld.weights.calibration.text import context_length
from fxweld.weights.layers import QuantModule, QuantWeight
from fxweld.weights.rounding import quantize
from fxweld.weights.traffic import bytes_a_token, bytes_held

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# With fewer bytes of weights, a step is mostly overhead, which a copy has too.
LEAST_BYTES = 200 << 20
# These processors keep no state, so a draft may call them too.
_STATELESS = (
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"),
    *(
        "RepetitionPenaltyLogitsProcessor",
        "MinLengthLogitsProcessor",
        "MinNewTokensLengthLogitsProcessor",
    ),
)


class Draft(NamedTuple):
    forward: CompiledForward
    description: str
    added_bytes: int
    cost: float  # of a step, as a share of the model's; it is measured from then on
    shares_the_cache: bool


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0])
    group = Path("/sys/fs/cgroup")
    if (limit := group / "memory.max").exists() and limit.read_text().strip().isdecimal():
        held = re.findall(r"^(?:anon|file_mapped) (\d+)", (group / "memory.stat").read_text(), re.M)
        free = min(free, int(limit.read_text()) - sum(map(int, held)))
    return free


def copy_in_4_bits(forward: CompiledForward) -> Draft:
    """Raises UntraceableError where it would not pay or fit."""
    model = forward.model
    if any(isinstance(module, QuantWeight) for module in model.modules()):
        raise UntraceableError("the model is quantized already")
    if bytes_a_token(model) < LEAST_BYTES:
        raise UntraceableError("the model is too small to gain")
    # It takes about 0.6 bytes for each weight, and as much again must stay free.
    if 1.2 * sum(each.numel() for each in model.parameters()) > _free_bytes(model.device):
        raise UntraceableError("there is too little free memory")
    copy, head = forward.state().copy(), model.get_output_embeddings()
    heads = [name for name, module in model.named_modules() if module is head]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            quantize(copy, "int4", group_size=32, skip=heads, experts=True)
            # A 4-bit head alone would change the top token about as often as all the layers do.
            if heads:
                quantize(
                    copy,
                    "int8",
                    group_size=32,
                    skip=[n for n, m in copy.named_modules() if isinstance(m, QuantModule)],
                )
    except ValueError as error:
        raise UntraceableError(str(error).rstrip(".")) from error
    shared = {id(each) for each in (*model.parameters(), *model.buffers())}
    added = sum(t.nbytes for t in (*copy.parameters(), *copy.buffers()) if id(t) not in shared)
    own = CompiledForward(copy, forward.backend, None, forward.role)
    return Draft(own, "a 4-bit copy", added, bytes_a_token(copy) / bytes_a_token(model), True)


def smaller(forward: CompiledForward, model: "PreTrainedModel") -> Draft:
    """It leaves the smaller model as it is."""
    sizes = [
        each.config.get_text_config(decoder=True).vocab_size for each in (model, forward.model)
    ]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The model that speculates has {sizes[0]} tokens, and the model itself {sizes[1]}."
        )
    own = vars(model).get("forward")
    if not isinstance(own, CompiledForward):
        own = CompiledForward(model, forward.backend, own, Role.WHOLE)
    cost = bytes_a_token(model) / bytes_a_token(forward.model)
    return Draft(own, f"a {type(model).__name__}", bytes_held(model), cost, False)


class Drafter:
    """A draft, during one call of `generate`."""

    def __init__(self, draft: Draft, search: Search, inputs: Mapping[str, object]) -> None:
        if any(each.training for each in draft.forward.model.modules()):
            # Its dropout would draw the random numbers that sampling is owed.
            raise UntraceableError("it is in training mode")
        self._draft, self._search = draft, search
        self._longest = context_length(draft.forward.model) or sys.maxsize
        self._processors = [
            each
            for each in search.processors
            if type(each).__name__ in _STATELESS
            and type(each).__module__.startswith("transformers.")
        ]
        if not draft.shares_the_cache:
            inputs = self._after_its_own_prompt(inputs)
        self._decoder = Decoder(draft.forward, inputs, takes_several=not draft.shares_the_cache)
        # These stand for the search's own, and run ahead of them.
        self._ids, self._generator = search.ids, torch.Generator(search.ids.device)

    def _after_its_own_prompt(self, inputs: Mapping[str, object]) -> dict[str, object]:
        model, mask = self._draft.forward.model, inputs.get("attention_mask")
        ids = self._search.ids.to(model.device)
        if ids.shape[1] < 2 or (
            isinstance(mask, Tensor) and not (mask.shape == ids.shape and mask.all())
        ):
            raise UntraceableError("the prompt is padded, or is not all tokens")
        if ids.shape[1] >= self._longest:
            raise UntraceableError("the prompt is longer than its positions")
        keyword = next(name for name, each in inputs.items() if kv_cache.is_cache(each))
        own = {keyword: kv_cache.new_cache(model.config.get_text_config(decoder=True), False)}
        own |= {"return_dict": True} | (
            {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        )
        call, found = self._draft.forward.find((), {**own, "input_ids": ids[:, :-1]})
        with found.runner.session(call) as session:
            session.run(call.tensors)
        return {**own, "input_ids": ids[:, -1:]}

    def open(self, cache: kv_cache.OpenCache) -> None:
        self._decoder.open(cache if self._draft.shares_the_cache else None)

    def close(self) -> None:
        self._decoder.close()

    def begin(self, tokens: list[int]) -> int:
        """Reads the text up to its last token. Returns how many tokens it may guess."""
        if len(tokens) > self._longest:
            return 0
        cache, device = self._decoder.cache, self._search.ids.device
        self._ids = self._search.ids
        if self._search.config.do_sample:
            state = (
                torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
            )
            self._generator.set_state(state)
        while not self._draft.shares_the_cache and (behind := len(tokens) - 1 - cache.past):
            count = max(each for each in COUNTS if each <= behind)
            if self._decoder.run(tokens[cache.past :][:count]) is None:
                return 0
        return min(cache.reversible_tokens, self._longest - cache.past)

    def guess(self, token: int) -> tuple[int, float] | None:
        """Returns the token after this one, and the probability that the draft gives it.

        Sampling draws the very noise that the search will draw next. So the two agree about as
        often as their distributions overlap, and the search's own numbers are not touched.
        """
        if (logits := self._decoder.run([token])) is None:
            return None
        scores = logits[:, -1].to(self._ids.device, torch.float32, copy=True)
        for processor in self._processors:
            scores = processor(self._ids, scores)
        chances = scores.softmax(-1).nan_to_num(1.0)
        if self._search.config.do_sample:
            column = torch.multinomial(chances, num_samples=1, generator=self._generator)
        else:
            column = chances.argmax(-1, keepdim=True)
        self._ids = torch.cat([self._ids, column], dim=-1)
        return int(column), float(chances[0, column])

    def rewind(self, past: int) -> None:
        """Takes back what its cache holds beyond so many tokens."""
        cache = self._decoder.cache
        cache.advance(min(past - cache.past, 0))
