import pytest

from fxweld.fx_passes.attention import site
from fxweld.graph import aliasing, conditions
from tests.fuzz import compare
from tests.fuzz.graphs import Program

KINDS = {
    *("linear", "gated_mlp", "attention", "quant_linear", "experts", "linear_cross_entropy"),
    *("siblings", "norm", "epilogue", "rotary", "sequence", "add_lora"),
    *("standalone_norm", "causal_conv", "gated_delta", "selective_update", "pointwise", "routing"),
}


def test_random_programs_give_eagers_results():
    reports = [report for seed in range(350) for report in compare.check(seed) or ()]
    sites = [each for report in reports for each in report.sites]
    # Whether a large projection is a candidate depends on the processor.
    assert {each.kind for each in sites if each.fused} - {
        "large_linear",
        "lora",
        "narrow_lora",
    } == KINDS
    assert sum(not each.fused and each.kind != "matmul" for each in sites) > 10


@pytest.mark.slow
def test_a_pass_that_joins_two_copies_is_caught(monkeypatch):
    monkeypatch.setattr(site, "_add_strided_like", lambda node, original: node)
    monkeypatch.setattr(site.Site, "_lies_tokens_first", lambda self, heads: True)
    monkeypatch.setattr(aliasing, "require_unchanged", lambda results, operands: None)
    with pytest.raises(compare.Difference):
        list(map(compare.check, range(1000)))


@pytest.mark.slow
def test_a_pass_that_ignores_writes_is_caught(monkeypatch):
    monkeypatch.setattr(conditions, "first_write", lambda nodes: None)
    with pytest.raises(compare.Difference):
        list(map(compare.check, (seed for seed in range(1000) if Program(seed).trouble > 0.1)))
