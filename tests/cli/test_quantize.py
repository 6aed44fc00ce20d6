import os
import re

import pytest
import torch
import transformers

import fxweld
from fxweld.cli import main
from fxweld.weights.traffic import bytes_held
from tests.engine.support import build
from tests.weights.gguf_files.write import FOLDER


@pytest.fixture
def source(folder, tmp_path):
    build("mixtral", intermediate_size=64).save_pretrained(path := tmp_path / "source")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(path)
    return str(path)


def test_it_saves_a_model_that_the_commands_open(source, tmp_path, capsys):
    divergences = []
    for options in ([], ["--quantize", "int8"]):
        assert main(["quantize", source, target := str(tmp_path / "new" / "int"), *options]) == 0
        stored, size, divergence = re.findall(r"([\d.]+)(?= MB|, and)", capsys.readouterr().out)
        assert stored == f"{os.path.getsize(f'{target}/model.safetensors') / 1e6:.1f}"
        assert float(size) == pytest.approx(
            bytes_held(model := fxweld.load(target)) / 1e6, abs=0.05
        )
        assert not torch.is_tensor(model.model.layers[0].mlp.experts.down_proj)
        divergences.append(float(divergence))
    assert 0 <= divergences[1] < divergences[0] < 0.2
    assert main(["generate", target, "w50", "--max-new-tokens", "3"]) == 0
    assert re.fullmatch(r"\s*(w\d+\s+){1,3}", capsys.readouterr().out)


def test_refusals_come_before_the_work(source, capsys):
    for arguments, message in (
        ([source], "would replace the unquantized model"),
        ([f"{source}/config.json/new"], "cannot write a folder"),
        ([f"{source}/new", "--quantize", "nf4"], "has no nf4"),
        ([f"{source}/new", "--group-size", "64"], "goes with --quantize"),
    ):
        assert main(["quantize", source, *arguments]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "is_rounded"), [([], True), (["--activations", "none"], False)]
)
def test_a_gguf_file_is_rounded_by_default(capsys, options, is_rounded):
    model = (
        [str(FOLDER), "--gguf-file", "Q4_K_M.gguf"] if options else [str(FOLDER / "Q4_K_M.gguf")]
    )
    assert main(["explain", *model, *options, "--json"]) == 0
    printed = capsys.readouterr().out
    assert "Q4_K, groups of 32" in printed
    assert ("int8 activations" in printed) == is_rounded


def test_a_folder_with_no_tokenizer_is_refused_by_that_cause(tmp_path, capsys):
    build("llama").save_pretrained(tmp_path)
    assert main(["quantize", str(tmp_path), str(tmp_path / "new")]) != 0
    assert "no tokenizer's files" in capsys.readouterr().err
