"""The globals and environment variables that a traced forward read, on which its program rests."""

import importlib
import os
import sys
from collections.abc import Iterable, Mapping

from fxweld.engine.snapshot import Snapshot

Global = tuple[str, str]  # a module's name, and a name in it
# This stands for the module of an environment variable.
_ENVIRON = "os.environ"


class Environment:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self._tables: dict[tuple[int, str], Mapping[str, object]] = {}

    @classmethod
    def of(cls, names: Iterable[Global]) -> "Environment":
        """Reads these globals as they are now. Raises ImportError if a module is gone."""
        environment = cls()
        for module, name in names:
            environment.add(_table_of(module), name)
        return environment

    def add(self, table: Mapping[str, object], name: str) -> None:
        if (id(table), name) not in self._tables:
            self._tables[id(table), name] = table
            if table is os.environ:
                self.snapshot.add_stamp(lambda: os.environ.get(name))
            else:
                self.snapshot.add_entry(table, name)

    def holds(self) -> bool:
        """Whether the globals have their old values, though perhaps in new objects."""
        if self.snapshot.is_current():
            return True
        now = self.again()
        if now.snapshot.digest != self.snapshot.digest:
            return False
        self.snapshot = now.snapshot
        return True

    def again(self) -> "Environment":
        now = Environment()
        for (_, name), table in self._tables.items():
            now.add(table, name)
        return now

    def names(self) -> list[Global] | None:
        """None if another process could not find them all."""
        names = []
        for (_, name), table in self._tables.items():
            if table is os.environ:
                names.append((_ENVIRON, name))
                continue
            module = sys.modules.get(str(table.get("__name__")))
            if module is None or vars(module) is not table:
                return None
            names.append((module.__name__, name))
        return names


def _table_of(module: str) -> Mapping[str, object]:
    if module == _ENVIRON:
        return os.environ
    return vars(sys.modules.get(module) or importlib.import_module(module))
