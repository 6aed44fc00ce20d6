"""Never slower than stock. The mechanism runs here on a CPU, mostly under a clock that is set."""

import copy
import re
from unittest import mock

import pytest
import torch
import transformers
from torch._inductor.utils import run_and_get_code

import fxweld
from fxweld.bench.decode import cache_keyword
from fxweld.measuring import judge, timing
from fxweld.proof.matmul_cases import Mlp
from tests.engine import architectures
from tests.engine.support import build
from tests.support import launches, profiled

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture(autouse=True)
def _measuring_on_a_cpu(monkeypatch, tmp_path):
    monkeypatch.setenv("FXWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(judge, "applies_to", lambda device: True)


def clock(ours):
    """The original takes 1 ms. Each peer still runs, as often as a real clock would run it."""

    def interleaved(peers, rounds, device, captured=True):
        for work in list(peers.values()) * rounds:
            work()
        return {"stock": 1.0, "ours": ours}

    return mock.patch.object(timing, "interleaved", side_effect=interleaved)


def decode_step(model, backend):
    torch.compiler.reset()
    cache = {cache_keyword(model): transformers.StaticCache(model.config, max_cache_len=8)}
    model(torch.tensor([[4, 5]]), **cache)
    compiled = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)
    return compiled(torch.tensor([[6]]), **cache).logits


@pytest.mark.slow
def test_losing_everywhere_gives_stocks_own_wrapper():
    def wrapper(backend):
        with torch._inductor.config.patch(fx_graph_cache=False):
            source = run_and_get_code(decode_step, model, backend)[1][-1]
        return re.sub(r"#.*|/\*.*\*/", "", source)

    model, backend = build(num_hidden_layers=1), fxweld.Backend(strict=True)
    with clock(ours=0.98):
        ours = wrapper(backend)
    assert ours == wrapper("inductor")
    sites = backend.reports[0].sites
    assert {site.kind for site in sites} == {"attention", "gated_mlp", "linear", "rotary"}
    assert all(site.left_to_stock and "980.0 µs against 1000.0" in site.reason for site in sites)


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3", "gemma2", "mixtral", "gpt2", "gpt_oss"])
def test_winning_everywhere_changes_nothing_and_a_warm_cache_measures_nothing(name):
    def run(**settings):
        backend = fxweld.Backend("eager", **settings)
        logits = decode_step(model, backend)
        return logits, [(site.kind, site.fused, site.module) for site in backend.reports[0].sites]

    model = build(name, num_hidden_layers=2)
    with clock(ours=0.9) as timed:
        expected = run(measure=False)
        assert not timed.called
        for is_cold in (True, False):
            timed.reset_mock()
            logits, sites = run()
            assert sites == expected[1]
            assert torch.equal(logits, expected[0])
            assert timed.called == is_cold


def test_alike_layers_are_measured_once_and_attention_at_three_fills():
    with clock(ours=0.9) as timed:
        decode_step(build(num_hidden_layers=4), backend := fxweld.Backend("eager"))
    # The others are QKV, rotary, the output projection, the MLP and the head.
    assert timed.call_count == 3 + 5
    (note,) = {site.note for site in backend.reports[0].sites if site.kind == "attention"}
    assert re.findall(r"at (\d+)% full", note) == ["12", "50", "100"]


@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_symbolic_rows_add_no_guard_and_no_random_number_is_drawn(inner):
    model, backend = Mlp(32, 48), fxweld.Backend(inner)
    compiled, x = torch.compile(model, backend=backend, dynamic=True), torch.randn(700, 32)
    state = torch.get_rng_state()
    with clock(ours=0.5):
        compiled(x[:5].clone())
    assert torch.equal(state, torch.get_rng_state())
    (site,) = backend.reports[0].sites
    assert re.findall(r"at (\d+) rows", site.note) == ["1", "16", "32", "512"]
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 33, 700):
            torch.testing.assert_close(compiled(x[:rows].clone()), model(x[:rows]))


def broken(mend):
    """Passes each result of the op, in the site that is measured, through `mend`."""
    called = judge._called
    return mock.patch.object(judge, "_called", lambda *args: list(map(mend, called(*args))))


def refuse(result):
    raise RuntimeError("ptxas fatal")


