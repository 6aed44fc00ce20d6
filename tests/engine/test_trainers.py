"""The real trainers, with their own defaults, give eager's losses after `fxweld.compile`."""

import copy

import pytest
import torch
import transformers

import fxweld
from tests.engine.support import build
from tests.engine.test_training import LOSSES, _with_gradients, with_lora  # noqa: F401
from tests.support import profiled

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
IDS = torch.randint(3, 200, (16, 12), generator=torch.Generator().manual_seed(0)).tolist()
TEXTS = [" ".join(f"w{i}" for i in ids[: 6 + place % 5]) for place, ids in enumerate(IDS)]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(211)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )


def settings(folder):
    return {
        "output_dir": folder,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
    }


def plain(model, folder, **more):
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    arguments = transformers.TrainingArguments(**settings(folder), **more)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])


def sft(model, folder, **more):
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    arguments = trl.SFTConfig(**settings(folder), **more)
    return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer())


def dpo(model, folder):
    answers = [f" {text}" for text in TEXTS]
    columns = {"prompt": TEXTS[:4], "chosen": answers[4:8], "rejected": answers[8:12]}
    rows, arguments = datasets.Dataset.from_dict(columns), trl.DPOConfig(**settings(folder))
    return trl.DPOTrainer(model, args=arguments, train_dataset=rows, processing_class=tokenizer())


def losses(trainer, **arguments):
    trainer.train(**arguments)
    history = trainer.state.log_history
    return torch.tensor([e[key] for e in history for key in ("loss", "eval_loss") if key in e])


def trains_alike(make, model, folder, reference=None, tolerance=2e-2, **more):
    expected = losses(make(reference or copy.deepcopy(model), folder, **more))
    found, ran = profiled(losses, make(fxweld.compile(model), folder, **more))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    assert ran["fxweld::gated_mlp_backward"] or ran["fxweld::quant_gated_mlp_backward"]
    return ran


@pytest.mark.parametrize(
    "more",
    [
        {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2},
        {"gradient_checkpointing": True, "bf16": True},
        {"label_smoothing_factor": 0.1},
    ],
    ids=lambda more: next(iter(more)),
)
def test_trainer(more, tmp_path):
    tolerance = 2e-2 if "bf16" in more else 1e-3
    ran = trains_alike(plain, with_lora(build()), tmp_path, tolerance=tolerance, **more)
    assert any(ran[name] for name in LOSSES)


def test_resuming(tmp_path):
    model = fxweld.compile(with_lora(build()))
    fresh = copy.deepcopy(model)
    expected = losses(plain(model, tmp_path, save_steps=2))
    found = losses(plain(fresh, tmp_path), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("make", [sft, dpo])
def test_trl(make, tmp_path):
    trains_alike(make, with_lora(build(), init_lora_weights=True), tmp_path)


def test_trls_chunked_loss_over_a_packed_head(tmp_path, monkeypatch):
    from fxweld.weights.layers import QuantWeight, dequantized

    model = build(intermediate_size=192)
    fxweld.quantize(model, "int4", group_size=32, activations=None)
    assert isinstance(model.lm_head.weight, QuantWeight)
    model = with_lora(model)
    reference = dequantized(model)
    # Only a read of a whole weight takes this method.
    monkeypatch.delattr(QuantWeight, "dequantize")
    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", lambda *args: None)
    trains_alike(sft, model, tmp_path, reference)


@pytest.mark.parametrize("make", [plain, sft])
@pytest.mark.sampled(count=1)
def test_the_plain_backend_says_what_checkpointing_costs(make, tmp_path, monkeypatch):
    backend = fxweld.backend.default_backend
    monkeypatch.setattr(backend, "inner", "eager")

    def mlps_that_fuse(checkpointing):
        torch.compiler.reset()
        monkeypatch.setattr(backend, "reports", [])
        more = {"torch_compile_backend": "fxweld", "gradient_checkpointing": checkpointing}
        make(with_lora(build()), tmp_path, **more).train()
        return sum(report.count("gated_mlp") for report in backend.reports)

    with pytest.warns(UserWarning, match="or turn gradient checkpointing off") as said:
        assert not mlps_that_fuse(True)
    assert sum("fxweld leaves" in str(each.message) for each in said) == 1
    assert mlps_that_fuse(False)
    assert "checkpoint" not in {site.kind for each in backend.reports for site in each.sites}
