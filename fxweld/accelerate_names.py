"""Lets `Trainer` take `torch_compile_backend="fxweld"`.

It hands the name to accelerate, which checks it against a closed enum instead of asking Dynamo.
Importing accelerate is slow, so we add our name whenever its module comes to be loaded.
"""

import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

_MODULE, _NAME = "accelerate.utils.dataclasses", "FXWELD"


def _add_name(module: ModuleType) -> None:
    names = module.DynamoBackend
    if _NAME not in names.__members__:
        member: Any = str.__new__(names, _NAME)
        member._name_ = member._value_ = _NAME
        setattr(names, _NAME, member)
        names._member_map_[_NAME] = names._value2member_map_[_NAME] = member


class _AfterImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_add(module: ModuleType) -> None:
                execute(module)
                _add_name(module)

            spec.loader.exec_module = execute_and_add
        return spec


def register() -> None:
    if _MODULE in sys.modules:
        _add_name(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport())
