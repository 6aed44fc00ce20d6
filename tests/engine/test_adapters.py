"""A compiled model with PEFT's adapters: decoding, switching them, and tuning over checkpoints."""

import copy
import functools
import itertools

import pytest
import torch

import fxweld
from fxweld.weights.layers import QuantLinear, dequantized
from tests.engine.support import IDS, build, generate_alike, logits_alike
from tests.engine.test_training import pair, steps_alike, with_lora
from tests.weights import test_float_checkpoints, writers
from tests.weights.gguf_files.write import FOLDER

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def packed():
    model = build(intermediate_size=192)
    fxweld.quantize(model, "int4", group_size=32, activations=None)
    return model


@pytest.mark.parametrize("make", [build, packed])
def test_a_decode_step_with_an_adapter_is_one_call(make):
    eager = with_lora(make(), lora_dropout=0.1).eval()
    compiled = fxweld.compile(copy.deepcopy(eager), strict=True)
    _, few, more = (generate_alike(eager, compiled, tokens=count)[1] for count in (4, 4, 5))
    assert more["fxweld::run_plan"] - few["fxweld::run_plan"] == 1
    added = more["fxweld::add_lora_out"] - few["fxweld::add_lora_out"]
    assert added == 4 * eager.config.num_hidden_layers


def test_loading_and_switching_adapters(tmp_path):
    base = packed()
    with_lora(copy.deepcopy(base)).save_pretrained(tmp_path / "first")
    with_lora(copy.deepcopy(base), r=2, target_modules=None).save_pretrained(tmp_path / "second")
    bases = dequantized(base), fxweld.compile(copy.deepcopy(base))
    models = [peft.PeftModel.from_pretrained(each, tmp_path / "first") for each in bases]
    seen = [logits_alike(*models)]
    for model in models:
        model.load_adapter(tmp_path / "second", "second")
        model.set_adapter("second")
    seen.append(logits_alike(*models))
    generate_alike(*models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        seen.append(logits_alike(*models))
    for model in models:
        model.set_adapter("default")
    assert torch.equal(logits_alike(*models), seen[0])
    assert not any(torch.allclose(a, b) for a, b in itertools.pairwise(seen))


def floats(form, folder):
    test_float_checkpoints.write(folder, *test_float_checkpoints.FORMS[form])


WRITERS = {
    "gptq": functools.partial(writers.write, shuffled=True),
    "awq": functools.partial(writers.write, method="awq"),
    "compressed-tensors": lambda folder: fxweld.save(packed(), folder),
    **{form: functools.partial(floats, form) for form in test_float_checkpoints.FORMS},
}


@pytest.mark.parametrize("name", [*WRITERS, "Q4_0.gguf", "Q4_K_M.gguf", "IQ4_XS.gguf"])
@pytest.mark.sampled(count=4)
def test_lora_trains_over_a_checkpoint_and_merges(name, tmp_path):
    if name in WRITERS:
        WRITERS[name](tmp_path)
    model = fxweld.load(tmp_path if name in WRITERS else FOLDER / name, dtype=torch.float32)
    model = with_lora(model, target_modules=r".*(attn|mlp|shared_expert)\.\w+_proj").train()
    eager, ids = dequantized(model), IDS % model.config.vocab_size
    with torch.enable_grad():
        ran = steps_alike(eager, fxweld.compile(model), lambda m: m(ids, labels=ids).loss)
    assert ran["fxweld::quant_gated_mlp_backward"] == model.config.num_hidden_layers
    with pytest.warns(UserWarning, match="rounding again"):
        merged = [each.merge_and_unload() for each in (model, eager)]
    own, expected = (each.model.layers[0].self_attn.q_proj for each in merged)
    assert isinstance(own, QuantLinear)
    assert (own.weight.dense() - expected.weight).norm() < 0.15 * expected.weight.norm()


def test_an_adapter_on_a_bare_parameter_trains_in_eager_and_says_so():
    eager, compiled = pair(with_lora(build("qwen2_moe")))
    with torch.enable_grad(), pytest.warns(UserWarning, match="runs Qwen2MoeDecoderLayer in eager"):
        steps_alike(eager, compiled)
