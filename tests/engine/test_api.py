"""What `fxweld.compile` takes, and what can still be done with the model."""

import copy
import inspect
import io

import pytest
import torch
import transformers

import fxweld
from tests.engine import architectures
from tests.engine.support import IDS, MASK, build, close, generate_alike, logits_alike, pair
from tests.support import profiled


def test_it_is_in_place_and_can_be_undone():
    model = build()
    before, signature = dict(vars(model)), inspect.signature(model.forward)
    assert fxweld.compile(fxweld.compile(model)) is model
    assert inspect.signature(model.forward) == signature
    assert profiled(model, IDS)[1]["fxweld::attention_out"] == 2
    assert fxweld.uncompile(model) is model
    assert vars(model) == before
    assert not profiled(model, IDS)[1]["fxweld::attention_out"]


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a model, not function"):
        fxweld.compile(lambda x: x)
    with pytest.raises(ValueError, match="Unknown kind"):
        fxweld.compile(build(), disable=["nothing"])


def test_copies_are_compiled_and_apart(tmp_path):
    eager, compiled = pair()
    generate_alike(eager, compiled)
    file = io.BytesIO()
    torch.save(compiled, file)
    copies = copy.deepcopy(compiled), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled.save_pretrained(tmp_path)
    compiled.lm_head.weight.zero_()
    for each in copies:
        generate_alike(eager, each)
    close(fxweld.load(tmp_path)(IDS).logits, eager(IDS).logits)


def test_explain_reports_each_program_or_why_there_is_none():
    _, compiled = pair()
    report = fxweld.explain(compiled.generate, IDS, max_new_tokens=3)
    assert [report.count(kind) for kind in ("program", "attention", "rotary")] == [2, 4, 4]
    assert "model.layers.0-1.mlp: fused" in str(fxweld.explain(compiled, IDS))
    with torch.device("cpu"):
        report = fxweld.explain(compiled, IDS)
    assert "LlamaForCausalLM: declined: it runs under a torch mode" in str(report)


def test_strict():
    model = fxweld.compile(build().double(), strict=True)
    for _ in range(2):
        with pytest.raises(fxweld.DeclinedError, match=r"no kernels for torch\.float64"):
            model(IDS)


def test_any_other_module_takes_the_ordinary_backend():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    layer, x = Layer(8, 8), torch.randn(2, 8)
    expected = layer(x)
    with pytest.warns(UserWarning, match="it holds no transformers model"):
        fxweld.compile(layer, inner="eager")
    found, ran = profiled(layer, x)
    close(found, expected)
    assert ran["fxweld::linear_out"]
    assert not profiled(fxweld.uncompile(layer), x)[1]["fxweld::linear_out"]


def test_torch_compile_over_it():
    eager, compiled = pair()
    logits_alike(eager, torch.compile(compiled, backend=fxweld.Backend("eager"), fullgraph=True))


def test_int4_steps_are_one_plan():
    eager = build(tie_word_embeddings=True)
    fxweld.quantize(eager, "int4", group_size=32, activations=None)
    _, ran = generate_alike(eager, fxweld.compile(copy.deepcopy(eager)))
    assert (ran["fxweld::run_plan"], ran["fxweld::quant_gated_mlp_fused_out"]) == (4, 12)


def test_prepacked_weights_are_repacked():
    eager, compiled = pair()
    fxweld.prepack(compiled)
    for _ in range(2):
        _, ran = generate_alike(eager, compiled)
        assert ran["fxweld::packed_linear_fused_out"]
        for model in (eager, compiled):
            model.lm_head.weight.neg_()


@pytest.mark.slow
def test_adapters():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    eager = peft.get_peft_model(build(), config)
    eager.add_adapter("other", config)
    compiled = fxweld.compile(copy.deepcopy(eager.eval()))
    found = [generate_alike(eager, compiled)[0]]
    eager.set_adapter("other"), compiled.set_adapter("other")
    found.append(generate_alike(eager, compiled)[0])
    with eager.disable_adapter(), compiled.disable_adapter():
        found.append(generate_alike(eager, compiled)[0])
    assert len({each.logits[0].sum().item() for each in found}) == 3
    logits_alike(eager, compiled)
    generate_alike(eager.merge_and_unload(), compiled.merge_and_unload())


@pytest.mark.slow
def test_an_encoder_decoder(traces):
    eager = architectures.build("t5", is_causal=False)
    eager.config.decoder_start_token_id = 0
    compiled = fxweld.compile(copy.deepcopy(eager))
    ids, start = IDS % 200, {"decoder_start_token_id": 0}
    generate_alike(eager, compiled, ids, attention_mask=MASK.flip(1), **start)
    count = len(traces)
    generate_alike(eager, compiled, ids[:1, :4], **start)
    generate_alike(eager, compiled, ids, num_beams=2, **start)
    assert len(traces) == count
    assert profiled(compiled.get_encoder(), ids)[1]["fxweld::attention_out"] == 4
    logits_alike(eager, compiled, ids, labels=ids[:, :5].contiguous())


@pytest.mark.slow
def test_a_vision_language_model():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.1}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=220, **sizes),
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=16),
        image_token_id=215,
    )
    eager = transformers.LlavaForConditionalGeneration(config).eval()
    compiled = fxweld.compile(copy.deepcopy(eager))
    ids = torch.cat([torch.full((3, 4), 215), IDS], 1)
    for _ in range(2):
        _, ran = generate_alike(eager, compiled, ids, pixel_values=torch.randn(3, 3, 32, 32))
        assert ran["fxweld::gated_mlp_fused_out"] == 12
