"""Models whose decode step is captured, on a real GPU and in simulation alike."""

import copy

import torch

import fxweld
from tests.engine.support import build

# The interpreter takes its time by the program, so there are few heads and few columns.
SMALL = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "hidden_size": 32,
    "vocab_size": 27,
    "intermediate_size": 32,
}
CASES = {
    "llama": ("llama", {}),
    "sliding window": ("mistral", {"sliding_window": 6}),
    "soft caps, by hand": ("gemma2", {"sliding_window": 6, "attn_implementation": "eager"}),
    "no rotary": ("gpt2", {}),
    "experts": ("mixtral", {}),
    "recurrent states": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}


def generate_like_eager(case, count, device, **settings):
    """Returns the report's note on the decode step."""
    name, config = CASES[case]
    model = build(name, **SMALL | config).to(device)
    compiled = fxweld.compile(copy.deepcopy(model), **{"measure": False} | settings)
    ids = torch.tensor([[0, 0, 7, 8, 9], [5, 6, 7, 3, 4]], device=device)
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    found, expected = (
        each.generate(ids, attention_mask=ids.sign(), **lengths, **options).logits
        for each in (compiled, model)
    )
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
    return compiled.forward.backend.reports[-1].sites[-1].note
