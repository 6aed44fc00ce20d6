"""What `save` accepts, `load` opens; and no kill leaves a folder that opens as neither model."""

import contextlib
import copy
import functools
import json
import math
import os
import re
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

import fxweld

pytestmark = pytest.mark.usefixtures("without_gradients")
IDS = torch.arange(3, 8)[None]
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}
COMPILE = functools.partial(torch.compile, backend="eager")


def llama(kind=transformers.LlamaForCausalLM, scheme=None, **settings):
    model = kind(transformers.LlamaConfig(**SIZES | settings)).eval()
    if scheme:
        fxweld.quantize(model, scheme, activations=None)
    return model


def opens_as(folder, *models):
    found = fxweld.load(folder)(IDS).logits
    return any(torch.equal(found, model(IDS).logits) for model in models)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("scheme", [None, "int8"])
@pytest.mark.parametrize("wrap", [COMPILE, checkpoint_wrapper])
def test_wrappers_are_left_out_at_any_depth(tmp_path, wrap, scheme):
    plain = llama(scheme=scheme, tie_word_embeddings=True)
    model = copy.deepcopy(plain)
    mlp = model.model.layers[0].mlp
    mlp.up_proj, model.lm_head = wrap(mlp.up_proj), wrap(model.lm_head)
    model.model.layers[0] = wrap(model.model.layers[0])
    model.model = wrap(model.model)
    fxweld.save(COMPILE(model), tmp_path)
    assert opens_as(tmp_path, plain)


class Renamed(transformers.LlamaForSequenceClassification):
    def describe(self):
        return "It adds a method, and overrides none."


class Doubled(transformers.LlamaForCausalLM):
    def forward(self, ids):
        return 2 * super().forward(ids).logits


def test_a_subclass_is_saved_as_its_base_unless_it_overrides_a_method(tmp_path):
    with pytest.raises(ValueError, match=r"the model: it is a \S*Doubled, and would load as"):
        fxweld.save(llama(Doubled), tmp_path)
    fxweld.save(model := llama(Renamed), tmp_path)
    assert opens_as(tmp_path, model)


def test_changes_that_load_reproduces_are_accepted(tmp_path):
    model = llama(tie_word_embeddings=True)
    model.resize_token_embeddings(40, mean_resizing=False)
    model.lm_head.weight = nn.Parameter(torch.randn(40, 32))
    model.config.pad_token_id, model.config.use_cache = 2, False
    model.gradient_checkpointing_enable()
    fxweld.prepack(model)
    fxweld.save(model, tmp_path)
    assert opens_as(tmp_path, model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rope_that_was_cast_or_has_grown_is_accepted(tmp_path, dtype):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e9}
    model = llama(max_position_embeddings=2, rope_parameters=rope).to(dtype)
    model(IDS)
    fxweld.save(model, tmp_path)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_load_takes_a_configs_path_and_a_dict_of_dtypes(tmp_path, scheme):
    fxweld.save(model := llama(scheme=scheme), tmp_path)
    model.config.rms_norm_eps = 0.25
    model.config.save_pretrained(other := tmp_path / "other")
    for path in (str(other), other / "config.json"):
        loaded = fxweld.load(tmp_path, config=path, dtype={"": torch.bfloat16})
        assert (loaded.config.rms_norm_eps, loaded.dtype) == (0.25, torch.bfloat16)


