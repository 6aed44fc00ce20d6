import pytest
import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import ForCausalLMLoss

import fxweld
from fxweld.bench import memory
from fxweld.proof.training_cases import chunking
from tests.support import DTYPES, assert_trains, reasons, weight

V = 101
loss = F.cross_entropy


def inputs(dtype=torch.float32):
    labels = torch.randint(V, (2, 21))
    labels[0, :5] = -100
    tensors = torch.randn(2, 21, 16), 2 * weight(V, 16), torch.randn(V)
    return *(t.to(dtype).requires_grad_() for t in tensors), labels


def with_head(step):
    return lambda x, w, b, labels: step(F.linear(x, w, b), labels)


def flat(logits, labels, **settings):
    return loss(logits.reshape(-1, V), labels.reshape(-1), **settings)


MUST_MATCH = {
    "mean": flat,
    "sum": lambda z, y: flat(z, y, reduction="sum"),
    "each token's": lambda z, y: flat(z, y, reduction="none"),
    "another ignore_index": lambda z, y: flat(z, y.clamp(min=3), ignore_index=3),
    "shifted logits": lambda z, y: flat(z[..., :-1, :].contiguous(), y[:, 1:]),
    "the last token": lambda z, y: loss(z[:, -1], y[:, -1]),
    "one row": lambda z, y: loss(z[1, 0], y[1, 0], reduction="none"),
    "an ellipsis of no axis": lambda z, y: flat(z[:, 1:, ..., :], y[:, 1:]),
    "a slice of every class": lambda z, y: loss(z[0][:, :V, ...], y[0]),
    "a slice past the classes": lambda z, y: flat(z[..., 0:500], y),
    "a new axis": lambda z, y: flat(z[None, :, None, 2::3], y[:, 2::3]),
    "a size as an index": lambda z, y: loss(z[:, y.shape[1] - 2], y[:, -2]),
    "classes second": lambda z, y: loss(z.transpose(1, 2), y, reduction="none"),
    "scaled": lambda z, y: flat(z / -0.7, y),
    "soft cap": lambda z, y: flat(torch.tanh(z / 3.0) * 3.0, y),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", MUST_MATCH)
@pytest.mark.sampled
def test_spellings(spelling, dynamic):
    with chunking():
        function = with_head(MUST_MATCH[spelling])
        assert_trains(function, *inputs(), dynamic=dynamic, linear_cross_entropy=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("items", [None, 50, torch.tensor(50)], ids=["mean", "int", "tensor"])
def test_transformers_loss(dtype, items):
    function = with_head(lambda z, y: ForCausalLMLoss(z, y, V, items))
    with chunking():
        assert_trains(function, *inputs(dtype), computed_in=dtype, linear_cross_entropy=1)


@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_autocast(inner):
    function = torch.autocast("cpu", torch.bfloat16)(with_head(flat))
    assert_trains(
        function, *inputs(), inner=inner, computed_in=torch.bfloat16, linear_cross_entropy=1
    )


def test_an_index_of_the_classes_that_keeps_the_shape():
    args = torch.randn(9, 16, requires_grad=True), weight(9, 16), torch.tensor(3)
    report = assert_trains(lambda x, w, y: loss(F.linear(x, w)[:, 0, ...], y), *args)
    assert reasons(report, "linear_cross_entropy") == ["its logits pass through `getitem`"]


def test_every_token_ignored():
    *tensors, labels = inputs()
    assert_trains(with_head(flat), *tensors, labels.fill_(-100), linear_cross_entropy=1)


def test_classes_that_a_bias_rules_out():
    x, w, b, labels = inputs()
    b = b.detach().masked_fill(torch.arange(V) < 60, -torch.inf)
    with chunking():
        assert_trains(with_head(flat), x, w, b, labels.clamp(min=60), linear_cross_entropy=1)


@pytest.mark.parametrize("label", [V, -1])
def test_a_target_outside_the_vocabulary(label):
    *tensors, labels = inputs()
    compiled = torch.compile(with_head(flat), backend=fxweld.Backend("eager", strict=True))
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        compiled(*tensors, labels.fill_(label))


MUST_NOT_MATCH = {
    "returned": (lambda z, y: (flat(z, y), z), "returns only the loss"),
    "z-loss": (lambda z, y: flat(z, y) + z.logsumexp(-1).mean(), "also used by `logsumexp`"),
    "weighted": (lambda z, y: flat(z, y, weight=torch.arange(V, dtype=z.dtype)), "weighted"),
    "soft targets": (lambda z, y: loss(z[0], torch.ones(21, V, dtype=z.dtype)), "class indices"),
    "some classes": (lambda z, y: loss(z[0, :, :50], y[1] % 50), "pass through `getitem`"),
    "a bool": (lambda z, y: flat(z[True], y), "pass through `getitem`"),
    "scaled by class": (lambda z, y: flat(z * torch.arange(V), y), "not one number"),
    "picked rows": (lambda z, y: loss(z[0][y[1] % 21], y[1]), "pass through `getitem`"),
    "over the tokens": (lambda z, y: loss(z, torch.zeros(2, V).long()), "not the head's outputs"),
    "refolded": (lambda z, y: loss(z[0].view(V, 21), torch.zeros(V).long()), "pass through `view`"),
    "offset": (lambda z, y: flat(z + torch.arange(V), y), "pass through `add`"),
    "rounded": (lambda z, y: flat(z.bfloat16().to(z.dtype), y), "rounds"),
}


@pytest.mark.parametrize("case", MUST_NOT_MATCH)
def test_declined(case):
    step, reason = MUST_NOT_MATCH[case]
    (given,) = reasons(assert_trains(with_head(step), *inputs()), "linear_cross_entropy")
    assert reason in given


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_label_smoothing(reduction):
    step = with_head(lambda z, y: flat(z, y, label_smoothing=0.1, reduction=reduction))
    assert assert_trains(step, *inputs(), linear_cross_entropy=1).count("linear_cross_entropy") == 1


def test_the_logits_are_never_held():
    tokens, vocabulary = 512, 40_000
    x, w = torch.randn(tokens, 8, requires_grad=True), weight(vocabulary, 8).requires_grad_()
    labels = torch.randint(vocabulary, (tokens,))
    compiled = torch.compile(lambda: loss(F.linear(x, w), labels), backend=fxweld.Backend())
    compiled().backward()
    peak = memory.allocated_by(lambda: compiled().backward(), x.device)
    assert peak < tokens * vocabulary * 4 / 10
