import pytest

from tests.support import ROOT, python, torchrun

SHOWS = {
    "direct_ops.py": "logits (4, 1000)",
    "attention.py": "2 of 2 attentions fused",
    "explain.py": "has 3 fused MLPs",
    "prepack.py": "follows the new weights",
    "custom_pass.py": "squared_relu: 1 fused",
    "distributed.py": "Tensor parallelism: as on one device",
    "generate.py": "The sky",
    "quantize.py": "Paris",
    "finetune.py": "says: Arr, that be",
}
DOWNLOADS = ("generate.py", "finetune.py", "quantize.py")


def test_every_example_is_listed():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} <= set(SHOWS)


@pytest.mark.parametrize(
    "command",
    [pytest.param(c, marks=[pytest.mark.download] * c.startswith(DOWNLOADS)) for c in SHOWS],
)
@pytest.mark.slow
@pytest.mark.sampled(count=2)
def test_example(command, tmp_path):
    name, *options = command.split()
    run = torchrun if name == "distributed.py" else python
    assert SHOWS[command] in run(ROOT / "examples" / name, *options).stdout
