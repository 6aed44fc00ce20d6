"""Splits a decode step into a prologue, which sees the lengths, and a body that a GPU can capture.

    attention(q, keys.narrow(2, first, n), values.narrow(2, first, n), mask)

        ->      padded = over_all_slots(mask, first, n, ...)            in the prologue
                attention(q, keys, values, padded)                      in the body

The kernel finds the visible keys on the device, so a replay costs what the cache holds. Steps keep
their order. Only views and the padded masks move ahead.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.engine.program import (
    KEYS_AND_VALUES,
    SLOTS_AXIS,
    STATE_KINDS,
    Name,
    Program,
    Size,
    Split,
    Step,
    leaves,
    mapped,
)
from fxweld.graph.conditions import require
from fxweld.lowerings import LOWERINGS
from fxweld.ops import attention

# These stay the same from one token to the next.
_STEADY = {"batch", "source"}


def over_all_slots(
    mask: Tensor | None, fill: float | None, first: int, length: int, cache: Tensor
) -> Tensor:
    if mask is None:
        mask = cache.new_ones((1, 1, 1, 1), dtype=torch.bool)
    elif mask.dtype == torch.bool and fill is not None:
        # Otherwise a row that is hidden throughout would average the spare slots too.
        mask = torch.where(mask, 0.0, fill).float()
    hidden = False if mask.dtype == torch.bool else -math.inf
    padded = mask.new_full((*mask.shape[:-1], cache.shape[SLOTS_AXIS]), hidden)
    padded.narrow(-1, first, length).copy_(mask)
    return padded


def split(program: Program, growing: Collection[Name]) -> Split:
    """`growing` are the inputs that are longer at each token. Raises Declined with the reason."""
    inputs = program.inputs
    caches = {
        name for name, source in inputs.items() if source.kind in KEYS_AND_VALUES + STATE_KINDS
    }
    steps, outputs = _over_whole_caches(program, caches)
    growing, early = set(growing), set[Name]()
    for step in steps:
        if _has_lengths((step.args, step.kwargs)) or not growing.isdisjoint(step.reads):
            early.add(step.name)
            growing |= {step.name} if step.grows else set()
    require(growing.isdisjoint(outputs) and not _has_lengths(outputs), "it returns a length")
    for step in reversed(steps):
        early.update(_read_for_values(step) if step.name in early else ())
    places = [i for i, step in enumerate(steps) if step.name in early and not _may_move(step)]
    count = max(places, default=-1) + 1
    given = {name for name, source in inputs.items() if not source.is_constant} - caches
    while True:
        prologue = steps[:count] + [step for step in steps[count:] if step.name in early]
        body = [step for step in steps[count:] if step.name not in early]
        outside = given | {step.name for step in prologue}
        # The body gets copies, so a write to one of these must come before it.
        if (writer := _first_write(body, outside)) is None:
            break
        count = steps.index(writer) + 1
    if any(not caches.isdisjoint(_read_for_values(step)) for step in prologue):
        target = getattr(steps[count - 1].target, "__name__", steps[count - 1].target)
        require(False, f"`{target}` depends on the length, and follows a use of the cache")
    read = dict.fromkeys(leaves([[step.reads for step in body], outputs]))
    copied, held = ([name for name in read if name in own] for own in (outside, caches))
    return Split(prologue, copied, held, body, outputs)


def _over_whole_caches(program: Program, caches: set[Name]) -> tuple[list[Step], list[Name | Size]]:
    aliases: dict[object, object] = {}
    windows: dict[object, Step] = {}
    steps: list[Step] = []

    def add(step: Step, spelling: object = None) -> None:
        if spelling in aliases:
            aliases[step.name] = aliases[spelling]
        else:
            aliases.update({spelling: step.name} if spelling else {})
            steps.append(step)

    def canonical(leaf: object) -> object:
        return aliases.get(leaf, leaf) if isinstance(leaf, Name) else leaf

    for step in program.steps:
        step = step._replace(
            args=mapped(canonical, step.args), kwargs=mapped(canonical, step.kwargs)
        )
        is_on_cache = bool(step.reads) and step.reads[0] in caches
        if is_on_cache and step.target == "narrow" and step.args[1:2] == (SLOTS_AXIS,):
            windows[step.name] = step
        elif is_on_cache and step.target == "index_copy_":
            aliases[step.name] = step.args[0]
        elif getattr(step.target, "overloadpacket", None) is attention.OP.overloadpacket:
            a: Any = attention.Arguments._make(step.args)
            key, value = windows.get(a.key), windows.get(a.value)
            if key and value and key.args[1:] == value.args[1:] and not a.causal:
                name, own = Name(f"{step.name.text}_mask"), (a.mask, a.fill, *key.args[2:])
                add(Step(name, over_all_slots, (*own, key.args[0]), {}), repr(own))
                a = a._replace(key=key.args[0], value=value.args[0], mask=canonical(name))
                step = step._replace(args=tuple(a), grows=False)
        add(step, (step.is_view and (step.target, repr((step.args, step.kwargs)))) or None)
    outputs = mapped(canonical, program.outputs)
    read = set(leaves([[step.reads for step in steps], outputs]))
    return [step for step in steps if step.name in read or step.name not in windows], outputs


def _has_lengths(tree: object) -> bool:
    return any(each.symbols - _STEADY for each in leaves(tree) if isinstance(each, Size))


def _read_for_values(step: Step) -> list[Name]:
    return step.reads[:-1] if step.target is over_all_slots else step.reads


def _may_move(step: Step) -> bool:
    return step.is_view or step.target is over_all_slots


def _first_write(steps: Sequence[Step], names: Collection[Name]) -> Step | None:
    """The first step that may write to one of these values, or to a view of one."""
    aliases = set(names)
    for step in steps:
        written = [*step.reads[:1], step.kwargs.get("out")]
        if lowering := LOWERINGS.get(step.target):
            written = torch_private.written_arguments(lowering.op, step.args)
        if step.writes and not aliases.isdisjoint(leaves(written)):
            return step
        if step.may_alias and not aliases.isdisjoint(step.reads):
            aliases.add(step.name)
    return None
