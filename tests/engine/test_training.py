"""A plain loop over a compiled model: eager's losses and gradients, from our ops."""

import copy
import functools

import pytest
import torch
import transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import fxweld
from tests.engine.support import IDS, MASK, build
from tests.support import profiled

LOSSES = "fxweld::linear_cross_entropy", "fxweld::quant_linear_cross_entropy"


@pytest.fixture(autouse=True)
def _with_gradients():
    with torch.enable_grad():
        yield


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def pair(model):
    return model.train(), fxweld.compile(copy.deepcopy(model))


def own_loss(model, ids=IDS, mask=MASK):
    return model(ids, attention_mask=mask, labels=ids).loss


def step(model, loss_of, *args):
    torch.manual_seed(0)
    model.zero_grad()
    loss = loss_of(model, *args)
    loss.backward()
    grads = [each.grad.flatten().float() for each in model.parameters() if each.requires_grad]
    return loss.detach(), torch.cat(grads)


def steps_alike(eager, compiled, loss_of=own_loss, *args, tolerance=1e-4, fuses=True):
    found, ran = profiled(step, compiled, loss_of, *args)
    for own, expected in zip(found, step(eager, loss_of, *args), strict=True):
        assert (own - expected).norm() <= tolerance * expected.norm()
    assert fuses == any(ran[name] for name in LOSSES)
    return ran


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "gemma2"])
def test_full_fine_tuning(name):
    steps_alike(*pair(build(name).requires_grad_()))


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_lora_in_bf16(checkpointing):
    model = with_lora(build().bfloat16())
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=checkpointing)
        model.enable_input_require_grads()
    ran = steps_alike(*pair(model), tolerance=0.04)
    assert ran["fxweld::gated_mlp_backward"] == 2


def test_dropout_draws_eagers_numbers():
    steps_alike(*pair(with_lora(build(), lora_dropout=0.3)))


def test_layers_and_lengths_share_one_trace(traces):
    eager, compiled = pair(with_lora(build(num_hidden_layers=3), r=5))
    steps_alike(eager, compiled)
    for ids, mask in ((IDS[:2, :6], MASK[:2, :6]), (IDS.repeat(2, 5), MASK.repeat(2, 5))):
        steps_alike(eager, compiled, own_loss, ids, mask)
    assert len(traces) == 1


def test_lora_over_4_bits():
    model = build(intermediate_size=192)
    fxweld.quantize(model, "int4", group_size=32, activations=None)
    eager, compiled = pair(with_lora(model))
    assert steps_alike(eager, compiled)["fxweld::quant_gated_mlp_backward"] == 2


def test_autocast():
    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16):
            return own_loss(model)

    steps_alike(*pair(build().requires_grad_()), loss_of, tolerance=0.04)


def test_generating_between_steps():
    eager, compiled = pair(with_lora(build()))
    for _ in range(2):
        steps_alike(eager.train(), compiled.train())
        texts = []
        for model in (eager, compiled):
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            texts.append(model.eval().generate(input_ids=IDS, max_new_tokens=5))
        assert torch.equal(*texts)


def test_selective_checkpointing_runs_eager_and_says_so():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    settings, models = {"use_reentrant": False, "context_fn": contexts}, pair(with_lora(build()))
    for model in models:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=settings)
    with pytest.warns(UserWarning, match="in eager, because"):
        steps_alike(*models)


def test_a_checkpoint_outlives_a_call_that_collects_outputs():
    def loss_of(model):
        return own_loss(model) + model(IDS, labels=IDS, output_router_logits=True).loss

    model = build("mixtral").requires_grad_()
    model.gradient_checkpointing_enable()
    if "__call__" in vars(transformers.modeling_layers.GradientCheckpointingLayer):
        pytest.skip("This transformers checkpoints outside a layer's forward.")
    with pytest.warns(UserWarning, match="a router's logits"):
        steps_alike(*pair(model), loss_of)