@pytest.mark.parametrize(
    ("mend", "reason"),
    [(refuse, "does not build or run: RuntimeError: ptxas fatal"), (torch.neg, "disagrees")],
)
def test_a_fault_is_reported_and_strict_raises(mend, reason):
    model, x = Mlp(32, 48), torch.randn(2, 32)
    with clock(ours=0.5), broken(mend), pytest.warns(UserWarning, match=reason):
        result = torch.compile(model, backend=fxweld.Backend("eager"))(x)
    assert torch.equal(result, model(x))
    torch.compiler.reset()
    with (
        clock(0.5),
        broken(mend),
        pytest.warns(UserWarning, match=reason),
        pytest.raises(Exception, match=reason),
    ):
        torch.compile(model, backend=fxweld.Backend("eager", strict=True))(x)


@pytest.mark.parametrize("trains", [False, True])
def test_a_site_that_is_not_there_for_speed_is_not_measured(trains):
    backend = fxweld.Backend("eager", batch_invariant=not trains)
    with clock(ours=2.0) as timed, torch.set_grad_enabled(trains):
        torch.compile(Mlp(32, 48), backend=backend)(torch.randn(2, 32))
    assert backend.reports[0].count("gated_mlp") == 1
    assert not timed.called


@pytest.mark.parametrize(("ours", "fused"), [(0.5, True), (2.0, False)])
def test_a_compiled_model_measures_too(ours, fused, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "programs"))
    model, ids = build(), torch.tensor([[4, 5, 6]])
    compiled = fxweld.compile(copy.deepcopy(model), strict=True)
    with clock(ours):
        compiled.generate(ids, max_new_tokens=4)
    found, ran = profiled(compiled.generate, ids, max_new_tokens=4)
    assert torch.equal(found, model.generate(ids, max_new_tokens=4))
    assert bool(launches(ran, "gated_mlp")) == bool(launches(ran, "linear")) == fused


def test_quantized_and_prepacked_sites_are_measured():
    quantized, prepacked = build(), build()
    fxweld.quantize(quantized, "int4")
    fxweld.prepack(prepacked, layers="*")
    for model in (quantized, prepacked):
        with clock(ours=0.5):
            decode_step(model, backend := fxweld.Backend("eager", strict=True))
        mlps = [site for site in backend.reports[0].sites if site.kind == "gated_mlp"]
        assert [site.fused and "µs against" in site.note for site in mlps] == [True, True]


def test_with_a_real_clock_the_verdict_follows_the_times():
    model, x, backend = Mlp(512, 2048).bfloat16(), torch.randn(2, 512).bfloat16(), fxweld.Backend()
    compiled = torch.compile(model, backend=backend, dynamic=False)
    compiled(x)
    result, ran = profiled(compiled, x)
    site = backend.reports[0].sites[0]
    ours, stock = map(float, re.findall(r"\d+\.\d", site.note or site.reason))
    assert site.fused == bool(launches(ran, "gated_mlp"))
    assert site.fused == (stock / ours >= judge.MARGIN) or abs(stock / ours - judge.MARGIN) < 0.01
    torch.testing.assert_close(result, model(x), atol=0.01, rtol=0.02)


def _sliced_cache(q, k, v, n):
    return torch.nn.functional.scaled_dot_product_attention(
        q, k[:, :, : n.shape[0]], v[:, :, : n.shape[0]]
    )


def _unscaled(q, k, v, n):
    return (q @ k.mT).softmax(-1) @ v


def _first_rows(q, k, v, n):
    return torch.nn.functional.linear(k[0, 0, : n.shape[0]], v[0, 0])


@pytest.mark.parametrize("function", [_sliced_cache, _unscaled, _first_rows])
def test_a_slice_or_rounding_is_no_fault(function):
    q, (k, v) = torch.randn(1, 2, 1, 256).bfloat16(), torch.randn(2, 1, 2, 200, 256).bfloat16()
    torch._dynamo.mark_dynamic(n := torch.empty(20), 0)
    with clock(ours=0.5):
        torch.compile(function, backend=(backend := fxweld.Backend("eager", strict=True)))(
            q, k, v, n
        )
    (site,) = backend.reports[0].sites
    assert "µs against" in site.note
    assert not re.search("1024|512", site.note)


@pytest.mark.slow
def test_a_recurrent_step_is_measured_on_states_of_its_own():
    model, ids = architectures.build("qwen3_5_text", is_causal=True), torch.tensor([[4, 5, 6, 7]])
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **settings).logits
    with clock(ours=0.9):
        found = fxweld.compile(model).generate(ids, **settings).logits
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
    sites = model.forward.backend.reports[-1].sites
    assert [site.reason for site in sites if not site.fused] == []
    assert all("µs" in site.note for site in sites if site.kind in ("causal_conv", "gated_delta"))
    assert sum(site.kind == "gated_delta" for site in sites) == 3
