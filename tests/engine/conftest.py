import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _inference_without_fallbacks():
    """A call that leaves the new path fails its test, unless the test expects the warning."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", message="fxweld")
        yield


@pytest.fixture
def traces(monkeypatch):
    """The signature of each call that is traced, and not found in memory or on disk."""
    from fxweld.engine.tracing import trace

    seen, original = [], trace.trace

    def counted(state, signature, *rest):
        seen.append(signature)
        return original(state, signature, *rest)

    monkeypatch.setattr(trace, "trace", counted)
    return seen


@pytest.fixture
def empty_store(tmp_path, monkeypatch):
    from fxweld.engine import store

    folder = store._folder
    monkeypatch.setattr(store, "_folder", lambda key: tmp_path / "store" / folder(key).name)
    return tmp_path / "store"
