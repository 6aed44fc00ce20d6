"""Decode with an unmodified transformers model: one line is added."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import fxweld

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = fxweld.compile(AutoModelForCausalLM.from_pretrained(NAME))

chat = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens=48)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
