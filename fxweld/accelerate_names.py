"""Lets `Trainer` take `torch_compile_backend="fxweld"`.

It hands the name to accelerate, which checks it against a closed enum instead of asking Dynamo.
Importing accelerate is slow, so we add our name when its module is loaded, and then unhook.
"""

import enum
import importlib.util
import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import cast

log = logging.getLogger(__name__)

_MODULE, _NAME = "accelerate.utils.dataclasses", "FXWELD"


def _add_name(module: ModuleType) -> None:
    names = getattr(module, "DynamoBackend", None)
    # Whatever accelerate has become, its import must not fail on our account.
    if not (isinstance(names, enum.EnumMeta) and str in names.__mro__):
        log.warning("accelerate has no enum of backends, so Trainer may refuse the name fxweld.")
    elif _NAME not in names.__members__:
        member = str.__new__(cast(type[enum.StrEnum], names), _NAME)
        vars(member).update(_name_=_NAME, _value_=_NAME)
        setattr(names, _NAME, member)
        names._member_map_[_NAME] = names._value2member_map_[_NAME] = member


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_name(module)
        # A new list, since an import in another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def register() -> None:
    if _MODULE in sys.modules:
        _add_name(sys.modules[_MODULE])
    elif "accelerate" in sys.modules or importlib.util.find_spec("accelerate"):
        sys.meta_path.insert(0, _Finder())
