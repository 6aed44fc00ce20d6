import pytest
import transformers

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
    "finetune.py": "as eager's",
    "finetune.py --lora": "fused (with LoRA",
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
    if name == "finetune.py":
        # Compiling the backward of all 30 layers takes ten minutes on two slow cores.
        source, load = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM
        load.from_pretrained(source, num_hidden_layers=2).save_pretrained(tmp_path)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
        options += "--model", tmp_path
    run = torchrun if name == "distributed.py" else python
    assert SHOWS[command] in run(ROOT / "examples" / name, *options).stdout
