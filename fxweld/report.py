"""What fused, what did not, and why."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Site:
    """One candidate for a rewrite."""

    kind: str
    fused: bool
    reason: str | None  # why it was declined; None if it fused
    module: str  # its path in the model; "" outside any module
    source: str  # "file:line"
    note: str | None = None  # how a fused site runs, where that is not plainly our kernel
    left_to_stock: bool = False  # it could fuse, but was not measured to be faster; see `reason`

    def __str__(self) -> str:
        place = self.module or self.source
        if self.fused:
            return f"{place}: fused" + (f" ({self.note})" if self.note else "")
        outcome = "left to stock" if self.left_to_stock else "declined"
        return f"{place}: {outcome}: {self.reason}" + (f" ({self.source})" if self.module else "")


@dataclass(frozen=True, kw_only=True)
class GraphBreak:
    reason: str
    source: str


@dataclass(frozen=True, kw_only=True)
class Report:
    sites: list[Site]
    graph_breaks: list[GraphBreak]
    disabled: tuple[str, ...] = ()

    def count(self, kind: str) -> int:
        """The number of fused sites of this kind."""
        return sum(site.fused for site in self.sites if site.kind == kind)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __str__(self) -> str:
        lines = []
        for kind in dict.fromkeys(site.kind for site in self.sites):
            sites = [site for site in self.sites if site.kind == kind]
            left = sum(site.left_to_stock for site in sites)
            counts = f"{self.count(kind)} fused, {len(sites) - self.count(kind) - left} declined"
            lines.append(f"{kind}: {counts}" + f", {left} left to stock" * bool(left))
            lines += (f"  {line}" for line in grouped(sites))
        if not self.sites:
            lines.append("no candidates: no attention, and no matmul with a weight")
        lines += (f"{kind}: disabled" for kind in self.disabled)
        lines += (f"graph break: {b.reason} ({b.source})" for b in self.graph_breaks)
        return "\n".join(lines)


_LAYER_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def groups_of(sites: Iterable[Site]) -> list[tuple[Site, list[int]]]:
    """One site for each set that differ only in a layer's index, with their indices."""
    groups: dict[Site, list[int]] = defaultdict(list)
    for site in sites:
        index = _LAYER_INDEX.search(site.module)
        pattern = replace(site, module=_LAYER_INDEX.sub("*", site.module, count=1))
        groups[pattern].append(int(index[0]) if index else 0)
    return [
        (replace(pattern, module=pattern.module.replace("*", _ranges(indices), 1)), indices)
        for pattern, indices in groups.items()
    ]


def grouped(sites: Iterable[Site]) -> list[str]:
    lines = []
    for site, indices in groups_of(sites):
        repeated = len(indices) > len(set(indices))
        lines.append(f"{site}, {len(indices)} sites" if repeated else str(site))
    return lines


def _ranges(indices: Iterable[int]) -> str:
    """[0, 1, 2, 5] -> "0-2,5"."""
    ranges = []
    for _, run in itertools.groupby(enumerate(sorted(set(indices))), lambda p: p[1] - p[0]):
        first, *rest = (index for _, index in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(ranges)
