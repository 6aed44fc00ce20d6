"""Measurements, the targets that they are held to, and their table."""

from dataclasses import dataclass, field

import torch
from rich import box
from rich.table import Table

from fxweld.kernels import cpu
from fxweld.proof.outcomes import Outcome

# The exit status of a run that Ctrl-C cut short, as a shell gives it.
INTERRUPTED = 130


@dataclass(frozen=True)
class Ratio:
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        if self.at_least is not None:
            target, met = f">= {self.at_least}", self.value >= self.at_least
        elif self.at_most is not None:
            target, met = f"<= {self.at_most}", self.value <= self.at_most
        else:
            return f"{self.value:.2f}"
        return f"{self.value:.2f} ({target}: {'met' if met else 'MISSED'})"


@dataclass(frozen=True)
class Row:
    work: str
    figures: dict[str, float]  # by peer
    ratios: list[Ratio] = field(default_factory=list)
    unit: str = "ms"
    note: str | None = None


@dataclass(frozen=True)
class Failure:
    """Work that raised an error where it should have given a row."""

    work: str
    outcome: Outcome  # keeping the error itself would keep its frames' tensors alive

    @classmethod
    def of(cls, work: str, error: Exception) -> "Failure":
        return cls(work, Outcome.of_error(error))


def table(title: str, rows: list[Row]) -> Table:
    peers = list(dict.fromkeys(peer for row in rows for peer in row.figures))
    ratios = list(dict.fromkeys(ratio.name for row in rows for ratio in row.ratios))
    notes = ["note"] if any(row.note for row in rows) else []
    result = Table("work", *peers, *ratios, *notes, box=box.SIMPLE_HEAD, pad_edge=False)
    mixed = len({row.unit for row in rows}) > 1
    result.title = title if mixed else f"{title} ({rows[0].unit})"
    for column in result.columns:
        column.overflow = "fold"
    for row in rows:
        cells = {peer: f"{figure:.4g}" for peer, figure in row.figures.items()}
        cells |= {ratio.name: str(ratio) for ratio in row.ratios} | {"note": row.note or ""}
        work = f"{row.work} ({row.unit})" if mixed else row.work
        result.add_row(work, *(cells.get(name, "") for name in (*peers, *ratios, *notes)))
    return result


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    threads = torch.get_num_threads()
    return f"{name}, {cpu.instruction_set()}, {threads} threads, torch {torch.__version__}"
