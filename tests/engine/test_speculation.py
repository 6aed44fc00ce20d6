"""Speculation changes how many passes a text takes, and nothing else."""

import copy
import pickle

import pytest
import torch
import transformers

import fxweld
from fxweld.bench.decode import cache_keyword
from fxweld.engine.speculation import drafts
from fxweld.engine.speculation.estimates import Costs
from fxweld.engine.speculation.lookup import Lookup
from fxweld.ops.attention import attention
from tests.engine import architectures
from tests.engine.support import build

PROMPT = torch.tensor([[5, 6, 7, 8, 9, 5, 6, 7, 8, 9, 5, 6]])
KEPT = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def _guessing_is_cheap(monkeypatch):
    """A model this small is all overhead, so the real costs would turn speculation off."""
    monkeypatch.setattr(drafts, "LEAST_BYTES", 0)
    monkeypatch.setattr(Costs, "note_pass", lambda *args: None)
    monkeypatch.setattr(Costs, "note_draft", lambda *args: None)
    initialise = Costs.__init__
    monkeypatch.setattr(Costs, "__init__", lambda self, slope, draft: initialise(self, 0.02, 0.1))


def pair(model, speculate=True):
    return fxweld.compile(copy.deepcopy(model)), fxweld.compile(model, speculate=speculate)


def assert_same(plain, speculating, ids=PROMPT, count=80, seed=0, **settings):
    results = []
    for model in (plain, speculating):
        torch.manual_seed(seed)
        lengths = {"max_new_tokens": count, "eos_token_id": None}
        results += [model.generate(ids, **KEPT | lengths | settings), torch.get_rng_state()]
    expected, expected_state, found, state = results
    assert torch.equal(found.sequences, expected.sequences)
    assert torch.equal(torch.cat(found.logits), torch.cat(expected.logits))
    assert torch.equal(torch.cat(found.scores), torch.cat(expected.scores))
    assert torch.equal(state, expected_state)
    for own, other in zip(found.to_tuple()[-1].layers, expected.to_tuple()[-1].layers, strict=True):
        assert torch.equal(own.keys, other.keys)
    return speculating.generate.speculator.tally


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "qwen3", "granite", "gpt2", "mixtral"])
def test_greedy_logits_and_the_cache_are_the_same_bit_for_bit(name, dtype):
    tally = assert_same(*pair(build(name, intermediate_size=192).to(dtype)))
    assert 0 < tally.accepted < tally.guessed
    assert tally.passes < 79
    assert tally.added_bytes > 0


def test_a_quantized_model_only_looks_up():
    fxweld.quantize(model := build(), "int4")
    plain, speculating = pair(model)
    tally = assert_same(plain, speculating)
    assert tally.guessed > 0 == tally.added_bytes
    (site,) = (
        s
        for s in fxweld.explain(model.generate, PROMPT, max_new_tokens=4).sites
        if s.kind == "speculation"
    )
    assert "quantized already" in site.note


def test_sampling_draws_the_same_tokens_for_each_seed():
    """That is stronger than the same distribution, which the next test checks by itself."""
    models, settings = pair(build()), {"do_sample": True, "top_k": 20, "repetition_penalty": 1.2}
    tallies = [assert_same(*models, count=30, seed=seed, **settings) for seed in range(3)]
    assert sum(each.accepted for each in tallies) > 30


def test_sampling_keeps_the_distribution():
    model = build(vocab_size=4, initializer_range=0.3)
    ids, draws = torch.tensor([[3, 1, 3, 1, 3]]), 300
    texts = torch.cartesian_prod(*[torch.arange(4)] * 3)
    with torch.no_grad():
        chances = model(torch.cat([ids.expand(64, -1), texts], 1)).logits[:, 4:7].softmax(-1)
    exact = chances.gather(2, texts[..., None]).prod(1).view(4, 4, 4).sum((0, 1))
    fxweld.compile(model, speculate=True)
    settings = {"do_sample": True, "max_new_tokens": 4, "eos_token_id": None, "top_k": 0}
    third = torch.stack([model.generate(ids, **settings)[0, 7] for _ in range(draws)])
    assert model.generate.speculator.tally.guessed
    # 16.3 is the 99.9th percentile of chi-squared with three degrees of freedom.
    assert ((third.bincount(minlength=4) - draws * exact) ** 2 / (draws * exact)).sum() < 16.3


def test_callbacks_see_the_same_calls_and_may_stop_amid_a_guess():
    def run(model):
        seen = []

        class Streamer:
            def put(self, tokens):
                seen.append(tokens.tolist())

            def end(self):
                seen.append("end")

        def processor(ids, scores):
            seen.append((ids.tolist(), scores.tolist()))
            return scores.roll(int(len(seen) % 7 == 0), -1)

        def criterion(ids, scores, **_):
            return torch.tensor([ids.shape[1] == 41])

        model.generate(
            PROMPT,
            max_new_tokens=50,
            eos_token_id=None,
            streamer=Streamer(),
            logits_processor=[processor],
            stopping_criteria=[criterion],
        )
        return seen

    plain, speculating = pair(build())
    assert run(speculating) == run(plain)
    assert speculating.generate.speculator.tally.accepted


