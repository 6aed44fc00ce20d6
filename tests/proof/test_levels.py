"""Every op, at every level of proof that needs no GPU. A level raises where it fails."""

import re

import pytest
import torch

from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.lowerings import LOWERINGS
from fxweld.proof import levels
from fxweld.proof.op_db import OP_DB
from tests.support import ROOT

every_op = pytest.mark.parametrize("name", OP_DB)


def test_every_op_with_gpu_kernels_is_listed():
    listed = {info.op.overloadpacket for info in OP_DB.values()}
    assert listed == {op.overloadpacket for op, lowering in LOWERINGS.items() if lowering.launch}


def test_the_docs_have_every_op_and_target():
    (table,) = re.findall(r"^\| op \|.*?\n\n", (ROOT / "docs/proof.md").read_text(), re.S | re.M)
    assert all(f"`{name}`" in table for name in OP_DB)
    assert all(target in table for target in TARGETS)


@every_op
def test_reference(name):
    assert re.match(r"[1-9]\d+ cases", levels.reference(name, torch.device("cpu")))


@pytest.mark.slow
@pytest.mark.sampled(count=3)
@every_op
def test_replay_of_the_cpp_kernels(name):
    assert levels.replayed_on_cpu(name) == "200 replays"


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.sampled
@every_op
@pytest.mark.parametrize("target", levels.INTERPRETED_TARGETS)
def test_interpreter(interpreter, sample, name, target):
    assert re.match(r"[1-9]\d+ cases", interpreter(levels.interpreted, name, target, sample(10)))


@pytest.mark.slow
@pytest.mark.sampled(count=3)
@every_op
def test_generated_code(interpreter, name):
    assert interpreter(levels.wrapper_inspected, name) == "static and dynamic shapes"


@pytest.mark.slow
@pytest.mark.sampled(count=3)
@every_op
@pytest.mark.parametrize("target", levels.INTERPRETED_TARGETS)
def test_replay_of_the_templates(interpreter, name, target):
    assert interpreter(levels.replayed_in_simulation, name, target) == "4 replays"


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.sampled
@every_op
@pytest.mark.parametrize("target", TARGETS)
def test_cross_compile(compiler, sample, name, target):
    assert re.match(r"[1-9]\d* kernels", compiler(levels.cross_compiled, name, target, sample(3)))
