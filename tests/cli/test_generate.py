import io
import re
import shutil
import signal

import pytest
import torch
import transformers

import fxweld
from fxweld.cli import answers, main
from tests import zoo
from tests.engine import architectures
from tests.support import profiled, python

TURNS = "{% for m in messages %}w9 {{ m.content }} w8 {% endfor %}w7"


def words(ids):
    # The tokenizer's one special token, w2, is not printed.
    return [f"w{i}" for i in ids if i != 2]


def continued(model, prompt, count, **settings):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, **settings)[0].tolist()


@pytest.fixture
def own_folder(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.mark.parametrize(("template", "prompt"), [(True, [9, 50, 60, 8]), (False, [50, 60])])
def test_generate(own_folder, capsys, template, prompt):
    if not template:
        (own_folder / "chat_template.jinja").unlink()
    status, ran = profiled(main, ["generate", str(own_folder), "w50 w60", "--max-new-tokens", "6"])
    out, err = capsys.readouterr()
    assert (status, ran["fxweld::run_plan"]) == (0, 4)
    assert out.split() == words(continued(fxweld.load(own_folder), prompt, 6)[len(prompt) :])
    assert re.search(r"6 tokens; .* [\d.]+ tokens/s, [\d.]+ GB/s\n$", err)


def test_speculating(own_folder, capsys):
    prompt = " ".join(["w50 w60 w70"] * 4)
    command = ["generate", str(own_folder), prompt, "--max-new-tokens", "40"]
    assert main(command) == 0
    expected = capsys.readouterr().out
    assert main([*command, "--speculate"]) == 0
    out, err = capsys.readouterr()
    assert out == expected
    assert re.search(r"\d+% of \d+ guesses accepted", err)


def test_sampling_with_a_system_message(own_folder, capsys):
    (own_folder / "chat_template.jinja").write_text(TURNS)
    options = "--system", "w30", "--temperature", "0.8", "--top-p", "0.9", "--seed", "3"
    assert main(["generate", str(own_folder), "w50", "--max-new-tokens", "6", *options]) == 0
    model, settings = fxweld.load(own_folder), {"temperature": 0.8, "top_p": 0.9, "top_k": 0}
    torch.manual_seed(3)
    expected = continued(model, [9, 30, 8, 9, 50, 8, 7], 6, do_sample=True, **settings)
    assert capsys.readouterr().out.split() == words(expected[7:])


@pytest.mark.parametrize(
    "option", ["--temperature=-1", "--temperature=nan", "--top-p=0", "--seed=x"]
)
def test_bad_options(folder, capsys, option):
    with pytest.raises(SystemExit):
        main(["chat", str(folder), option])
    assert "must be" in capsys.readouterr().err


@pytest.mark.slow
def test_generate_with_an_encoder_decoder(own_folder, capsys):
    model = architectures.build("t5", is_causal=False)
    model.generation_config.decoder_start_token_id = 0
    model.save_pretrained(own_folder)
    assert main(["generate", str(own_folder), "w50", "--max-new-tokens", "4"]) == 0
    assert capsys.readouterr().out.split() == words(continued(model, [9, 50, 8], 4)[1:])


@pytest.mark.slow
def test_generate_with_quantized_weights(folder, capsys):
    options = "--max-new-tokens", "4", "--quantize", "int4", "--activations", "none"
    _, ran = profiled(main, ["generate", str(folder), "w50", *options, "--skip", "lm_head"])
    model = fxweld.load(folder)
    fxweld.quantize(model, "int4", activations=None, skip="lm_head")
    assert capsys.readouterr().out.split() == words(continued(model, [9, 50, 8], 4)[3:])
    assert (ran["fxweld::quant_gated_mlp_fused_out"], ran["fxweld::linear_fused_out"]) == (8, 4)


@pytest.mark.slow
def test_the_first_screen_is_ours(folder):
    lines = python("-m", "fxweld", "generate", folder, "w5", "--max-new-tokens", "2").stderr
    said = [line for line in lines.splitlines() if line and not line.startswith("Loading")]
    assert [line.split(";")[0] for line in said] == ["2 tokens"]


def chat(folder, monkeypatch, capsys, questions, *options):
    (folder / "chat_template.jinja").write_text(TURNS)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(questions)))
    assert main(["chat", str(folder), "--max-new-tokens", "5", *options]) == 0
    out, err = capsys.readouterr()
    return [line.split() for line in out.splitlines()], err


def answers_to(folder, questions):
    """Eager's answers, each from the whole conversation and an empty cache."""
    model, tokenizer = fxweld.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    history, found = "", []
    for question in questions:
        history += f"w9 {question} w8 "
        prompt = tokenizer(f"{history}w7").input_ids
        found.append(words(continued(model, prompt, 5)[len(prompt) :]))
        history += f"w9 {' '.join(found[-1])} w8 "
    return found


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_chat_keeps_its_cache(own_folder, monkeypatch, capsys, name):
    model, questions, lengths = zoo.build(zoo.FAMILIES[name]), ["w50 w60", "w70", "w80"], []
    model.save_pretrained(own_folder)
    prefill = transformers.GenerationMixin._prefill

    def noting(self, ids, config, arguments, *rest, **more):
        cache = next(each for each in arguments.values() if isinstance(each, transformers.Cache))
        lengths.append(cache.get_seq_length())
        return prefill(self, ids, config, arguments, *rest, **more)

    expected = answers_to(own_folder, questions)
    monkeypatch.setattr(transformers.GenerationMixin, "_prefill", noting)
    assert chat(own_folder, monkeypatch, capsys, questions)[0] == expected
    # This template spells an earlier answer anew, and a full window cannot be cropped.
    assert lengths == ([0, 4, 15] if name == "llama" else [0, 0, 0])


def test_a_full_context_drops_the_oldest_turns(own_folder, monkeypatch, capsys):
    questions = ["w5 " * 200, "w6 " * 300, "w7 " * 100]
    found, err = chat(own_folder, monkeypatch, capsys, questions)
    assert found == answers_to(own_folder, questions[:1]) + answers_to(own_folder, questions[2:])
    assert "That message comes to 303 tokens, and the model takes 256." in err
    assert "The context is full, so the oldest turn is dropped." in err


def test_bytes_that_are_no_text(own_folder, monkeypatch, capsys):
    found, err = chat(own_folder, monkeypatch, capsys, ["caf\udce9", "w50"])
    assert found == answers_to(own_folder, ["w50"])
    assert "not text in UTF-8" in err
    with pytest.raises(SystemExit, match="2"):
        main(["generate", str(own_folder), "caf\udce9"])
    assert "must be text in UTF-8" in capsys.readouterr().err


def test_ctrl_c_ends_an_answer_and_not_the_chat(own_folder, monkeypatch, capsys):
    put, count = answers.Speaker.put, iter(range(100))

    def interrupted(self, tokens):
        if next(count) == 1:
            signal.raise_signal(signal.SIGINT)
        put(self, tokens)

    monkeypatch.setattr(answers.Speaker, "put", interrupted)
    found, _ = chat(own_folder, monkeypatch, capsys, ["w50", "w60"])
    assert list(map(len, found)) == [2, 5]
