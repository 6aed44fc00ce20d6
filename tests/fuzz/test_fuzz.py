import pytest

from fxweld.fx_passes import proof
from tests.fuzz import compare

KINDS = {
    *("linear", "gated_mlp", "attention", "quant_linear", "experts", "linear_cross_entropy"),
    *("siblings", "norm", "epilogue", "rotary", "sequence"),
}


def test_random_programs_give_eagers_results():
    reports = [report for seed in range(250) for report in compare.check(seed) or ()]
    sites = [site for report in reports for site in report.sites]
    # Whether a large projection is a candidate depends on the processor.
    assert {site.kind for site in sites if site.fused} - {"large_linear"} == KINDS
    assert sum(not site.fused for site in sites) > 10


def test_a_pass_that_ignores_writes_is_caught(monkeypatch):
    monkeypatch.setattr(proof, "first_write", lambda nodes: None)
    with pytest.raises(compare.Difference):
        list(map(compare.check, range(1000)))
