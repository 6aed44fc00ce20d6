"""Runs a program in eager, in fp64 and compiled, and compares all that a caller can see."""

import contextlib
import itertools
from unittest import mock

import torch
import torch.nn.functional as F

import fxweld
from fxweld.proof.accuracy import expect, in_fp64, naming
from tests.fuzz.graphs import Program
from tests.fx_passes.test_experts import by_loop
from tests.support import Joining, copies


class Difference(Exception):
    """The backend differs from eager on a program on which stock torch.compile does not."""


def _observe(program, function, args):
    """The results, the inputs as the call leaves them, and the gradients."""
    flags = [each.requires_grad for each in program.inputs.values()]
    args = [arg.requires_grad_(flag) for arg, flag in zip(copies(args), flags, strict=True)]
    with torch.autocast("cpu", torch.bfloat16, enabled=program.autocast):
        results = function(*args)
    seen = {f"result {i}": each for i, each in enumerate(results)}
    seen |= {f"input {i}": each for i, each in enumerate(args)}
    roots = [each for each in results if each.requires_grad]
    if roots:
        seeds = [torch.arange(r.numel()).cos().bfloat16().to(r.dtype).view(r.shape) for r in roots]
        trained = [arg for arg in args if arg.requires_grad]
        gradients = torch.autograd.grad(roots, trained, seeds, materialize_grads=True)
        seen |= {f"gradient {i}": each for i, each in enumerate(gradients)}
    return seen


def _layout(tensor):
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.shape, tensor.dtype, tensor.requires_grad, strides


def _aliases(seen):
    tensors = [each for name, each in seen.items() if not name.startswith("gradient")]
    pairs = itertools.combinations((t.untyped_storage().data_ptr() for t in tensors), 2)
    return [a == b for a, b in pairs]


def _compare(program, actual, eager, oracle):
    floats = [each.dtype for each in eager.values() if each.is_floating_point()]
    eps = max(torch.finfo(dtype).eps for dtype in floats + [torch.bfloat16] * program.autocast)
    expect(actual.keys() == eager.keys(), "other tensors have gradients")
    expect(_aliases(actual) == _aliases(eager), "other tensors share memory")
    for name, found in actual.items():
        with naming(name):
            # Autograd promises no strides for a gradient.
            fields = slice(2 if name.startswith("gradient") else None)
            layouts = _layout(found)[fields], _layout(eager[name])[fields]
            expect(layouts[0] == layouts[1], f"{layouts[0]}, against eager's {layouts[1]}")
            found, own, exact = (each[name].detach().double() for each in (actual, eager, oracle))
            if not (own.isfinite().all() and exact.isfinite().all()):
                continue
            # Wider than an op's own bound, since a chain of them magnifies each rounding.
            error, eager_error = (float((each - exact).abs().max()) for each in (found, own))
            bound = 8 * eager_error + max(16 * eps, 2e-5) * max(float(exact.abs().max()), 1)
            expect(error <= bound, f"error {error:.3g}, against eager's {eager_error:.3g}")


def _compiled(program, backend):
    return torch.compile(
        program.function(), backend=backend, fullgraph=True, dynamic=program.dynamic
    )


def check(seed):
    """The backend's reports, or None if eager or stock torch.compile cannot run this program."""
    program = Program(seed)
    kind = Joining if program.runs_eagerly else fxweld.Backend
    args, backend = list(program.inputs.values()), kind(program.inner)
    try:
        eager = _observe(program, program.function(), args)
        with mock.patch.object(F, "grouped_mm", by_loop):
            oracle = _observe(program, program.function(), in_fp64(args))
    except (RuntimeError, IndexError, ValueError):
        return None
    try:
        _compare(program, _observe(program, _compiled(program, backend), args), eager, oracle)
    except (AssertionError, RuntimeError, ValueError) as error:
        with contextlib.suppress(AssertionError, RuntimeError):
            stock = _observe(program, _compiled(program, program.inner), args)
            _compare(program, stock, eager, oracle)
            settings = {k: getattr(program, k) for k in ("dtype", "autocast", "dynamic", "inner")}
            raise Difference(f"seed {seed}, {settings}\n{program.source}") from error
        return None
    return backend.reports
