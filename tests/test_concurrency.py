"""Threads, forks and long runs. tests/kernels/test_build.py has the cache's share of this."""

import gc
import multiprocessing
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

import fxweld
from fxweld.bench.decode import cache_keyword
from tests import zoo
from tests.support import python

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def llama(inner):
    """The model, a compiled call for its logits, and that call's backend."""
    model, backend = zoo.build(zoo.FAMILIES["llama"]), fxweld.Backend(inner, strict=True)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    return model, torch.no_grad()(lambda ids: compiled(ids, use_cache=False).logits), backend


def test_two_threads_call_one_compiled_model():
    model, logits, backend = llama("inductor")
    prompts = list(torch.randint(3, 211, (200, 2, 3)))
    with ThreadPoolExecutor(2) as pool:  # both arrive while it compiles, too
        together = list(pool.map(logits, prompts, timeout=900))
    assert all(map(torch.equal, together, map(logits, prompts)))
    torch.testing.assert_close(together[-1], model(prompts[-1]).logits)
    assert backend.reports[-1].count("sequence")


def test_one_thread_and_more_threads_than_rows(threads):
    (model, logits, backend), ids = llama("eager"), torch.tensor([[7]])
    for count in (1, 16):
        threads(count)
        torch.testing.assert_close(logits(ids), model(ids).logits)
        assert backend.reports[-1].count("attention") == 2


def test_a_forked_child_runs_the_compiled_model(threads):
    """With one thread, as a DataLoader's workers have: OpenMP's own do not survive a fork."""
    (_, logits, _), ids = llama("eager"), torch.tensor([[7, 9]])
    logits(ids)
    threads(1)
    expected = logits(ids)

    def child():
        assert torch.equal(logits(ids), expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def resident_kib():
    gc.collect()
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_steps(threads):
    threads(1)
    model, backend = zoo.build(zoo.FAMILIES["llama"]), fxweld.Backend(strict=True)
    cache, token = transformers.StaticCache(model.config, max_cache_len=101), torch.tensor([[7]])
    compiled, given = torch.compile(model, backend=backend), {cache_keyword(model): cache}
    model(token, **given)

    def resident_after(steps):
        for step in range(steps):
            if step % 100 == 0:
                cache.reset()
            token.copy_(compiled(token, **given).logits.argmax(-1))
        return resident_kib()

    warm = resident_after(500)
    assert resident_after(10_000) - warm < 256  # one leaked handle a step would be 300 KiB
    assert backend.reports[-1].count("sequence") == 1


@pytest.mark.slow
def test_the_cpu_needs_no_triton():
    program = """if True:
        import sys
        sys.modules["triton"] = None
        import torch, fxweld
        from tests.fx_passes.test_matmul_fusions import block, operands

        backend, args = fxweld.Backend(strict=True), operands()
        torch.testing.assert_close(torch.compile(block, backend=backend)(*args), block(*args))
        assert backend.reports[0].count("gated_mlp")
    """
    python("-c", program)
