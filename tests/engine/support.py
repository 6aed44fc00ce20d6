import copy

import torch

import fxweld
from tests import zoo
from tests.support import profiled

IDS = torch.randint(3, 211, (3, 9), generator=torch.Generator().manual_seed(0))
MASK = torch.ones_like(IDS)
MASK[0, :4] = 0
RECORDED = {"return_dict_in_generate": True, "output_logits": True}


def build(name="llama", **config):
    family = zoo.FAMILIES.get(name) or zoo.Family(name, "", {"hidden_size": 96})
    return zoo.build(zoo.Family(family.model_type, "", family.config | config))


def pair(name="llama", **config):
    """A model, and a compiled copy of it."""
    model = build(name, **config)
    return model, fxweld.compile(copy.deepcopy(model), inner="eager")


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def generate_alike(eager, compiled, ids=IDS, tokens=6, is_native=True, **settings):
    """Both give the same tokens and logits, and the compiled one's steps are plans."""
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, **RECORDED, **settings}
    torch.manual_seed(1)
    expected = eager.generate(ids, **settings)
    torch.manual_seed(1)
    found, ran = profiled(compiled.generate, ids, **settings)
    assert torch.equal(found.sequences, expected.sequences)
    close(found.logits, expected.logits)
    assert is_native in (None, bool(ran["fxweld::run_plan"]))
    return found, ran


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def logits_alike(eager, compiled, ids=IDS, **arguments):
    found, ran = profiled(compiled, ids, **arguments)
    close(found.logits, eager(ids, **arguments).logits)
    assert any(name.startswith("fxweld::") for name in ran)
    return found.logits
