"""Real model families: what fuses in each, and that the tokens are eager's."""

import copy

import pytest
import torch
import transformers

import fxweld
from fxweld.proof.accuracy import expect_close
from tests import zoo
from tests.support import launches, profiled

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def left_padded():
    ids = torch.randint(3, 211, (2, 7))
    ids[1, :3] = 0
    return {"input_ids": ids, "attention_mask": ids.ne(0).long()}


# transformers has no SDPA with a soft cap or with sinks.
SETTINGS = [
    (name, attention)
    for name in zoo.FAMILIES
    for attention in ("sdpa", "eager")
    if attention == "eager" or name not in ("gemma2", "gpt_oss")
]


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "attention"), SETTINGS)
@pytest.mark.sampled
def test_family(name, attention, dtype):
    family, inputs = zoo.FAMILIES[name], left_padded()
    model, backend = zoo.build(family, dtype, attention), fxweld.Backend("eager", strict=True)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    compiled(**inputs)
    actual, ran = profiled(compiled, **inputs)
    (report,) = backend.reports
    assert report.count("gated_mlp") == launches(ran, "gated_mlp") == family.gated_mlps
    assert report.count("linear") == launches(ran, "linear") + family.saved == family.linears
    assert report.count("attention") == launches(ran, "attention") == family.attentions
    assert report.count("rotary") == launches(ran, "rotary") == family.rotaries
    experts = launches(ran, "experts") + launches(ran, "grouped_linear")
    assert report.count("experts") == experts == family.experts
    assert min(report.count("norm"), report.count("epilogue")) > 0
    assert not ran["aten::linear"] + ran["aten::addmm"]

    outputs = actual, model(**inputs), copy.deepcopy(model).float()(**inputs)
    logits = [output.logits[inputs["attention_mask"].bool()] for output in outputs]
    if dtype == torch.float32:
        torch.testing.assert_close(logits[0], logits[1], atol=2e-5, rtol=1e-5)
    else:
        expect_close(*logits)


@pytest.mark.parametrize(
    ("name", "cache", "attention", "inner"),
    [
        ("phi3", "static", "sdpa", "inductor"),
        ("gpt2", "dynamic", "eager", "inductor"),
        ("gemma2", "static", "eager", "aot_eager"),
        ("mistral", "dynamic", "sdpa", "aot_eager"),
        ("gpt_oss", "dynamic", "eager", "eager"),
        ("deepseek_v3", "dynamic", "sdpa", "eager"),
    ],
)
@pytest.mark.sampled(count=2)
@pytest.mark.slow
def test_generate(name, cache, attention, inner):
    family, inputs = zoo.FAMILIES[name], left_padded()
    model, backend = zoo.build(family, attention=attention), fxweld.Backend(inner, strict=True)
    settings = {**inputs, "min_new_tokens": 8, "max_new_tokens": 8, "cache_implementation": cache}
    expected = model.generate(**settings)
    model.compile(backend=backend)
    assert torch.equal(model.generate(**settings), expected)
    for report in backend.reports:
        counts = [report.count(kind) for kind in ("gated_mlp", "linear", "attention")]
        assert counts == [family.gated_mlps, family.linears, family.attentions]


@pytest.mark.parametrize(("name", "attention"), SETTINGS)
@pytest.mark.sampled(count=5)
@pytest.mark.slow
def test_family_trains(name, attention):
    family, inputs = zoo.FAMILIES[name], left_padded()
    model = zoo.build(family, attention=attention).requires_grad_()
    model.loss_type = "ForCausalLM"  # GPT-2 names none, and the warning would break the graph
    labels = inputs["input_ids"].where(inputs["attention_mask"].roll(1, 1).bool(), -100)
    labels[1, :4] = -100

    def loss():
        return model(**inputs, labels=labels, use_cache=False).loss

    backend, parameters = fxweld.Backend("aot_eager", strict=True), list(model.parameters())
    results = torch.compile(loss, backend=backend, fullgraph=True)(), loss()
    gradients = [torch.autograd.grad(each, parameters, allow_unused=True) for each in results]
    torch.testing.assert_close(*zip(results, gradients, strict=True), atol=2e-5, rtol=1e-4)
    kinds = "gated_mlp", "linear_cross_entropy", "attention"
    # The backward kernel takes one width for Q and V.
    attentions = 0 if (name, attention) == ("deepseek_v3", "sdpa") else family.attentions
    assert list(map(backend.reports[0].count, kinds)) == [family.gated_mlps, 1, attentions]


@torch.no_grad()
def test_t5_gated_gelu_with_dynamic_shapes():
    config = transformers.T5Config(
        vocab_size=211, d_model=32, d_ff=48, num_layers=1, feed_forward_proj="gated-gelu"
    )
    model, ids = transformers.T5EncoderModel(config).eval(), torch.randint(3, 211, (2, 5))
    backend = fxweld.Backend("aot_eager", strict=True)
    actual = torch.compile(model, backend=backend, dynamic=True)(ids)
    torch.testing.assert_close(actual[0], model(ids)[0])
    for kind in ("gated_mlp", "attention"):
        assert sum(report.count(kind) for report in backend.reports) == 1


@pytest.mark.download
@pytest.mark.slow
def test_smollm_generates_eagers_tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    texts = ["The sky is blue because", "Three rivers of Europe, and where each one ends:"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()
    settings = {
        **inputs,
        "max_new_tokens": 32,
        "do_sample": False,
        "cache_implementation": "static",
    }
    expected = model.generate(**settings)

    backend = fxweld.Backend(strict=True)
    model.compile(backend=backend, dynamic=False)
    assert torch.equal(model.generate(**settings), expected)
    _, ran = profiled(model.generate, **settings)
    assert (backend.reports[-1].count("gated_mlp"), backend.reports[-1].count("linear")) == (
        30,
        121,
    )
    assert backend.reports[-1].count("attention") == 30
    # A step is one call, and a layer five launches.
    assert backend.reports[-1].count("sequence") == 1
    assert launches(ran, "gated_mlp") == launches(ran, "rotary") == 32 * 30
    assert launches(ran, "linear") == 32 * 61


def _text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: The house is small.", "The capital of France is"]
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def _tone(name):
    sound = torch.sin(torch.arange(16_000) * 0.17).numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    return {**extractor(sound, sampling_rate=16_000, return_tensors="pt"), "language": "en"}


@pytest.mark.download
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("name", "kind", "inputs", "attentions"),
    [
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", _text, 16),
        ("openai-community/gpt2", "AutoModelForCausalLM", _text, 12),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", _tone, 8),
    ],
)
@pytest.mark.slow
@pytest.mark.sampled(count=1)
def test_pretrained_attention(name, kind, inputs, attentions, attention):
    model = getattr(transformers, kind).from_pretrained(
        name, dtype=torch.float32, attn_implementation=attention
    )
    settings = {**inputs(name), "min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    expected = model.generate(**settings)
    backend = fxweld.Backend("eager", strict=True)
    model.compile(backend=backend)
    if model.config.is_encoder_decoder:
        model.get_encoder().compile(backend=backend)
    assert torch.equal(model.generate(**settings), expected)
    assert backend.reports[-1].count("attention") == attentions
