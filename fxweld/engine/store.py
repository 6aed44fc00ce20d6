"""Keeps traces on disk, so that a later process runs them without tracing.

A folder's name is a digest of the model's state, the signature, the settings and the versions. Each
file in it also names the globals that its trace read, and holds their digest.
"""

import hashlib
import io
import pickle
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from fxweld import cache, torch_private
from fxweld.engine.environment import Environment
from fxweld.engine.program import Program
from fxweld.kernels import cpu

_PACKAGES = "torch", "transformers"


class Trace(NamedTuple):
    facts: tuple[str, ...]  # Python expressions of the sizes, under which the rest holds
    environment: Environment
    program: Program | None
    reason: str | None  # why there is no program

    @property
    def condition(self) -> str:
        return " and ".join(f"({fact})" for fact in self.facts) or "True"


def _op(name: str) -> object:
    found: object = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    return found


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> object:  # type: ignore[override]
        return (_op, (str(obj),)) if torch_private.operator_schema(obj) else NotImplemented


def _folder(key: object) -> Path:
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES]
    whole = key, versions, sys.version, cache.source_digest(), cpu.instruction_set()
    digest = hashlib.sha256(repr(whole).encode()).hexdigest()[:32]
    return Path(torch_private.compile_cache_folder(), "fxweld-programs", digest)


def load(key: object) -> Iterator[Trace]:
    """Yields the traces under this key whose files are whole and whose globals are unchanged."""
    for path in sorted(_folder(key).glob("*.pickle")):
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != path.stem:
            continue
        file = io.BytesIO(content)
        names, digest, facts = pickle.load(file)
        try:
            environment = Environment.of(names)
        except ImportError:
            continue
        if environment.snapshot.digest == digest:
            yield Trace(facts, environment, pickle.load(file), None)


def save(key: object, trace: Trace) -> None:
    names, file = trace.environment.names(), io.BytesIO()
    if names is None or trace.program is None:
        return
    try:
        pickle.dump((names, trace.environment.snapshot.digest, trace.facts), file)
        _Pickler(file).dump(trace.program)
        content = file.getvalue()
        cache.write(_folder(key) / f"{hashlib.sha256(content).hexdigest()}.pickle", content)
    except (OSError, pickle.PicklingError, AttributeError) as error:
        # pickle raises AttributeError for a function or a class that is local to another.
        message = f"fxweld will trace again in a later process, since it cannot store: {error}"
        warnings.warn(message, stacklevel=2)
