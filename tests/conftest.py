import os
from unittest import mock

import pytest
import torch

from fxweld.lowerings.lowering import forget_plans

pytest_plugins = ["tests.sampling"]


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """What the user has measured must not choose a test's tiles."""
    with mock.patch.dict(os.environ, FXWELD_CACHE_DIR=str(tmp_path_factory.mktemp("measured"))):
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    forget_plans()


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A two-layer Llama whose tokenizer has a chat template and the words w0 to w210."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    from tests import zoo

    path = tmp_path_factory.mktemp("model")
    zoo.build(zoo.FAMILIES["llama"]).save_pretrained(path)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(211)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    tokenizer.chat_template = "w9 {{ messages[0].content }} w8"
    tokenizer.save_pretrained(path)
    return path
