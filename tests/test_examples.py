import pytest

from tests.support import ROOT, python

SHOWS = {
    "direct_ops.py": "logits (4, 1000)",
    "attention.py": "2 of 2 attentions fused",
    "explain.py": "has 3 fused MLPs",
    "prepack.py": "follows the new weights",
    "generate.py": "The sky",
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.name, marks=[pytest.mark.download] * ("generate" in path.name))
        for path in sorted((ROOT / "examples").glob("*.py"))
    ],
)
def test_example(name):
    assert SHOWS[name] in python(ROOT / "examples" / name).stdout
