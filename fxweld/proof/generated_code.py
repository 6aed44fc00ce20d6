"""Reads the wrapper that Inductor generates for CUDA, and runs it under the interpreter."""

import re

import torch
from torch import Tensor

from fxweld.backend import Backend
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.lowerings import LOWERINGS
from fxweld.proof import simulation, torch_private
from fxweld.proof.accuracy import expect, expect_close, naming
from fxweld.proof.op_info import OpInfo
from fxweld.proof.torch_private import Wrapper
from fxweld.weights.layers import dequantized

WIDTH, INNER = 48, 16
_BUFFER = re.compile(r"\b(?:buf\d+|arg\d+_1)\b")
_LIST_OF_RESULTS = re.compile(r"\[(?:buf|reinterpret).*\](?:, \d+)?\)")
_ASSIGNMENT = re.compile(r"\s*(buf\d+) = (.*)")


def inspect(wrapper: Wrapper, info: OpInfo, layers: int) -> None:
    out_op, scratch_names = LOWERINGS[info.op].out_op, LOWERINGS[info.op].scratch_names
    body = re.sub(r"#.*", "", wrapper.source[wrapper.source.index("def call(") :])
    body = body[: body.rindex("\n", 0, body.index("aten.topk"))]

    allocation: dict[str, str] = {}  # maps each buffer to the first one that had its memory
    launches, scratches, kernels = [], [], []
    for line in body.splitlines():
        if assigned := _ASSIGNMENT.match(line):
            name, origin = assigned.groups()
            fresh = origin.startswith("empty_strided_cuda(")
            allocation[name] = name if fresh else allocation.get(_BUFFER.findall(origin)[0], "")
        elif f"torch.ops.{out_op}(" in line:
            launches.append(_BUFFER.findall(line))
            listed = _LIST_OF_RESULTS.search(line)
            results = len(_BUFFER.findall(listed[0])) if listed else 1
            before = launches[-1][:-results]
            scratches.append(before[len(before) - len(scratch_names) :])
        elif ".run(" in line:
            kernels.append(line)

    expect(launches and len(launches) % layers == 0, f"{len(launches)} launches of {out_op}")
    expect(
        all(allocation.get(buffer) for scratch in scratches for buffer in scratch),
        "the wrapper does not allocate a scratch buffer",
    )
    touched = {buffer for line in kernels for buffer in _BUFFER.findall(line)}
    expect(
        not re.search(r"clone|\.copy_|contiguous", body) and len(kernels) == info.stock_kernels,
        f"the wrapper copies something, or has {len(kernels)} kernels for {info.stock_kernels}",
    )
    expect(not touched & {b for scratch in scratches for b in scratch}, "a kernel touches scratch")
    per_layer = len(launches) // layers
    earlier = {allocation[b] for launch in launches[:-per_layer] for b in launch if b in allocation}
    last = {allocation[b] for scratch in scratches[-per_layer:] for b in scratch}
    expect(last <= earlier, "the last layer allocates scratch that earlier layers have left free")
    weights = {b for launch in launches for b in launch if b.startswith("arg")}
    weights.discard(launches[0][0])  # x
    static = {f"arg{index}_1" for index in wrapper.static_inputs}
    expect(weights and weights <= static, f"{sorted(weights - static)} are not static inputs")


def _with_logits(model: torch.nn.Module, x: Tensor) -> Tensor:
    """Inductor holds a buffer for reuse only below the graph's peak, which logits usually set."""
    hidden = model(x)
    return hidden + hidden.repeat(1, 128).topk(1).values


def check(info: OpInfo, target: str = "sm_90") -> str:
    torch.manual_seed(0)
    with (
        simulation.simulating(target),
        info.splitting(),
        torch_private.generating_cuda_wrappers(TARGETS[target]) as wrappers,
    ):
        model = info.model(WIDTH, INNER, torch.bfloat16, simulation.CPU)
        eager, oracle = dequantized(model), dequantized(model, torch.float64)
        for dynamic, batches in ((False, [4]), (True, [5, 20, 40])):
            torch.compiler.reset()
            backend = Backend(strict=True, disable=info.disable)
            compiled = torch.compile(_with_logits, backend=backend, dynamic=dynamic, fullgraph=True)
            for rows in batches:
                with naming(f"dynamic={dynamic}, {rows} rows"):
                    x = torch.randn(rows, WIDTH, dtype=torch.bfloat16)
                    expected = _with_logits(eager, x), _with_logits(oracle, x.double())
                    expect_close(compiled(model, x), *expected)
                    inspect(wrappers[-1], info, len(model.layers))
    expect(len(wrappers) == 2, "a change of batch size recompiled")
    return "static and dynamic shapes"
