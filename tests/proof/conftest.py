import pytest

from fxweld.proof import simulation


@pytest.fixture(scope="package")
def interpreter():
    """Runs a function in a process whose Triton interprets."""
    with simulation.processes(interpret=True) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(scope="package")
def compiler():
    with simulation.processes(interpret=False) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
