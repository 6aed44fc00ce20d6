"""The decode loop gives what transformers' own does."""

import copy
import threading

import pytest
import tokenizers
import torch
import transformers

import fxweld
from tests.engine.support import IDS, MASK, RECORDED, build, close, generate_alike, pair
from tests.support import profiled


def test_a_token_is_one_plan_and_calls_of_any_size_share_two_programs(traces, empty_store):
    eager, compiled = pair()
    generate_alike(eager, compiled, IDS[:1, :1])
    assert sorted(each.is_step for each in traces) == [False, True]
    for batch, length in ((1, 2), (3, 9), (2, 1), (40, 3), (1, 130)):
        ids = torch.randint(3, 211, (batch, length))
        mask = torch.ones_like(ids)
        mask[0, : length // 2 * (batch % 2)] = 0
        generate_alike(eager, compiled, ids, attention_mask=mask)
    assert len(traces) == 2
    _, ran = generate_alike(eager, compiled, IDS[:1], tokens=11)
    assert ran["fxweld::run_plan"] == 10
    assert (ran["fxweld::attention_out"], ran["fxweld::gated_mlp_fused_out"]) == (22, 22)
    assert not ran["aten::linear"]


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "output_scores": True},
        {"num_beams": 3},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings(settings):
    generate_alike(*pair(), attention_mask=MASK, **settings)


def test_guidance_enters_the_model_again():
    generate_alike(*pair(), IDS[:1], guidance_scale=2.0, negative_prompt_ids=IDS[1:2, :4])


def test_prompt_lookup():
    eager, compiled = pair()
    settings = {"max_new_tokens": 12, "prompt_lookup_num_tokens": 3}
    ids = IDS[:1].repeat(1, 2)
    assert torch.equal(compiled.generate(ids, **settings), eager.generate(ids, **settings))


def test_sequences_that_end_are_padded():
    eager, compiled = pair()
    free = eager.generate(IDS, max_new_tokens=8)[:, 9:]
    ends = [int(free[0, 1]), int(free[1, 3]), int(free[2, 5])]
    found, _ = generate_alike(eager, compiled, tokens=8, min_new_tokens=0, eos_token_id=ends)
    assert found.sequences.shape[1] <= 15
    assert found.sequences[0, -1] == 0


class Recording(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_streamers_and_stop_strings():
    letters = {chr(ord("a") + i): i for i in range(211)}
    spelling = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    spelling.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=spelling)
    eager, compiled = pair()
    third = int(eager.generate(IDS[:1], max_new_tokens=3)[0, -1])
    seen = Recording(), Recording()
    for model, streamer in zip((eager, compiled), seen, strict=True):
        stop = {"stop_strings": chr(ord("a") + third), "tokenizer": tokenizer}
        model.generate(IDS[:1], max_new_tokens=9, streamer=streamer, **stop)
    assert seen[0] == seen[1]
    assert len(seen[1]) == 5


def test_a_pipeline(folder):
    texts = []
    for model in pair():
        pipeline = transformers.pipeline("text-generation", model, tokenizer=str(folder))
        text, ran = profiled(pipeline, "w5 w6", max_new_tokens=4, do_sample=False)
        texts.append(text)
    assert texts[0] == texts[1]
    assert ran["fxweld::run_plan"]


def test_embeddings_as_the_prompt():
    eager, compiled = pair()
    generate_alike(eager, compiled, None, inputs_embeds=eager.get_input_embeddings()(IDS))


def test_returned_logits_are_no_scratch():
    eager, compiled = pair()
    steps = []
    for model in (eager, compiled):
        output = model(IDS)
        cache = {name: output[name] for name in output if name != "logits"}
        steps.append([model(IDS[:, i : i + 1], **cache).logits for i in range(4)])
    close(steps[1], steps[0])


@pytest.mark.slow
def test_hidden_states_and_attentions():
    eager, compiled = pair("gpt_oss")
    wanted = {"output_hidden_states": True, "output_attentions": True}
    found, expected = compiled(IDS, **wanted), eager(IDS, **wanted)
    close(found.hidden_states, expected.hidden_states)
    close(found.attentions, expected.attentions)


def test_a_loss_without_gradients():
    eager, compiled = pair()
    found, ran = profiled(compiled, IDS, labels=IDS)
    close(found.loss, eager(IDS, labels=IDS).loss)
    assert ran["fxweld::attention_out"] == 2


def test_threads_share_a_model():
    eager, compiled = pair()
    prompts = [IDS[i % 3 : i % 3 + 1, : 3 + i] for i in range(4)]
    settings, found = {"max_new_tokens": 80, "min_new_tokens": 80, **RECORDED}, {}

    def work(place):
        found[place] = compiled.generate(prompts[place], **settings).logits

    threads = [threading.Thread(target=work, args=[place]) for place in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for place, prompt in enumerate(prompts):
        close(found[place], eager.generate(prompt, **settings).logits)


def test_inference_mode_and_back():
    eager, compiled = pair()
    with torch.inference_mode():
        generate_alike(eager, compiled)
    generate_alike(eager, compiled)


def test_without_sequences_no_plan_runs():
    eager = build()
    compiled = fxweld.compile(copy.deepcopy(eager), disable=["sequence"])
    _, ran = generate_alike(eager, compiled, is_native=False)
    assert ran["fxweld::attention_out"] == 12