def inject_lora(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"]), model)


def overflow_scales(model):
    fxweld.quantize(model, "int8")
    model.lm_head.weight.scales[0] = math.inf


REFUSALS = {
    "lm_head: it is a peft": inject_lora,
    "lm_head.parametrizations: its config describes no": lambda model: (
        parametrizations.weight_norm(model.lm_head)
    ),
    "lm_head.weight_orig: its config describes no": lambda model: (
        prune.l1_unstructured(model.lm_head, "weight", 0.5)
    ),
    "lm_head: it is a torch.nn.parallel": lambda model: (
        setattr(model, "lm_head", nn.DataParallel(model.lm_head))
    ),
    "model.layers.0.mlp.act_fn: it is a torch.nn.modules.activation.ReLU": lambda model: (
        setattr(model.model.layers[0].mlp, "act_fn", nn.ReLU())
    ),
    "value_head: its config describes no": lambda model: (
        model.add_module("value_head", nn.Linear(32, 1))
    ),
    "model.layers.0: it is missing": lambda model: model.model.layers.pop(0),
    "lm_head.weight: it has shape [7, 32]": lambda model: (
        setattr(model, "lm_head", nn.Linear(32, 7, bias=False))
    ),
    "lm_head.bias: its config describes no": lambda model: (
        setattr(model, "lm_head", nn.Linear(32, 32))
    ),
    "model.norm.variance_epsilon: it is 0.5": lambda model: (
        setattr(model.model.norm, "variance_epsilon", 0.5)
    ),
    "lm_head.weight: it is on the meta device": lambda model: model.lm_head.to("meta"),
    "model.norm.weight: it is torch.float32, and would load as torch.bfloat16": lambda model: (
        model.bfloat16().model.norm.float()
    ),
    "model.rotary_emb.original_inv_freq: its config's rope_parameters": lambda model: (
        model.config.rope_parameters.update(rope_theta=10010.0)
    ),
    "lm_head.weight: its scales are not finite": overflow_scales,
    "generation_config": lambda model: setattr(model.generation_config, "max_new_tokens", -1),
    "config: transformers cannot use it": lambda model: (
        setattr(model.config, "hidden_act", "unknown")
    ),
}  # fmt: skip


@pytest.mark.parametrize("message", REFUSALS)
def test_what_would_not_load_is_refused_by_name(tmp_path, message):
    REFUSALS[message](model := llama())
    with pytest.raises(ValueError, match=re.escape(f"Cannot save {message}")):
        fxweld.save(model, tmp_path / "new")
    assert not contents(tmp_path)


def test_an_adapters_folder_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        fxweld.save(llama(), tmp_path)
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_no_new_folder(tmp_path):
    full = mock.patch.object(safetensors.torch, "save_file", side_effect=OSError("full"))
    with full, pytest.raises(OSError, match="full"):
        fxweld.save(llama(), tmp_path / "a" / "b")
    assert not contents(tmp_path)


def kills(model, folder):
    """Saves, and returns a copy of the folder in each state that a kill could have left."""
    states, busy = {}, []

    def take_copy():
        if not busy and (state := repr(sorted(contents(folder).items()))) not in states:
            busy.append(True)
            states[state] = shutil.copytree(folder, f"{folder}-{len(states)}")
            busy.clear()

    def after_copy(step):
        def run(*args, **kwargs):
            take_copy()
            return step(*args, **kwargs)

        return run

    with contextlib.ExitStack() as stack:
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync", "sendfile"):
            stack.enter_context(mock.patch.object(os, name, after_copy(getattr(os, name))))
        fxweld.save(model, folder)
    return [folder.with_name(os.path.basename(copied)) for copied in states.values()]


def outcome(folder, old, new):
    """Where `load` says how to finish, that must give the new model."""
    try:
        return "old" if old and opens_as(folder, old) else opens_as(folder, *new) and "new"
    except ValueError as error:
        message = str(error)
    assert "was interrupted" in message
    if not (advice := re.search(r"fxweld\.load\('(.*?)'\)", message)):
        return "nothing"
    assert opens_as(advice[1], *new)
    return "unfinished"


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(tmp_path):
    folder, old, new = tmp_path / "model", llama(), llama(scheme="int8", rms_norm_eps=0.1)
    old.save_pretrained(folder, max_shard_size="20KB")
    left = {each: outcome(each, old, [new]) for each in kills(new, folder)}
    assert list(dict.fromkeys(left.values())) == ["old", "unfinished", "new"]

    cut = [each for each, result in left.items() if result == "unfinished"][-1]
    recovered = fxweld.load(cut / ".unfinished-save")
    again = {outcome(each, None, [new]) for each in kills(recovered, cut)}
    assert again == {"unfinished", "new"}
    for each in (folder, cut):
        assert opens_as(each, new)
        assert sorted(os.listdir(each)) == [
            "config.json",
            "generation_config.json",
            "model.safetensors",
        ]


def test_a_kill_of_the_first_save(tmp_path):
    (folder := tmp_path / "model").mkdir()
    new = llama()
    left = [each for each in kills(new, folder) if os.listdir(each)]
    results = [outcome(each, None, [new]) for each in left]
    assert list(dict.fromkeys(results)) == ["nothing", "unfinished", "new"]


def test_dead_drafts_are_removed_and_a_running_saves_is_not(tmp_path):
    (tmp_path / ".saving-dead").mkdir()
    (tmp_path / ".saving-dead" / "model.safetensors").touch()
    slow, quick, write = llama(), llama(), safetensors.torch.save_file

    def write_and_be_overtaken(*args):
        write(*args)
        with mock.patch.object(safetensors.torch, "save_file", write):
            fxweld.save(quick, tmp_path)

    with mock.patch.object(safetensors.torch, "save_file", write_and_be_overtaken):
        fxweld.save(slow, tmp_path)
    assert opens_as(tmp_path, slow)
    assert not list(tmp_path.glob(".*"))


def test_files_that_are_mapped_or_linked_are_not_written_through(tmp_path):
    cache, folder, old = tmp_path / "cache", tmp_path / "model", llama()
    fxweld.save(old, cache)
    shutil.copytree(cache, folder, copy_function=os.symlink)
    mapped = fxweld.load(folder)
    fxweld.save(llama(rms_norm_eps=0.1), folder)
    assert opens_as(cache, old)
    assert torch.equal(mapped(IDS).logits, old(IDS).logits)
    assert json.loads((folder / "config.json").read_text())["rms_norm_eps"] == 0.1
