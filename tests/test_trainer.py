import pytest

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
