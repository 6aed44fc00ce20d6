"""A pytest plugin that samples the large matrices of tests. `--full` runs all of them.

    @pytest.mark.sampled                each value of each parameter, at least once
    @pytest.mark.sampled("dtype")       each value of these parameters, at least once
    @pytest.mark.sampled(count=2)       so many cases, as unlike one another as they can be
    @pytest.mark.sampled(count=0)       no case: the test runs only with --full

The choice depends on `--seed` and on the test's name alone, so every worker makes the same one.
"""

import functools
import random
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, not a sample")
    parser.addoption("--most", type=int, help="run at most so many cases of any test")
    parser.addoption("--seed", type=int, default=0, help="which sample to run")


def choose(cases, names, count, rng):
    """The indices of the chosen cases, each of which maps its parameters to their values."""
    values = [{(n, repr(v)) for n, v in case.items() if n in names or not names} for case in cases]
    left, unseen, chosen = rng.sample(range(len(cases)), len(cases)), set().union(*values), []
    while left and (unseen if count is None else len(chosen) < count):
        chosen.append(max(left, key=lambda index: len(values[index] & unseen)))
        left.remove(chosen[-1])
        unseen -= values[chosen[-1]]
    return chosen


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    matrices, dropped = defaultdict(list), set()
    for item in items:
        if hasattr(item, "callspec") and not config.option.full:
            matrices[item.nodeid.partition("[")[0]].append(item)
    for name, own in matrices.items():
        if len(own) == 1:  # It was named on the command line.
            continue
        mark = own[0].get_closest_marker("sampled")
        rng = random.Random(f"{config.option.seed} {name}")
        cases = [item.callspec.params for item in own]
        names, count = (mark.args, mark.kwargs.get("count")) if mark else ((), len(cases))
        chosen = choose(cases, names, count, rng)[: config.option.most]
        dropped |= set(own) - {own[index] for index in chosen}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def _some_trials(count, seed, trials):
    trials = list(trials)
    chosen = choose([trial._asdict() for trial in trials], (), count, random.Random(seed))
    return [trials[index] for index in chosen]


@pytest.fixture
def sample(request):
    """From a count, what chooses so many of the trials that prove an op."""
    options = request.config.option
    seed = f"{options.seed} {request.node.name}"
    return lambda count: list if options.full else functools.partial(_some_trials, count, seed)
