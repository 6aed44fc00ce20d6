import importlib
import sys

import pytest

from fxweld import accelerate_names
from tests.support import python

CHECK = """
from accelerate.utils import TorchDynamoPlugin
import pickle
plugin = pickle.loads(pickle.dumps(TorchDynamoPlugin(backend="fxweld")))
print(plugin.to_kwargs()["backend"])
"""


@pytest.mark.parametrize("imports", ["import accelerate, fxweld", "import fxweld, accelerate"])
def test_accelerate_takes_our_name_in_either_order_of_imports(imports):
    assert python("-c", imports + CHECK).stdout == "fxweld\n"


@pytest.mark.parametrize("source", ["", "DynamoBackend = None", "class DynamoBackend: pass"])
def test_another_accelerate_still_imports_and_the_hook_goes(source, tmp_path, monkeypatch):
    (tmp_path / "other_accelerate.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(accelerate_names, "_MODULE", "other_accelerate")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    accelerate_names.register()
    assert isinstance(sys.meta_path[0], accelerate_names._Finder)
    importlib.import_module("other_accelerate")
    del sys.modules["other_accelerate"]
    assert not any(isinstance(each, accelerate_names._Finder) for each in sys.meta_path)
