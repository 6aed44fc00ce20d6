"""A survey's folder: a line of JSON for each result as it comes, and a page made from them."""

import importlib.util
import io
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from fxweld.bench import chart, results
from fxweld.bench.results import Failure, Ratio, Row
from fxweld.errors import UsageError

JOURNAL, PAGE, CHART = "results.jsonl", "survey.md", "survey.png"
BEGUN, DONE, FAILED, CUT_SHORT = "begun", "done", "failed", "cut short"
_LEGEND = """\
| column | meaning |
|---|---|
| fxweld | `fxweld.compile` in a decode step, and otherwise our op |
| fxweld backend, inductor | `torch.compile`, on a GPU in `reduce-overhead` mode |
| floor | the time to read the same weights and cache once |
| library | torch's dense matmul, which is cuBLAS on a GPU |
| direct call | our op with no compiler |
| recomputing, keeping | our backend with `recompute=True` and `False` |
| largest error | of the logits, against fp32 |"""


def _append(folder: Path, **record: object) -> None:
    # A line starts with its break, so that one which a kill cut off spoils no other.
    with (folder / JOURNAL).open("a", encoding="utf-8") as file:
        file.write(f"\n{json.dumps(record)}")


def add_result(folder: Path, stage: str, result: Row | Failure) -> None:
    if isinstance(result, Row):
        _append(folder, stage=stage, row=asdict(result))
    else:
        outcome = result.outcome
        _append(
            folder,
            stage=stage,
            failure=f"{result.work}: {outcome.summary}",
            traceback=outcome.traceback,
        )


def add_state(folder: Path, stage: str, state: str) -> None:
    _append(folder, stage=stage, state=state)


class Journal:
    """What a folder holds now. A stage's later row replaces its earlier one for the same work."""

    def __init__(self, folder: Path) -> None:
        self.machine: str | None = None
        self.states: dict[str, str] = {}
        self.rows: dict[str, dict[str, Row]] = defaultdict(dict)
        self.failures: dict[str, list[str]] = defaultdict(list)
        path = folder / JOURNAL
        for line in (
            path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else ()
        ):
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if "machine" in record:
                self.machine = record["machine"]
            elif "row" in record:
                row = Row(
                    **record["row"] | {"ratios": [Ratio(**r) for r in record["row"]["ratios"]]}
                )
                self.rows[record["stage"]][row.work] = row
            elif "failure" in record:
                self.failures[record["stage"]].append(record["failure"])
            else:
                self.states[record["stage"]] = record["state"]
                if record["state"] == BEGUN:
                    self.failures.pop(record["stage"], None)


def begin(folder: Path, machine: str) -> Journal:
    folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(folder)
    if journal.machine is None:
        _append(folder, machine=machine)
    elif journal.machine != machine:
        raise UsageError(
            f"{str(folder)!r} holds a survey of {journal.machine}: name another folder."
        )
    return journal


def tables(rows: Iterable[Row]) -> str:
    by_unit = defaultdict(list)
    for row in rows:
        by_unit[row.unit].append(row)
    console = Console(
        file=(text := io.StringIO()), width=240, markup=False, highlight=False, color_system=None
    )
    for own in by_unit.values():
        console.print(results.table("", own))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())


def write_page(folder: Path, stages: Iterable[str]) -> None:
    journal = Journal(folder)
    lines = ["# fxweld survey", "", f"    {journal.machine}", "", _LEGEND, ""]
    every = (row for rows in journal.rows.values() for row in rows.values())
    if floored := [row for row in every if "floor" in row.figures]:
        if importlib.util.find_spec("matplotlib"):
            chart.draw(floored, str(journal.machine), str(folder / CHART))
            lines += [f"![Each peer against the floor]({CHART})", ""]
        else:
            lines += ["The chart needs matplotlib: install it, and run the survey again.", ""]
    for stage in stages:
        state = journal.states.get(stage, "not reached")
        lines += [
            f"## {stage}" + f" ({CUT_SHORT if state == BEGUN else state})" * (state != DONE),
            "",
        ]
        text = "\n".join([tables(journal.rows[stage].values()), *journal.failures[stage]])
        lines += [*(f"    {line}" for line in text.splitlines() if line), ""]
    (folder / PAGE).write_text("\n".join(lines), encoding="utf-8")
