"""A traced and rewritten call, as plain data that needs no fake tensor to be run or stored."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar, cast

import torch

from fxweld.report import Report

_Tree = TypeVar("_Tree")
Kind = Literal["argument", "state", "packed", "slots", "keys", "values", "conv", "recurrent"]
KEYS_AND_VALUES: tuple[Kind, Kind] = "keys", "values"
STATE_KINDS: tuple[Kind, Kind] = "conv", "recurrent"
SLOTS_AXIS = 2  # of keys and values, along which a cache is narrowed
Sizes = Mapping[str, int]  # each symbol's value in one call
Function = Callable[[Sequence[object], Sizes], list[object]]
# A step is bound for one value of each of these.
FIXED_SIZES = {"batch", "tokens"}
# The start of the name of a `Number` among a call's sizes, and the name of a layer's own index.
NUMBER = "number_"
INDEX = f"{NUMBER}index"

# The start of the reason for a forward that sets an attribute or a global.
CHANGES = "its forward changes"


class UntraceableError(Exception):
    """A call cannot take this path. The message is the reason."""


@dataclass(frozen=True)
class Name:
    """Stands for an input or for a step's result."""

    text: str


@dataclass(frozen=True)
class Size:
    """Stands for a number. Its text is a Python expression of the symbols."""

    text: str

    @functools.cached_property
    def symbols(self) -> set[str]:
        names = compile(self.text, "<fxweld sizes>", "eval").co_names
        known = {"math", "torch", *dir(math), "min", "max", "abs", "float", "int", "round"}
        return {name for name in names if name not in known and not name.startswith(("sym_", "_"))}


class Source(NamedTuple):
    """Where an input comes from."""

    kind: Kind
    place: int  # of the argument, the model's tensor, the cache's group, or the cache's layer
    is_cross: bool = False  # it belongs to an encoder-decoder's cross-attention cache

    @property
    def is_constant(self) -> bool:
        return self.kind in ("state", "packed")


class Step(NamedTuple):
    name: Name
    target: Callable[..., object] | str  # a string names a method
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    writes: bool = False
    is_view: bool = False
    grows: bool = False  # its result's shape depends on a length, and not only on `FIXED_SIZES`
    may_alias: bool = False  # its result may share the memory of an argument

    @property
    def reads(self) -> list[Name]:
        return [each for each in leaves((self.args, self.kwargs)) if isinstance(each, Name)]

    @property
    def has_sizes(self) -> bool:
        """Whether an argument depends on a length."""
        sizes = (each for each in leaves((self.args, self.kwargs)) if isinstance(each, Size))
        return any(size.symbols - FIXED_SIZES for size in sizes)


class Built(NamedTuple):
    """Stands for a result of a class that is made from keywords, such as a `ModelOutput`."""

    kind: type
    fields: dict[str, object]


class CacheEntry(NamedTuple):
    """What one layer stores for each token."""

    keys: tuple[int, int]  # heads and width
    values: tuple[int, int]
    dtype: torch.dtype
    device: torch.device


class StateEntry(NamedTuple):
    shape: tuple[int, ...]  # for one sequence
    dtype: torch.dtype
    device: torch.device


class States(NamedTuple):
    """What a recurrent layer stores, however many tokens it has seen."""

    conv: StateEntry | None = None
    recurrent: StateEntry | None = None
    has_previous: bool = False


class Split(NamedTuple):
    """A decode step whose body depends on no length, so that a GPU can capture it."""

    prologue: list[Step]
    copied: list[Name]  # what the body reads of the arguments and of the prologue's results
    caches: list[Name]
    body: list[Step]
    outputs: list[Name | Size]


CACHE = Name("cache")


@dataclass(frozen=True)
class Program:
    inputs: dict[Name, Source]
    steps: list[Step]
    outputs: list[Name | Size]
    result: object  # what the forward returns, with an output's stand-in or CACHE in each place
    cache_entries: dict[tuple[int, bool], CacheEntry]  # by layer, and whether it is cross-attention
    states: dict[int, States]  # what each recurrent layer holds after the call
    counted: frozenset[int]  # the recurrent layers that add the call's tokens to their count
    report: Report
    split: Split | None = None


def leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    if isinstance(tree, list | tuple):
        yield from itertools.chain.from_iterable(map(leaves, tree))
    elif isinstance(tree, dict):
        yield from leaves(list(tree.values()))
    else:
        yield tree


def mapped(function: Callable[[object], object], tree: _Tree) -> _Tree:
    """Applies the function to each leaf. Subclasses of containers become the plain ones."""
    result: object
    if isinstance(tree, slice):
        result = slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    elif isinstance(tree, list):
        result = [mapped(function, each) for each in tree]
    elif isinstance(tree, tuple):
        result = tuple(mapped(function, each) for each in tree)
    elif isinstance(tree, dict):
        result = {key: mapped(function, each) for key, each in tree.items()}
    else:
        result = function(tree)
    return cast(_Tree, result)


def rebuilt(tree: object, values: Mapping[object, object]) -> object:
    """Makes a program's result from the values of its outputs and of CACHE."""
    if isinstance(tree, Built):
        return tree.kind(**{name: rebuilt(each, values) for name, each in tree.fields.items()})
    if isinstance(tree, list | tuple):
        return type(tree)(rebuilt(each, values) for each in tree)
    return values[tree] if isinstance(tree, Name | Size) else tree


def last_reads(steps: Sequence[Step], kept: Collection[object]) -> dict[int, list[Name]]:
    """For each step's position, the results that nothing needs after it."""
    last = {step.name: place for place, step in enumerate(steps)}
    for place, step in enumerate(steps):
        last |= {name: place for name in step.reads if name in last}
    dead: dict[int, list[Name]] = {}
    for name, place in last.items():
        if name not in kept:
            dead.setdefault(place, []).append(name)
    return dead
