"""Files that the release at commit ec71627 wrote still open, and give that release's outputs.

released/write.py wrote them at that commit. Do not write them again with newer code.
"""

import pytest
import torch

import fxweld
from fxweld.weights.prepack import PrepackedLinear
from tests.weights.released.write import FOLDERS, HERE, IDS, layers, prepacked

pytestmark = pytest.mark.usefixtures("without_gradients")


def assert_released_output(found, name):
    torch.testing.assert_close(found, torch.load(HERE / "outputs.pt")[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scheme", FOLDERS)
def test_a_saved_folder(scheme):
    model = fxweld.load(HERE / scheme)
    assert_released_output(model(IDS).logits, f"{scheme}/")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == FOLDERS[scheme]


@pytest.mark.parametrize("name", [*FOLDERS, "prepacked"])
def test_a_state_dict(name):
    model = prepacked() if name == "prepacked" else layers(name)
    model.load_state_dict(torch.load(HERE / "states.pt")[name])
    assert_released_output(model(IDS), name)


@pytest.mark.parametrize("name", [*FOLDERS, "prepacked"])
def test_a_pickle(name):
    model = torch.load(HERE / "pickles.pt", weights_only=False)[name]
    assert_released_output(model(IDS), name)
    if name == "prepacked":
        assert isinstance(model[1], PrepackedLinear)
        fxweld.refresh(model)
    else:
        assert model[0].weight is model[-1].weight
    assert_released_output(torch.compile(model, backend=fxweld.Backend("eager"))(IDS), name)
