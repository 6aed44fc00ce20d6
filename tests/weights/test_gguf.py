"""GGUF files, as llama.cpp's converter and quantizer write them. See gguf_files/write.py."""

import contextlib
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fxweld
from fxweld.formats import dequantize
from fxweld.ops.matmul import QUANT_LINEAR
from fxweld.weights.checkpoints.gguf import ggml_types
from fxweld.weights.experts import QuantExperts
from fxweld.weights.layers import QuantLinear, dequantized
from fxweld.weights.traffic import bytes_held
from tests.engine.support import generate_alike
from tests.support import profiled
from tests.weights.gguf_files.write import FILES, FOLDER, IDS

pytestmark = pytest.mark.usefixtures("without_gradients")
PLAIN = FOLDER / "Q4_K_M.gguf"


@pytest.mark.parametrize("name", ggml_types.TYPES)
def test_a_type_has_exactly_the_values_that_gguf_gives(name):
    kind = gguf.GGMLQuantizationType[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    candidates = torch.randint(256, (4000, size), dtype=torch.uint8)
    with np.errstate(all="ignore"):
        peaks = torch.from_numpy(gguf.dequantize(candidates.numpy(), kind)).abs().amax(1)
    rows = candidates[(peaks > 1e-30) & (peaks < 1e9)][: 20 * 768 // block].view(20, -1)
    weight, expected = (
        ggml_types.converted(name, rows),
        torch.from_numpy(gguf.dequantize(rows.numpy(), kind)),
    )
    assert torch.equal(dequantize(weight, 768, torch.float32), expected)
    assert sum(each.nbytes for each in weight[:3] if each is not None) < 1.04 * rows.nbytes
    # The kernel that dequantizes serves many rows, and the GEMV serves few.
    assert torch.equal(QUANT_LINEAR.op(torch.eye(768), *weight, None, None).t(), expected)
    found = torch.cat([QUANT_LINEAR.op(x, *weight, None, None) for x in torch.eye(768).split(32)])
    assert torch.equal(found.t(), expected)


@pytest.mark.parametrize("name", FILES)
def test_the_logits_are_llama_cpps(name):
    noted = pytest.warns(UserWarning, match=r"tensors of Q3_K are dequantized.* MB instead of")
    with noted if name == "Q3_K_M" else contextlib.nullcontext():
        model = fxweld.load(FOLDER / f"{name}.gguf", dtype=torch.float32)
    logits, ran = profiled(lambda: model(IDS).logits[0, 49::50])
    expected = load_file(FOLDER / "logits.safetensors")[name]
    # llama.cpp rounds its activations, and that may send a token to another expert.
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.8) < 0.04
    assert ran["fxweld::quant_linear_out"] or name == "gpt-oss"
    has_experts = any(isinstance(each, QuantExperts) for each in model.modules())
    assert (
        has_experts
        == bool(ran["fxweld::quant_grouped_linear_out"])
        == ("mixtral" in name or "moe" in name or "oss" in name)
    )


def test_llama_3_has_the_rope_of_its_own_config():
    rope = fxweld.load(FOLDER / "llama3.gguf").config.rope_parameters
    assert rope == FILES["llama3"][1]["rope_parameters"]


def test_each_way_to_name_a_file():
    model = fxweld.load(PLAIN)
    assert model.dtype == torch.bfloat16
    assert bytes_held(model) < 1.04 * PLAIN.stat().st_size
    for other in (
        fxweld.load(FOLDER, gguf_file=PLAIN.name),
        fxweld.load("any/id", gguf_file=PLAIN),
    ):
        assert torch.equal(other(IDS).logits, model(IDS).logits)
    with pytest.raises(OSError, match=r"has no absent\.gguf"):
        fxweld.load(FOLDER / "absent.gguf")


@pytest.mark.parametrize("name", ["Q5_K_M", "qwen3moe"])
def test_it_generates_through_programs(name):
    model = fxweld.load(FOLDER / f"{name}.gguf", dtype=torch.float32)
    eager = dequantized(model)
    _, ran = generate_alike(eager, fxweld.compile(model, strict=True), IDS[:, 5:14])
    assert ran["fxweld::quant_linear_fused_out"]


def test_activations_are_rounded_only_on_request():
    for given, taken in ((None, None), ("auto", "int8"), ("int8", "int8")):
        layers = [
            m for m in fxweld.load(PLAIN, activations=given).modules() if isinstance(m, QuantLinear)
        ]
        assert {layer.activations for layer in layers} == {taken}


def test_save_takes_the_types_that_its_format_has(tmp_path):
    with pytest.raises(ValueError, match="compressed-tensors has no Q"):
        fxweld.save(fxweld.load(PLAIN), tmp_path)
    fxweld.save(model := fxweld.load(FOLDER / "llama3.gguf"), tmp_path)
    assert torch.equal(fxweld.load(tmp_path)(IDS).logits, model(IDS).logits)


def rewritten(path, values=None, tensors=None, **splitting):
    """Copies PLAIN with these changes. A value of None removes its key or its tensor."""
    reader, writer = gguf.GGUFReader(PLAIN), gguf.GGUFWriter(path, "llama", **splitting)
    fields = {key: each.contents() for key, each in reader.fields.items() if key[:5] != "GGUF."}
    kinds = {int: gguf.GGUFValueType.UINT32}
    writer.kv_data[0].clear()
    for key, value in (fields | (values or {})).items():
        if value is not None:
            writer.add_key_value(
                key, value, kinds.get(type(value)) or gguf.GGUFValueType.get_type(value)
            )
    own = {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}
    own |= {name: each if each is None else (each, None) for name, each in (tensors or {}).items()}
    for name, stored in own.items():
        if stored:
            writer.add_tensor(name, stored[0], raw_dtype=stored[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_split_file(tmp_path):
    rewritten(tmp_path / "m.gguf", split_max_tensors=5)
    parts, expected = sorted(tmp_path.iterdir()), fxweld.load(PLAIN)(IDS).logits
    assert len(parts) == 3
    assert all(torch.equal(fxweld.load(part)(IDS).logits, expected) for part in parts[:2])
    with pytest.raises(ValueError, match=r"split\.count is 3"):
        fxweld.load(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[2].unlink()
    with pytest.raises(OSError, match=re.escape(f"has no {parts[2].name}")):
        fxweld.load(parts[0])


ONES = np.ones(256, np.float32)


@pytest.mark.parametrize(
    ("values", "tensors", "message"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture is 'rwkv7', and fxweld supports"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        (
            {"llama.rope.scaling.alpha": 2.0},
            {},
            "llama.rope.scaling.alpha is 2.0, and fxweld has no",
        ),
        ({"llama.rope.scaling.type": "ntk"}, {}, "scaling.type is 'ntk'"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count is 8"),
        ({"llama.logit_scale": 0.5}, {}, "logit_scale is 0.5, and fxweld has no place"),
        ({"llama.attention.causal": False}, {}, "causal is False"),
        ({"llama.block_count": 10**9}, {}, "block_count is 1000000000"),
        ({"llama.embedding_length": None}, {}, "embedding_length is missing"),
        ({"llama.feed_forward_length": 64}, {}, r"ffn_gate.weight has shape \[32, 256\]"),
        ({}, {"blk.0.attn_q_norm.weight": ONES}, "attn_q_norm.weight has no place"),
        ({}, {"blk.0.attn_v.weight": None}, "attn_v.weight is missing"),
        ({}, {"rope_freqs.weight": ONES}, "must hold 8 positive factors"),
        (
            {"llama.rope.scaling.factor": 2.0},
            {"rope_freqs.weight": ONES[:8]},
            "rope_freqs.weight has no place",
        ),
    ],
)
def test_what_is_not_used_is_refused_by_name(tmp_path, values, tensors, message):
    with pytest.raises(ValueError, match=message):
        fxweld.load(rewritten(tmp_path / "m.gguf", values, tensors))


def test_a_vocabulary_is_skipped_and_its_ends_are_kept(tmp_path):
    words = {"tokenizer.ggml.tokens": list("abcé"), "tokenizer.ggml.scores": [0.5] * 4}
    ends = {"tokenizer.ggml.eos_token_id": 2, "tokenizer.ggml.eot_token_id": 9}
    model = fxweld.load(rewritten(tmp_path / "m.gguf", words | ends))
    assert model.generation_config.eos_token_id == [2, 9]


@pytest.mark.parametrize(
    ("words", "ends"), [(["<|end|>", "<|im_end|>"], {2, 3, 4}), (["<|end|>", "<|return|>"], {2, 4})]
)
def test_the_ends_of_turns_are_known_by_their_spelling(tmp_path, words, ends):
    values = {"tokenizer.ggml.tokens": [*"abc", *words], "tokenizer.ggml.eos_token_id": 2}
    model = fxweld.load(rewritten(tmp_path / "m.gguf", values))
    assert set(model.generation_config.eos_token_id) == ends


def test_a_folder_of_files_and_a_second_rounding_are_refused():
    with pytest.raises(OSError, match=r"give its path, such as .*\.gguf"):
        fxweld.load(FOLDER)
    with pytest.raises(ValueError, match="already quantized"):
        fxweld.quantize(fxweld.load(PLAIN), "int4", calibrate=True)


def test_a_cut_or_foreign_file(tmp_path):
    whole, path = PLAIN.read_bytes(), tmp_path / "m.gguf"
    for size in (4, 9, 24, 100, 700, 1500, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"m\.gguf: .* truncated"):
            fxweld.load(path)
    for content in (b"", b"<html>Not found</html>", b"version https://git-lfs.github.com/spec/v1"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a GGUF file"):
            fxweld.load(path)
