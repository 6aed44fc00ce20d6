"""Runs under torchrun, on two CPU ranks. Each case compares with the unsharded model."""

import copy
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxweld
from fxweld.measuring import judge, timing
from fxweld.proof.matmul_cases import Mlp
from tests.support import launches, profiled, reasons


def collectives(ran):
    # Not gloo's own events: those end on another thread, at times after the profile does.
    return sum(count for name, count in ran.items() if name.startswith("c10d::"))


def run_beside_stock(model, call, inner, dynamic=False):
    """Our result, our report, and the ops that ran. There are no more collectives than stock's."""
    counts = []
    for backend in (inner, fxweld.Backend(inner)):
        torch.compiler.reset()
        compiled = copy.copy(model)
        compiled.compile(backend=backend, dynamic=dynamic)
        call(compiled)
        result, ran = profiled(call, compiled)
        counts.append(collectives(ran))
    assert 0 < counts[1] <= counts[0], counts
    return result, backend.reports[-1], ran


def sharded_mlp(inner_width=32, **down):
    torch.manual_seed(0)
    whole = Mlp(16, inner_width)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel(**down)}
    return whole, parallelize_module(copy.deepcopy(whole), MESH, plan)


@torch.no_grad()
def columns_then_rows():
    (whole, model), x = sharded_mlp(), torch.randn(2, 3, 16)
    for inner, dynamic in (("eager", False), ("aot_eager", True)):
        actual, report, ran = run_beside_stock(model, lambda m: m(x) + 0, inner, dynamic)
        torch.testing.assert_close(actual, whole(x))
        assert report.count("gated_mlp") == launches(ran, "gated_mlp") == 1, report


class Head(nn.Module):
    """Under torch 2.11, `compile` passes over the forward of torch's own modules."""

    def __init__(self):
        super().__init__()
        self.words = nn.Linear(16, 21)

    def forward(self, x):
        return self.words(x)


@torch.no_grad()
def uneven_columns_and_tokens_that_are_gathered():
    torch.manual_seed(0)
    whole, x = Head(), torch.randn(4, 16)
    style = ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate())
    model = parallelize_module(copy.deepcopy(whole), MESH, {"words": style})
    own = x.chunk(2)[dist.get_rank()]
    actual, report, ran = run_beside_stock(model, lambda m: m(own) + 0, "aot_eager")
    torch.testing.assert_close(actual, whole(x))
    assert report.count("linear") == launches(ran, "linear") == 1, report


def shards_that_train_are_declined():
    (whole, model), x = sharded_mlp(), torch.randn(3, 16, requires_grad=True)
    actual, report, _ = run_beside_stock(
        model, lambda m: torch.autograd.grad(m(x).square().sum(), x)[0] + 0, "aot_eager"
    )
    torch.testing.assert_close(actual, torch.autograd.grad(whole(x).square().sum(), x)[0])
    assert set(reasons(report, "linear")) == {"it uses the tensor subclass DTensor"}, report


def a_shard_taken_without_gradients_has_none():
    def function(x, w):
        with torch.no_grad():
            frozen = w.to_local()
        return (frozen * x).sum() + (w.to_local() * 2).sum()

    w = distribute_tensor(torch.ones(4), MESH, [Shard(0)]).requires_grad_()
    torch.compile(function, backend=fxweld.Backend("eager"))(torch.full((2,), 5.0), w).backward()
    assert w.grad.to_local().tolist() == [2, 2]


@torch.no_grad()
def ranks_with_other_clocks_and_folders_share_one_verdict():
    times, backend = {"stock": 1.0, "ours": 0.5 + dist.get_rank()}, fxweld.Backend("eager")
    with (
        mock.patch.dict(os.environ, FXWELD_CACHE_DIR=f"{sys.argv[1]}/{dist.get_rank()}"),
        mock.patch.object(judge, "applies_to", return_value=True),
        mock.patch.object(timing, "interleaved", return_value=times),
    ):
        torch.compile(nn.Linear(16, 21).forward, backend=backend)(torch.randn(2, 16))
    reports = [None, None]
    dist.all_gather_object(reports, str(backend.reports[0]))
    assert reports[0] == reports[1]
    assert "µs against" in reports[0]


def data_parallel(wrap):
    torch.manual_seed(0)
    # Each MLP fills a bucket of DDP's, whose smallest is 1 MiB.
    whole, x = nn.Sequential(Mlp(256, 400), Mlp(256, 400)), torch.randn(8, 256)
    model = wrap(copy.deepcopy(whole))

    def step(model, x):
        model.zero_grad()
        model(x).square().mean().backward()

    def own_step(model):
        step(model, x.chunk(2)[dist.get_rank()])

    optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in (whole, model)]
    for _ in range(2):
        ran = run_beside_stock(model, own_step, "aot_eager")[2]
        assert ran["fxweld::gated_mlp_backward_out"] == 2
        step(whole, x)
        for optimizer in optimizers:
            optimizer.step()
    for own, expected in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(getattr(own, "full_tensor", own.detach)(), expected)


def ddp_whose_buckets_split_the_graph():
    data_parallel(lambda model: nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def fsdp2():
    def wrap(model):
        for module in (*model, model):
            fully_shard(module, mesh=MESH)
        return model

    data_parallel(wrap)


def compiled_model_trains(wrap):
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(24).view(4, 6)
    whole, model = load(sys.argv[1]).train(), wrap(fxweld.compile(load(sys.argv[1]).train()))
    own = ids.chunk(2)[dist.get_rank()]
    for _ in range(2):
        ran = profiled(lambda: model(own, labels=own).loss.backward())[1]
        assert ran["fxweld::gated_mlp_backward"] == 2
        assert ran["fxweld::linear_cross_entropy"] == 1
        whole(ids, labels=ids).loss.backward()
        for each in (whole, model):
            torch.optim.SGD(each.parameters(), lr=0.1).step()
            each.zero_grad()
    for found, expected in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(getattr(found, "full_tensor", found.detach)(), expected)


def compiled_model_under_ddp():
    compiled_model_trains(nn.parallel.DistributedDataParallel)


def compiled_model_in_shards():
    def wrap(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=MESH)
        return model

    compiled_model_trains(wrap)


def tp_plan():
    load, folder = transformers.AutoModelForCausalLM.from_pretrained, sys.argv[1]
    ids, settings = torch.tensor([[5, 9, 7]]), {"min_new_tokens": 3, "max_new_tokens": 3}
    expected = load(folder).generate(ids, **settings)
    model = load(folder, distributed_config=transformers.distributed.DistributedConfig(tp_size=2))
    actual, report, ran = run_beside_stock(
        model, lambda m: m.generate(ids, **settings), "eager", None
    )
    assert torch.equal(actual, expected)
    assert all(site.fused for site in report.sites), report
    assert launches(ran, "gated_mlp") == launches(ran, "attention") == 2 * 3

    with warnings.catch_warnings(record=True) as caught:
        actual, ran = profiled(fxweld.compile(model, inner="eager").generate, ids, **settings)
    assert torch.equal(actual, expected)
    assert launches(ran, "gated_mlp") == 2 * 3
    assert sum("to torch.compile, because" in str(each.message) for each in caught) == 1


dist.init_process_group("gloo")
MESH = init_device_mesh("cpu", (2,))
for case in sys.argv[2:]:
    globals()[case]()
    print(f"{case} passed")
dist.destroy_process_group()
