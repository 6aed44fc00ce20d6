"""Load 4-bit weights, tune a LoRA over them with Trainer, save the adapter, and chat with it."""

import argparse
import tempfile

import peft
import torch
import transformers

import fxweld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--adapter", help="a folder in which to keep it")
args = parser.parse_args()
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
device = "cuda" if torch.cuda.is_available() else "cpu"


def load():
    """A GGUF, GPTQ or AWQ checkpoint needs only the first line."""
    model = fxweld.load(args.model, dtype="bfloat16")
    fxweld.quantize(model, "int4", group_size=32)
    return model.to(device)


def example(number):
    turns = [("user", f"What is {number} plus 1?"), ("assistant", f"Arr, that be {number + 1}!")]
    messages = [{"role": role, "content": text} for role, text in turns]
    ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    return {"input_ids": ids, "labels": ids}


config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
model = fxweld.compile(peft.get_peft_model(load(), config))

with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        use_cpu=device == "cpu",
    )
    transformers.Trainer(model, settings, train_dataset=[example(n) for n in range(10, 90)]).train()
    model.save_pretrained(args.adapter or folder)
    tuned = fxweld.compile(peft.PeftModel.from_pretrained(load(), args.adapter or folder))

question = [{"role": "user", "content": "What is 41 plus 1?"}]
prompt = tokenizer.apply_chat_template(
    question, add_generation_prompt=True, return_dict=True, return_tensors="pt"
).to(device)
answer = tuned.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
print("The tuned model says:", tokenizer.decode(answer, skip_special_tokens=True))
