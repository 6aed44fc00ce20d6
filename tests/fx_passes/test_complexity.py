"""The passes' work is linear in the number of layers. It is counted in calls, not timed."""

import cProfile
import pstats

import pytest
import torch
import transformers

import fxweld
from fxweld import pipeline
from fxweld.bench.decode import cache_keyword
from tests import zoo


def calls_of_the_passes(layers, mode):
    family = zoo.Family("llama", "", {"hidden_size": 96, "num_hidden_layers": layers})
    model, ids, counts = zoo.build(family), torch.randint(3, 211, (1, 2)), []
    given = {"labels": ids, "use_cache": False}
    if mode != "training":
        model.requires_grad_(False)
        given = {cache_keyword(model): transformers.StaticCache(model.config, max_cache_len=8)}
        model(ids, **given)
    if mode == "prepacked":
        fxweld.prepack(model)

    def backend(module, inputs):
        with cProfile.Profile() as profile:
            _, outcomes = pipeline.rewrite(module)
        assert sum(each.kind == "attention" and not each.reason for each in outcomes) == layers
        ours = [row[1] for key, row in pstats.Stats(profile).stats.items() if "fxweld" in key[0]]
        counts.append(sum(ours))
        return module.forward

    torch.compile(lambda: model(ids, **given)[0], backend=backend, fullgraph=True)()
    return counts[0]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["training", "decoding", "prepacked"])
def test_each_layer_adds_the_same_work(mode):
    one, two, three = (calls_of_the_passes(layers, mode) for layers in (1, 2, 3))
    assert three - two == pytest.approx(two - one, rel=0.002)
