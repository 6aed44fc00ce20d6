"""Turns the passes' outcomes into a report: where each stands in the user's model and source."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.kernels.gpu.runtime import targets
from fxweld.lowerings import LOWERINGS
from fxweld.pipeline import Outcome
from fxweld.report import GraphBreak, Report, Site

if TYPE_CHECKING:
    from fxweld.torch_private import GraphCompileReason

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_ROOT_AND_NOISE = re.compile(
    r".*\.cell_contents|getattr\(|\b[LG]\['args'\]\[0\]|\b[LG]\['\w+'\]|slice\([^)]*\)"
)
_NAME = re.compile(r"""'(.*?)'(?=[\])])|"(.*?)"(?=[\])])|([^.\[\](), ][^.\[\](),]*)""")
_CONTAINERS = "_modules", "_parameters", "_buffers", "__self__", "__dict__"
_INTERNAL_FOLDERS = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))


def report_of(
    module: GraphModule, outcomes: Sequence[Outcome], disabled: tuple[str, ...] = ()
) -> Report:
    ending = torch_private.graph_break_of(module)
    return Report(
        sites=[_site(outcome) for outcome in outcomes],
        graph_breaks=[graph_break(ending)] if ending else [],
        disabled=disabled,
    )


def graph_break(record: "GraphCompileReason") -> GraphBreak:
    frames = [(frame.filename, frame.lineno) for frame in record.user_stack]
    return GraphBreak(reason=record.reason.strip().splitlines()[0], source=_user_line(frames))


def _site(outcome: Outcome) -> Site:
    note, verdict = None, outcome.verdict
    if fusion := outcome.fusion:
        notes = [fusion.note]
        if lowering := LOWERINGS.get(fusion.op):
            target = targets.target_of(fusion.examples[0].device)
            notes.append(lowering.plan(target, *fusion.examples).note)
        notes.append(verdict.text if verdict else None)
        note = "; ".join(filter(None, notes)) or None
    return Site(
        kind=outcome.kind,
        fused=fusion is not None,
        reason=outcome.reason,
        module=module_path(outcome.anchor),
        source=_user_line(_FRAME.findall(outcome.anchor.meta.get("stack_trace") or "")),
        note=note,
        left_to_stock=bool(verdict and not (verdict.keeps_ours or verdict.is_fault)),
    )


def _user_line(frames: Iterable[tuple[str, object]]) -> str:
    """Returns the innermost frame outside torch and fxweld, or else the innermost of all."""
    lines = [f"{file}:{line}" for file, line in frames]
    own = [line for line in lines if not line.startswith(_INTERNAL_FOLDERS)]
    return (own or lines or ["unknown:0"])[-1]


def module_path(node: Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return dotted(list(stack.values())[-1][0]) if stack else ""


def dotted(expression: str) -> str:
    """`L['self']._modules['layers'][0].mlp` -> "layers.0.mlp"."""
    names = map("".join, _NAME.findall(_ROOT_AND_NOISE.sub("", expression)))
    return ".".join(name for name in names if name not in _CONTAINERS)
