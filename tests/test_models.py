"""Real model families: what fuses in each, and that the tokens are eager's."""

import copy

import pytest
import torch
import transformers

import fxweld
from fxweld.proof.accuracy import expect_close
from tests import zoo
from tests.support import profiled

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def left_padded():
    ids = torch.randint(3, 211, (2, 7))
    ids[1, :3] = 0
    return {"input_ids": ids, "attention_mask": ids.ne(0).long()}


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", zoo.FAMILIES)
def test_family(name, dtype):
    family, inputs = zoo.FAMILIES[name], left_padded()
    model, backend = zoo.build(family, dtype), fxweld.Backend("eager", strict=True)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    compiled(**inputs)
    actual, ran = profiled(compiled, **inputs)
    (report,) = backend.reports
    assert report.count("gated_mlp") == ran["fxweld::gated_mlp_out"] == family.gated_mlps
    assert report.count("linear") == ran["fxweld::linear_out"] == family.linears
    assert not ran["aten::linear"] + ran["aten::addmm"]

    outputs = actual, model(**inputs), copy.deepcopy(model).float()(**inputs)
    logits = [output.logits[inputs["attention_mask"].bool()] for output in outputs]
    if dtype == torch.float32:
        torch.testing.assert_close(logits[0], logits[1], atol=2e-5, rtol=1e-5)
    else:
        expect_close(*logits)


@pytest.mark.parametrize(("name", "cache"), [("phi3", "static"), ("gpt2", "dynamic")])
def test_generate_through_inductor(name, cache):
    family, inputs = zoo.FAMILIES[name], left_padded()
    model, backend = zoo.build(family), fxweld.Backend(strict=True)
    settings = {**inputs, "min_new_tokens": 8, "max_new_tokens": 8, "cache_implementation": cache}
    expected = model.generate(**settings)
    model.compile(backend=backend)
    assert torch.equal(model.generate(**settings), expected)
    for report in backend.reports:
        assert (report.count("gated_mlp"), report.count("linear")) == (
            family.gated_mlps,
            family.linears,
        )


@torch.no_grad()
def test_t5_gated_gelu_with_dynamic_shapes():
    config = transformers.T5Config(
        vocab_size=211, d_model=32, d_ff=48, num_layers=1, feed_forward_proj="gated-gelu"
    )
    model, ids = transformers.T5EncoderModel(config).eval(), torch.randint(3, 211, (2, 5))
    backend = fxweld.Backend("aot_eager", strict=True)
    actual = torch.compile(model, backend=backend, dynamic=True)(ids)
    torch.testing.assert_close(actual[0], model(ids)[0])
    assert sum(report.count("gated_mlp") for report in backend.reports) == 1


@pytest.mark.download
def test_smollm_generates_eagers_tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    questions = [
        "Why is the sky blue?",
        "Name three rivers of Europe, and say where each one ends.",
    ]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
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
    # The prompt has more than 32 rows everywhere but in the head.
    assert (ran["fxweld::gated_mlp_out"], ran["fxweld::linear_out"]) == (32 * 30, 31 * 121 + 1)
