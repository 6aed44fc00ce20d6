"""Rounds a model to int4, saves it, opens it again, and generates from it."""

import tempfile

from transformers import AutoTokenizer

import fxweld

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = fxweld.load(NAME)
# With calibrate=True, it would take a few minutes, and stay much closer to the model.
groups = fxweld.quantize(model, "int4")
print(f"{len(groups)} layers, in groups of {sorted(set(groups.values()))}")

with tempfile.TemporaryDirectory() as folder:
    fxweld.save(model, folder)
    model = fxweld.load(folder, activations="int8")
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    fxweld.compile(model)
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=8, do_sample=False)[0]))
