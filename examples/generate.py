"""Decode with an unmodified transformers model: one word changes."""

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)
model.compile(backend="fxweld")  # torch.compile(model).generate() would compile nothing

chat = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
# With a static cache, all decode steps share one graph.
tokens = model.generate(**inputs, max_new_tokens=48, cache_implementation="static")
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
