"""Whatever is done to deferred logits gives eager's result, or an error with advice."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxweld
from tests.engine.support import IDS, build, close
from tests.engine.test_training import _with_gradients, pair, step, steps_alike, with_lora  # noqa: F401

ADVICE = r'disable=\("linear_cross_entropy",\)'


@pytest.fixture(autouse=True)
def _reading_is_expected(_inference_without_fallbacks):
    warnings.filterwarnings("ignore", "fxweld.compile computes all the logits")


def models():
    return pair(build().requires_grad_())


def entropy(logits):
    return F.cross_entropy(logits.flatten(0, 1), IDS.flatten())


def reentrant(logits):
    """This is an autograd function, as a hand-written loss would be."""
    return checkpoint(entropy, logits, use_reentrant=True)


def tenth(grad):
    return grad / 10


def test_a_loss_of_the_users_own():
    def loss_of(model):
        logits = model(IDS).logits[:, :-1].float() / 2
        return F.cross_entropy(logits.flatten(0, 1), IDS[:, 1:].flatten(), label_smoothing=0.1)

    steps_alike(*models(), loss_of)


def test_code_that_reads_the_logits_is_named():
    with pytest.warns(UserWarning, match=r"`square` reads them.*test_logits"):
        steps_alike(*models(), lambda m: m(IDS).logits.square().mean(), fuses=False)


# Each takes its steps in order, and ends with the loss.
USES = {
    "an autograd function": lambda z: [reentrant(z)],
    "an edit": lambda z: [z.div_(2), entropy(z)],
    "an edit, and a retained gradient": lambda z: [z.div_(2), z.retain_grad(), entropy(z)],
    "a retained gradient, and an edit": lambda z: [z.retain_grad(), z.div_(2), entropy(z)],
    "a hook after a view": lambda z: [v := z[:], z.register_hook(tenth), entropy(v)],
    "a hook after a read": lambda z: [loss := z.square().mean(), z.register_hook(tenth), loss],
    "a new shape": lambda z: [z.transpose_(1, 2), z.mean() * z.shape[-1]],
}


@pytest.mark.parametrize("name", USES)
def test_a_use_of_the_values(name):
    results = [step(model, lambda m: USES[name](m(IDS).logits)[-1]) for model in models()]
    close(*results)


def test_a_gradient_that_is_retained_after_a_read():
    found = []
    for model in models():
        loss = (logits := model(IDS).logits).square().mean()
        logits.retain_grad()
        loss.backward()
        found.append(logits.grad)
    torch.testing.assert_close(*found)


def test_logits_as_the_root_of_a_backward():
    found = []
    for model in models():
        logits = model(IDS, labels=IDS).logits
        found += torch.autograd.grad(logits, model.lm_head.weight, torch.ones(logits.shape))
    close(*found)


def test_a_read_between_a_checkpointed_loss_and_its_backward():
    def loss_of(model):
        loss = checkpoint(entropy, logits := model(IDS).logits, use_reentrant=False)
        return loss + logits.argmax(-1).sum()

    steps_alike(*models(), loss_of)


REFUSED = {
    "an edit": lambda z: [z.div_(2), reentrant(z).backward()],
    "an edit of a view": lambda z: [z[..., :9].mul_(2), reentrant(z).backward()],
    "a hook": lambda z: [loss := reentrant(z), z.register_hook(tenth), loss.backward()],
    "a hook after the loss": lambda z: [entropy(z), z.register_hook(tenth)],
    "grad": lambda z: torch.autograd.grad(entropy(z), z, materialize_grads=True),
    "grad after a read": lambda z: torch.autograd.grad(z.square().sum(), z, materialize_grads=True),
    "backward": lambda z: [entropy(z).backward(inputs=[z]), z.grad],
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_gradient_that_would_go_past_them_is_refused_with_advice_that_works(name):
    model = models()[1]
    with pytest.raises(RuntimeError, match=ADVICE):
        REFUSED[name](model(IDS).logits)
    REFUSED[name](fxweld.compile(model, disable=("linear_cross_entropy",))(IDS).logits)


def take_a_step(model, output):
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()


@pytest.mark.parametrize("trains_the_head", [False, True])
@pytest.mark.parametrize("change", [take_a_step, lambda model, output: model.bfloat16()])
def test_logits_that_are_read_later_are_that_forwards(change, trains_the_head):
    outputs = []
    for model in models() if trains_the_head else pair(with_lora(build())):
        outputs.append(model(IDS, labels=IDS))
        change(model, outputs[-1])
    close(outputs[1].logits.detach(), outputs[0].logits.detach())


@pytest.mark.parametrize("through_data", [False, True])
def test_a_write_to_a_frozen_head_is_noticed(through_data):
    model = pair(with_lora(build()))[1]
    logits, weight = model(IDS).logits, model.get_output_embeddings().weight
    (weight.data if through_data else weight)[5, 7] += 1e-3
    with pytest.raises(RuntimeError, match="overwritten after the forward"):
        logits.argmax()
