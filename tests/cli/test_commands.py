import json
import re
import shutil

import pytest
import torch
import transformers

from fxweld import tracing
from fxweld.bench import decode, generate
from fxweld.cli import main, page
from fxweld.cli.graph_view import GraphView
from fxweld.proof.op_db import OP_DB
from tests.support import python


def test_explain(folder, capsys):
    assert main(["explain", str(folder)]) == 0
    prompt, decode = capsys.readouterr().out.split("The decode step's graph")
    assert "layers.0-1.mlp: fused" in prompt
    assert "layers.0-1.self_attn.q_proj: declined: it has more than 32 rows" in prompt
    assert "layers.0-1.self_attn.q_proj: fused" in decode
    assert "no graph breaks" in decode
    assert decode.count("; 2 layers run 1 graph)") == 2


@pytest.mark.slow
def test_explain_as_json(folder):
    reports = json.loads(python("-m", "fxweld", "explain", folder, "--json").stdout)
    kinds = [[site["kind"] for site in reports[graph]["sites"]] for graph in ("prompt", "decode")]
    assert [(each.count("linear"), each.count("gated_mlp")) for each in kinds] == [(1, 2), (9, 2)]


def refusal(capsys, *argv):
    assert main([str(argument) for argument in argv]) == 2
    return capsys.readouterr().err.splitlines()[-1]


def test_a_model_that_does_not_exist(tmp_path, capsys):
    line = refusal(capsys, "generate", tmp_path / "no" / "such", "hello")
    assert re.fullmatch(r"fxweld: '.*such' is neither a folder nor a model that .*\.", line)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file(folder, tmp_path, capsys, name):
    folder = shutil.copytree(folder, tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    assert refusal(capsys, "generate", folder, "w5").startswith("fxweld: cannot open the ")


def test_config_json_is_read_by_load_alone(folder, tmp_path, capsys):
    file = shutil.copytree(folder, tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config), encoding="utf-8-sig")
    assert "the model takes 256" in refusal(capsys, "generate", file.parent, "w5 " * 200)
    file.write_text(json.dumps(config | {"num_hidden_layers": 10**9}))
    assert "num_hidden_layers" in refusal(capsys, "generate", file.parent, "w5")


def test_a_prompt_past_the_models_length(folder, capsys):
    assert "the model takes 256" in refusal(capsys, "generate", folder, "w5 " * 200)


def test_a_model_that_reads_a_quantized_weight(tmp_path, capsys):
    config = transformers.MambaConfig(vocab_size=64, hidden_size=32, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--quantize", "int8", "--prompt-tokens", "2"]) == 0
    assert "mixer.in_proj: fused (int8" in capsys.readouterr().out


@pytest.mark.slow
def test_a_missing_compiler(folder, tmp_path):
    environment = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = python("-m", "fxweld", "generate", folder, "w5", check=False, **environment)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert "'no-such-compiler' was not found" in result.stderr


@pytest.mark.slow
def test_check_needs_no_test_package():
    absent = dict.fromkeys(["pytest", "expecttest", "hypothesis", "transformers"])
    script = f"""if True:
        import sys; sys.modules.update({absent})
        from fxweld import cli
        from fxweld.proof.op_db import OP_DB
        for name in list(OP_DB)[2:]:  # tests/proof runs them all
            del OP_DB[name]
        sys.exit(cli.main())
    """
    table = python("-c", script, "check", "--device", "cpu", COLUMNS="120").stdout
    for name in list(OP_DB)[:2]:
        for level in ("reference", "simulated replay"):
            assert re.search(rf"\b{name} +{level}, \w+ +ok", table)
    assert "Nothing ran on a GPU" in table


def test_tuning_needs_a_gpu(capsys):
    assert "GPU's tiles" in refusal(capsys, "bench", "--tune", "--device", "cpu")


def test_the_page_keeps_names_as_text(folder, tmp_path):
    hostile = tmp_path / "<img src=x onerror=alert(1)>"
    hostile.symlink_to(folder)
    assert main(["explain", str(hostile), "--html", str(tmp_path / "page.html")]) == 0
    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;img src=x" in text
    assert not re.search(r"<img|<script|<link|https?:", text)
    assert "model.layers.0-1.mlp" in text
    assert "fxweld.gated_mlp_fused" in text
    assert "<b>100%</b>" in text


def test_the_page_gives_a_refusal_its_reason_and_line():
    model = torch.nn.ModuleDict({"<b>0": torch.nn.Linear(8, 8).double()})
    views, x = [], torch.ones(2, 8).double()
    _, report = tracing.run_and_explain(
        lambda: model["<b>0"](x), (), {}, lambda module: views.append(GraphView.of(module))
    )
    text = page.render("model", [("step", report, views)])
    assert "there are no kernels for torch.float64" in text
    assert "test_commands.py:" in text
    assert "<b>0%</b>" in text
    assert "<b>0<" not in text


def test_a_file_that_cannot_be_written_is_refused_first(capsys, tmp_path):
    assert "cannot write" in refusal(capsys, "explain", "no-model", "--html", str(tmp_path))
    assert "cannot write" in refusal(capsys, "bench", "--chart", str(tmp_path / "no" / "a.png"))


def test_a_full_disk_is_named(folder, capsys):
    assert "No space left" in refusal(capsys, "explain", str(folder), "--html", "/dev/full")


def test_bench_writes_its_figures_and_a_chart(monkeypatch, tmp_path, capsys):
    for name in decode.SHAPES:
        monkeypatch.setitem(decode.SHAPES, name, (211, 64, 96, 1, 2, 1, True))
    monkeypatch.setattr(generate, "NEW_TOKENS", 4)
    monkeypatch.setattr(generate.llama_cpp, "is_installed", lambda: False)
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.png"
    options = "--only", "generate-int4", "--device", "cpu", "--json", figures, "--chart", chart
    assert main(["bench", *map(str, options)]) == 0
    rows = json.loads(figures.read_text())["generate-int4"]
    assert [row["figures"].keys() for row in rows] == [{"fxweld", "floor"}, {"fxweld"}] * 2
    assert chart.read_bytes().startswith(b"\x89PNG")
