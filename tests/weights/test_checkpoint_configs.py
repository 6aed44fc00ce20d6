"""A config.json that does not fit its weights is refused before any memory is spent on it."""

from unittest import mock

import pytest
import torch
import transformers

import fxweld
from tests import zoo
from tests.weights.test_architectures import SIZES
from tests.weights.test_checkpoint_settings import llava
from tests.weights.test_checkpoints import assert_same_logits
from tests.weights.writers import edit_config, edit_tensors, write, write_dense

pytestmark = pytest.mark.usefixtures("without_gradients")


def assert_refused(folder, message, part=None, **changes):
    whole = (folder / "config.json").read_bytes()
    edit_config(folder, lambda config: (config[part] if part else config).update(changes))
    # It is `from_pretrained` that allocates.
    never = mock.patch.object(transformers.PreTrainedModel, "from_pretrained")
    with never, pytest.raises(ValueError, match=r"config\.json") as refusal:
        fxweld.load(folder)
    assert refusal.match(message)
    (folder / "config.json").write_bytes(whole)


def causal(model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("writer", [write, write_dense])
def test_a_wrong_size_is_named(tmp_path, writer):
    writer(tmp_path)
    sizes = {"vocab_size": 10**7, "intermediate_size": 10**9, "head_dim": 10**6}
    counts = {"num_hidden_layers": 10**9, "num_labels": 10**9, "num_attention_heads": 2**30}
    for key, value in (
        *sizes.items(),
        *counts.items(),
        ("hidden_size", 10**30),
        ("vocab_size", -5),
    ):
        assert_refused(tmp_path, f"{key} is {value}", **{key: value})
    assert_refused(
        tmp_path, r"more than \d+ tensors \(num_hidden_layers is", num_hidden_layers=4000
    )
    assert_refused(tmp_path, r"layers\.2\.\S+ is missing", num_hidden_layers=3)


def test_an_unknown_name_is_named(tmp_path):
    write_dense(tmp_path)
    for key in ("hidden_act", "model_type", "dtype"):
        assert_refused(tmp_path, f"{key} is 'novel'", **{key: "novel"})
    assert_refused(tmp_path, "rope_type is 'novel'", "rope_parameters", rope_type="novel")
    assert_refused(tmp_path, "hidden_size", hidden_size="wide")
    assert_refused(tmp_path, "num_key_value_heads is 0", num_key_value_heads=0)


def test_the_configs_within_a_config(tmp_path):
    write_dense(tmp_path, llava())
    for part, key, value in (
        ("text_config", "num_hidden_layers", 10**9),
        ("text_config", "vocab_size", 10**7),
        ("text_config", "model_type", "novel"),
        ("vision_config", "hidden_act", "novel"),
    ):
        assert_refused(tmp_path, rf"{part}\.{key} is {value!r}", part, **{key: value})


def test_a_count_within_a_list(tmp_path):
    kinds = ["global", "local"]
    write_dense(
        tmp_path,
        causal(
            "gpt_neo", num_hidden_layers=2, attention_types=[[kinds, 1]], max_position_embeddings=32
        ),
    )
    assert_refused(tmp_path, "attention_types is 1000000000", attention_types=[[kinds, 10**9]])


def test_a_table_that_no_file_stores_is_bounded_too(tmp_path):
    write_dense(tmp_path, causal("gptj", rotary_dim=16))
    assert_refused(tmp_path, r"embed_positions .*n_positions is 100000000", n_positions=10**8)


def test_experts_are_compared_as_they_will_be_stacked(tmp_path):
    dense = write_dense(tmp_path, causal("mixtral", num_key_value_heads=2, num_local_experts=3))
    assert_same_logits(fxweld.load(tmp_path), dense)
    assert_refused(tmp_path, "intermediate_size is 10000000", intermediate_size=10**7)
    assert_refused(tmp_path, "num_local_experts is 1000000", num_local_experts=10**6)
    name = "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(3, 3)}))
    with pytest.raises(ValueError, match=r"make up \S+down_proj do not fit"):
        fxweld.load(tmp_path)


def test_large_settings_that_cost_nothing_are_kept(tmp_path):
    dense = write_dense(tmp_path, zoo.build(zoo.FAMILIES["qwen2"]))
    large = {"max_position_embeddings": 10**9, "max_window_layers": 10**6}
    edit_config(tmp_path, lambda config: config.update(large))
    assert_same_logits(fxweld.load(tmp_path), dense)


def test_weights_may_be_offloaded_to_their_own_files(tmp_path):
    pytest.importorskip("accelerate")
    dense = write_dense(tmp_path)
    model = fxweld.load(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})
    assert_same_logits(model, dense)


OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    modules = tmp_path / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    dense = write(tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(tmp_path, lambda config: config.update(model_type="own", auto_map=classes))
    assert_refused(tmp_path, "model_type is 'own'.*pass trust_remote_code=True")
    model = fxweld.load(tmp_path, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert_same_logits(model, dense)
