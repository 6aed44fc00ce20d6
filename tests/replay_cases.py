"""Known ways in which replay goes wrong. Each takes simulated graphs or real ones."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import nn

import fxweld
from fxweld.ops import experts, rotary
from fxweld.proof import simulation
from fxweld.proof.accuracy import expect_like_reference
from fxweld.proof.training_cases import chunking
from fxweld.weights.packed_copies import packed_copy_of


def compiled(function, device, kind):
    """On a CPU the launches must stay visible to the simulation, which Inductor's own are not."""
    backend = fxweld.Backend(
        "inductor" if device.type == "cuda" else "eager", strict=True, measure=False
    )
    traced = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    def call(*args):
        result = traced(*args)
        assert backend.reports[-1].count(kind)
        return result

    return call


def new_weights_after_a_refresh(graphs, device):
    model, other = (nn.Sequential(nn.Linear(576, 211)).to(device) for _ in range(2))
    fxweld.prepack(model.requires_grad_(False))
    x, address = torch.randn(4, 576, device=device), packed_copy_of(model[0].weight).data_ptr()
    graph = graphs.capture(compiled(model, device, "linear"), x)
    old = graph.replay().clone()
    model[0].weight.copy_(other[0].weight.detach())
    assert torch.equal(graph.replay(), old), "the graph does not read the packed copy"
    model.load_state_dict(other.state_dict())
    fxweld.refresh(model)
    assert packed_copy_of(model[0].weight).data_ptr() == address
    expect_like_reference(graph.replay(), F.linear, x, *other.parameters())


def a_larger_call_between_capture_and_replay(graphs, device):
    weight, x = torch.randn(256, 4096, device=device) / 64, torch.randn(1, 4096, device=device)
    project = compiled(F.linear, device, "linear")
    graph = graphs.capture(lambda x: project(x, weight), x)
    project(torch.randn(32, 4096, device=device), weight)
    sentinels_intact = graphs.churn(random.Random(0))
    expect_like_reference(graph.replay(), F.linear, x, weight)
    assert sentinels_intact()


def _attend(query, key, value, mask=None):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def _cache(keys, device):
    return [torch.randn(1, 2, keys, 64, device=device) for _ in range(2)]


def more_keys_between_capture_and_replay(graphs, device):
    query, cache = torch.randn(1, 6, 1, 64, device=device), _cache(256, device)
    attend = compiled(_attend, device, "attention")
    graph = graphs.capture(lambda query: attend(query, *cache), query)
    attend(query, *_cache(8192, device))
    sentinels_intact = graphs.churn(random.Random(0))
    expect_like_reference(graph.replay(), _attend, query, *cache)
    assert sentinels_intact()


def a_mask_that_widens_in_place(graphs, device):
    query, cache = torch.randn(1, 6, 1, 64, device=device), _cache(512, device)
    mask = torch.arange(512, device=device).view(1, 1, 1, -1) < 17
    attend = compiled(_attend, device, "attention")
    graph = graphs.capture(lambda query: attend(query, *cache, mask), query)
    mask[..., :400] = True
    expect_like_reference(graph.replay(), _attend, query, *cache, mask)


def a_captured_training_step(graphs, device):
    shapes = (48, 64), (96, 64), (96, 64), (64, 96), (211, 64)
    x, *weights = (torch.randn(shape, device=device).div(4).bfloat16() for shape in shapes)
    labels = torch.randint(211, (48,), device=device)

    def loss(x, gate, up, down, head):
        hidden = x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
        return F.cross_entropy(F.linear(hidden, head), labels)

    def gradients(forward, x, *weights):
        with torch.enable_grad():
            trained = [weight.detach().requires_grad_() for weight in weights]
            found = torch.autograd.grad(forward(x, *trained), trained)
        return torch.cat([gradient.flatten() for gradient in found])

    fused = compiled(loss, device, "linear_cross_entropy")
    with chunking():
        graph = graphs.capture(lambda x: gradients(fused, x, *weights), x)
    for tensor in (x, labels, *weights):
        tensor.copy_(tensor.roll(1, 0))
    labels[:9] = -100
    sentinels_intact = graphs.churn(random.Random(0))
    expect_like_reference(graph.replay(), functools.partial(gradients, loss), x, *weights)
    assert sentinels_intact()


def int4_graphs_in_one_pool(graphs, device):
    model, rng = nn.Sequential(nn.Linear(4096, 256)).to(device, torch.bfloat16), random.Random(0)
    fxweld.quantize(model.requires_grad_(False), "int4", activations="int8")
    forward = compiled(model, device, "quant_linear")
    inputs = [torch.randn(rows, 4096, device=device).bfloat16() for rows in (1, 4, 8, 4, 4)]
    captured = [graphs.capture(forward, x, own_pool=i > 2) for i, x in enumerate(inputs)]
    # The interpreter takes seconds for each.
    for which in (2, *rng.choices(range(3), k=2 if simulation.is_active() else 99)):
        inputs[which].normal_()
        assert torch.equal(captured[which].replay().clone(), forward(inputs[which]))
    for x, replayed in zip(inputs[3:], graphs.replay_on_two_streams(*captured[3:]), strict=True):
        assert torch.equal(replayed, forward(x))


def a_cache_that_fills_under_replay(graphs, device):
    def step(key, keys, values, length):
        angles = key.new_ones(1, 1, 1, 16)
        a = rotary.Arguments(key, key, angles, angles, value=key, keys=keys, values=values)
        return run(*a._replace(length=length))[0]

    key = torch.randn(1, 2, 1, 16, device=device)
    state = [*torch.zeros(2, 1, 2, 12, 16, device=device), torch.tensor(0, device=device)]
    run = rotary.OP
    graph = graphs.capture(lambda key: step(key, *state), key)
    run, expected = rotary.reference, [each.clone() for each in state]
    for _ in range(4):
        key.normal_()
        graph.replay()
        step(key, *expected)
        torch.testing.assert_close(state, expected)


def a_routing_that_changes_under_replay(graphs, device):
    x, weights = torch.randn(4, 32, device=device), torch.randn(3, 3, 32, 32, device=device) / 6
    offsets = torch.tensor([4, 4, 4], dtype=torch.int32, device=device)
    args = *weights, offsets, "silu", None, None
    graph = graphs.capture(lambda x: experts.OP(x, *args), x)
    for ends in ([0, 1, 4], [2, 2, 3]):
        offsets.copy_(torch.tensor(ends))
        expect_like_reference(graph.replay(), experts.reference, x, *args)


CASES = (
    a_cache_that_fills_under_replay,
    a_routing_that_changes_under_replay,
    int4_graphs_in_one_pool,
    a_captured_training_step,
    new_weights_after_a_refresh,
    a_larger_call_between_capture_and_replay,
    more_keys_between_capture_and_replay,
    a_mask_that_widens_in_place,
)
