"""Turns the passes' outcomes into a report: where each stands in the user's model and source."""

import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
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

CHECKPOINT = "checkpoint"
_CHECKPOINT = re.compile(r"checkpoint(ing_func)?\(")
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


def lost_checkpoints(records: Iterable["GraphCompileReason"]) -> list[Site]:
    """After a break inside a checkpoint, torch runs all of that in eager, and we see no graph."""
    found = []
    for record in records:
        calls = (frame for frame in record.user_stack[:-1] if _CHECKPOINT.search(frame.line or ""))
        if call := next(calls, None):
            cause = graph_break(record)
            reason = (
                f"Dynamo cannot trace a checkpointed layer ({cause.reason}, at {cause.source}), so "
                "it runs in eager: use `fxweld.compile(model)` in place of `torch.compile` or "
                "`torch_compile_backend`, or turn gradient checkpointing off"
            )
            source = f"{call.filename}:{call.lineno}"
            found.append(
                Site(kind=CHECKPOINT, fused=False, reason=reason, module="", source=source)
            )
    return list(dict.fromkeys(found))


def breaks_of_running_calls() -> Iterator["GraphCompileReason"]:
    """Dynamo's breaks in functions that are running now, and so belong to the present compile."""
    running = {(f.f_code.co_filename, f.f_code.co_name) for f, _ in traceback.walk_stack(None)}
    for record in torch_private.recorded_graph_breaks():
        if any((frame.filename, frame.name) in running for frame in record.user_stack[:1]):
            yield record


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
