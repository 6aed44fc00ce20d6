"""Fine-tune with transformers' Trainer, in full or with LoRA, and compare the loss with eager's."""

import argparse
import functools
import random
import tempfile

import peft
import torch
import transformers

import fxweld  # Trainer accepts the backend's name once this is imported

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()


def sums_in_words(count, length=32):
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(args.model), random.Random(0)
    for _ in range(count):
        pairs = [(rng.randrange(50), rng.randrange(50)) for _ in range(length)]
        ids = tokenizer(" ".join(f"{a} and {b} make {a + b}." for a, b in pairs)).input_ids[:length]
        yield {"input_ids": ids, "labels": ids}


def losses(backend):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.lora:
        config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)

    # Only the loss leaves the graph, so the head fuses and the logits are never held.
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda **batch: {"loss": forward(**batch).loss})

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            torch_compile_backend=backend,
            max_steps=args.steps,
            per_device_train_batch_size=2,
            learning_rate=5e-4 if args.lora else 5e-5,
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(
            model, settings, train_dataset=list(sums_in_words(2 * args.steps))
        )
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


eager, fused = losses(None), losses("fxweld")
torch.testing.assert_close(fused, eager, rtol=2e-3, atol=2e-3)

report = fxweld.default_backend.reports[-1]
layers = transformers.AutoConfig.from_pretrained(args.model).num_hidden_layers
assert (report.count("gated_mlp"), report.count("linear_cross_entropy")) == (layers, 1), report
print(report)
print(f"The loss went from {fused[0]:.3f} to {fused[-1]:.3f}, as eager's: {eager[-1]:.3f}.")