def test_a_smaller_model_drafts_and_stays_as_it_is():
    model = build()
    small = copy.deepcopy(model)
    small.model.layers[1].mlp.down_proj.weight.data.mul_(0.8)
    tally = assert_same(*pair(model, small))
    assert tally.accepted > tally.guessed / 3
    assert "forward" not in vars(small)
    with pytest.raises(ValueError, match="has 50 tokens, and the model itself 211"):
        fxweld.compile(model, speculate=build(vocab_size=50)).generate(PROMPT, max_new_tokens=3)
    with pytest.raises(TypeError, match="speculate must be"):
        fxweld.compile(model, speculate="yes")


@pytest.mark.parametrize("way", ["assistant_model", "prompt_lookup_num_tokens"])
def test_transformers_own_arguments_take_this_path(way):
    model = build()
    asked = {way: 5 if way.startswith("prompt") else copy.deepcopy(model)}
    expected = model.generate(PROMPT, max_new_tokens=30)
    assert torch.equal(fxweld.compile(model).generate(PROMPT, max_new_tokens=30, **asked), expected)
    report = fxweld.explain(model.generate, PROMPT, max_new_tokens=30, **asked)
    assert report.count("speculation") == 1


def test_it_stops_with_a_reason_when_a_window_is_full():
    with pytest.warns(UserWarning, match="sliding window is full"):
        tally = assert_same(*pair(build("mistral", sliding_window=40)))
    assert tally.accepted


@pytest.mark.parametrize(
    ("name", "reason"), [("deepseek_v3", "its whole cache"), ("llama4_text", "torch runs a bmm")]
)
def test_a_matmul_whose_bits_depend_on_its_rows_is_a_reason(name, reason):
    config = architectures._shrunk(transformers.AutoConfig.for_model(name))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with pytest.warns(UserWarning, match=reason):
        assert not assert_same(*pair(model), count=4).passes


@pytest.mark.parametrize("positions", [8, 16])
def test_a_draft_whose_positions_run_out_is_dropped(positions):
    plain, speculating = pair(build("gpt2"), build("gpt2", max_position_embeddings=positions))
    assert assert_same(plain, speculating, count=40).passes


def test_a_draft_in_training_mode_draws_no_random_numbers():
    plain, speculating = pair(build("gpt2"), build("gpt2").train())
    assert not assert_same(plain, speculating, count=12, do_sample=True).added_bytes


def test_a_batch_is_declined_with_a_reason():
    with pytest.warns(UserWarning, match="several sequences"):
        assert not assert_same(*pair(build()), PROMPT.repeat(2, 1), 8).passes


@pytest.mark.parametrize(
    ("name", "beams", "reason"), [("phi3", 1, "its own way"), ("llama", 2, "own loop")]
)
def test_a_call_outside_our_loop_says_that_it_does_not_speculate(name, beams, reason):
    with pytest.warns(UserWarning, match=f"does not speculate.*{reason}"):
        fxweld.compile(build(name), speculate=True).generate(
            PROMPT, max_new_tokens=3, num_beams=beams
        )


def test_no_guess_passes_the_last_position():
    assert assert_same(*pair(build("gpt2", max_position_embeddings=32)), count=21).accepted


def test_padding_a_second_turn_and_a_pickle():
    plain, speculating = pair(build())
    speculating, texts = pickle.loads(pickle.dumps(speculating)), []
    for model in (plain, speculating):
        ids, cache = torch.cat([torch.zeros(1, 3).long(), PROMPT], 1), transformers.DynamicCache()
        for _ in range(2):
            mask = (torch.arange(ids.shape[1]) >= 3).long()[None]
            ids = model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=20,
                eos_token_id=None,
                **{cache_keyword(model): cache},
            )
            ids = torch.cat([ids, PROMPT], 1)
        texts.append(ids)
    assert torch.equal(*texts)
    assert speculating.generate.speculator.tally.accepted


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tokens_attention_does_not_depend_on_later_ones(dtype, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for past, tokens in ((3, 4), (60, 24), (180, 16), (700, 8)):
            query = torch.randn(1, 15, tokens, 48, dtype=dtype)
            key, value = torch.randn(2, 1, 5, past + tokens, 48, dtype=dtype)
            mask = torch.ones(tokens, past + tokens, dtype=torch.bool).tril(past)
            mask[:, : past // 2] = False
            whole = attention(query, key, value, mask)
            for t in range(tokens):
                seen = slice(past + t + 1)
                own = attention(
                    query[:, :, t : t + 1],
                    key[:, :, seen],
                    value[:, :, seen],
                    mask[t : t + 1, seen],
                )
                assert torch.equal(own, whole[:, :, t : t + 1])
    finally:
        torch.set_num_threads(before)


def test_lookup_follows_the_longest_match_and_repeats():
    assert Lookup([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3]).guess(2) == ([4, 9], 3)
    assert Lookup([7, 8, 7, 8]).guess(5) == ([7, 8, 7, 8, 7], 2)
    assert Lookup([1, 2, 3]).guess(4) == Lookup([1, 1]).guess(4) == ([], 0)


def test_guesses_that_fail_or_cost_too_much_are_given_up():
    costs = Costs(0, 0)
    assert costs.best([0.9] * 23)[1] > costs.best([0.5] * 23)[1] > costs.best([0.01] * 23)[1] == 0
    assert costs.best([0.9] * 23, each=1.0)[1] == 0
