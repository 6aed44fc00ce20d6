"""What many tests share. It imports no test package, so that GPU tests run on a bare machine."""

import collections
import os
import subprocess
import sys
from pathlib import Path

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx.node import map_aggregate

import fxweld
from fxweld import pipeline
from fxweld.graph.calls import read
from fxweld.proof.accuracy import expect_close, in_fp64

ROOT = Path(__file__).parent.parent
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def examples(count):
    """The number of examples of a property test, which FXWELD_EXAMPLES multiplies."""
    return round(count * float(os.environ.get("FXWELD_EXAMPLES", 1)))


def weight(features, k, dtype=torch.float32):
    return (torch.randn(features, k) / max(k, 1) ** 0.5).to(dtype)


def profiled(function, *args, **kwargs):
    """The call's result, and how often each op ran in it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*args, **kwargs)
    return result, collections.Counter(event.name for event in profile.events())


def copies(args):
    """Copies with the same strides, for functions that write to their arguments."""

    def copy(arg):
        if not isinstance(arg, torch.Tensor):
            return arg
        storage = arg.untyped_storage().clone()
        return arg.new_empty(0).set_(storage, arg.storage_offset(), arg.shape, arg.stride())

    return map_aggregate(tuple(args), copy)


LATER_FUSIONS = "siblings", "norm", "epilogue", "rotary", "causal_conv", "gated_delta"
LATER_FUSIONS += "selective_update", "pointwise", "sequence"


class Joining(fxweld.Backend):
    """It joins pointwise work too, as `fxweld.compile` does."""

    @property
    def settings(self):
        return super().settings._replace(runs_eagerly=True)


def run_like_eager(function, args, backend, dynamic):
    """Results and arguments end as in eager. Returns the report, and how often each op ran."""
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    compiled(*copies(args))
    runs = ours, eagers, oracles = copies(args), copies(args), in_fp64(copies(args))
    actual, ran = profiled(compiled, *ours)
    results = [actual, function(*eagers), function(*oracles)]
    leaves = (
        [*(r if isinstance(r, tuple) else [r]), *a] for r, a in zip(results, runs, strict=True)
    )
    for found, eager, oracle in zip(*leaves, strict=True):
        if isinstance(eager, torch.Tensor) and eager.is_floating_point() and eager.itemsize > 1:
            expect_close(found, eager, oracle)
        elif isinstance(eager, torch.Tensor) and eager.dtype == torch.int64:
            assert torch.equal(found, eager)
    (report,) = backend.reports
    return report, ran


def assert_fuses(function, *args, inner="eager", dynamic=False, **counts):
    """With the later fusions off, exactly these ops are reported and run, with eager's results."""
    backend = fxweld.Backend(inner, disable=(*LATER_FUSIONS, "large_linear"))
    report, ran = run_like_eager(function, args, backend, dynamic)
    for kind in pipeline.PASSES:
        own = (
            ran[f"fxweld::{kind}_out"] + (kind == "gated_mlp") * ran["fxweld::quant_gated_mlp_out"]
        )
        assert report.count(kind) == own == counts.get(kind, 0), report
    return report


def assert_joins(function, *args, inner="eager", backend=fxweld.Backend, **counts):
    """Exactly these later fusions are reported, their ops run, and the results are eager's."""
    report, ran = run_like_eager(function, args, backend(inner), dynamic=False)
    assert {k: report.count(k) for k in LATER_FUSIONS} == dict.fromkeys(
        LATER_FUSIONS, 0
    ) | counts, report
    joined = sum(count for name, count in ran.items() if name.endswith("_fused_out"))
    assert joined == max(map(report.count, LATER_FUSIONS[:3]))
    assert all(ran[f"fxweld::{kind}_out"] == report.count(kind) for kind in LATER_FUSIONS[3:])
    return report


def launches(ran, kind):
    """Counts the launches of this kind's op, in its plain and its fused form."""
    return ran[f"fxweld::{kind}_out"] + ran[f"fxweld::{kind}_fused_out"]


def assert_trains(
    function, *args, inner="eager", dynamic=False, recompute=True, computed_in=None, **counts
):
    """These ops are reported and run both ways; results and gradients are eager's."""
    backend = fxweld.Backend(inner, recompute=recompute)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)

    def run(forward, args):
        result = forward(*args)
        result = result[0] if isinstance(result, tuple) else result
        seed = torch.linspace(1, -1, result.numel()).bfloat16().to(result.dtype).view(result.shape)
        trained = [arg for arg in args if arg.requires_grad]
        return result.detach(), *torch.autograd.grad(result, trained, seed)

    run(compiled, args)
    actual, ran = profiled(run, compiled, args)
    for results in zip(actual, run(function, args), run(function, in_fp64(args)), strict=True):
        expect_close(*results, computed_in=computed_in)
    report = backend.reports[-1]
    for kind in ("gated_mlp", "linear_cross_entropy"):
        assert report.count(kind) == ran[f"fxweld::{kind}_backward_out"] == counts.pop(kind, 0)
    for kind, count in counts.items():
        own = launches(ran, kind) + ran[f"fxweld::{kind}_forward_out"]
        assert report.count(kind) == own == count, report
    return report


def reasons(report, kind):
    return [site.reason for site in report.sites if site.kind == kind and not site.fused]


def before_and_after(function, *args):
    """Dynamo's graph and its rewrite, in a short form that is the same on every torch."""
    texts = []

    def backend(module, inputs):
        rewritten, _ = pipeline.rewrite(module)
        texts.append(f"{_listing(module)}\n--\n{_listing(rewritten)}")
        return rewritten.forward

    actual = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*args)
    torch.testing.assert_close(actual, function(*args))
    return texts[0]


def forward_and_backward(function, *args):
    """The ops of the two graphs that AOTAutograd makes of the rewrite, but for views."""
    texts = []

    def record(module, inputs):
        targets = [node.target for node in module.graph.nodes if hasattr(node.target, "is_view")]
        texts.append("\n".join(target.name() for target in targets if not target.is_view))
        return make_boxed_func(module.forward)

    def backend(module, inputs):
        return aot_autograd(fw_compiler=record)(pipeline.rewrite(module)[0], inputs)

    torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*args).backward()
    return "\n--\n".join(texts)


def _listing(module):
    names, lines = {}, []

    def spelled(arg):
        if isinstance(arg, list | tuple) and any(isinstance(a, torch.fx.Node) for a in arg):
            return f"[{', '.join(map(spelled, arg))}]"
        return names[arg] if isinstance(arg, torch.fx.Node) else repr(arg)

    for node in module.graph.nodes:
        if node.op == "placeholder":
            names[node] = str(node.target).removeprefix("L_").rstrip("_")
        elif node.op != "output":
            names[node] = f"t{len(lines)}"
            arguments = ", ".join(map(spelled, read(node).args or node.args))
            lines.append(f"{names[node]} = {read(node).name}({arguments})")
    return "\n".join(lines)


def python(*arguments, cwd=ROOT, check=True, **environment):
    """Runs a fresh interpreter, in which this checkout is importable."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def torchrun(*arguments):
    """On two CPU ranks, which meet on loopback."""
    launcher = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return python("-m", *launcher, "--nproc-per-node=2", *arguments, **environment)
