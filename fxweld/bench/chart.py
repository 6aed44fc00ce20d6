"""Draws each peer's speed against the floor: the time that reading the weights once takes."""

from collections.abc import Sequence

from fxweld.bench.results import Row

_OURS, _THEIRS, _INK = "#d9480f", "#9aa4ae", "#212529"


def draw(rows: Sequence[Row], machine: str, path: str) -> None:
    """Draws a panel for each row, which must have a floor."""
    from matplotlib.figure import Figure

    heights = [len(row.figures) for row in rows]
    figure = Figure(
        figsize=(7.5, 0.27 * sum(heights) + 0.4 * len(rows) + 0.6), layout="constrained"
    )
    panels = figure.subplots(len(rows), 1, squeeze=False, height_ratios=heights)[:, 0]
    for row, panel in zip(rows, panels, strict=True):
        floor = row.figures["floor"]
        peers = dict(sorted(row.figures.items(), key=lambda peer: -peer[1]))
        del peers["floor"]
        colours = [_OURS if name.startswith("fxweld") else _THEIRS for name in peers]
        bars = panel.barh(
            list(peers), [100 * floor / each for each in peers.values()], color=colours
        )
        labels = [f"{each:.3g} {row.unit}" for each in peers.values()]
        panel.bar_label(bars, labels, padding=4, fontsize=9)
        panel.axvline(100, color=_INK, linestyle="--", linewidth=1)
        panel.set_title(f"{row.work} (floor: {floor:.3g} {row.unit})", loc="left", fontsize=10)
        panel.set_xlim(0, max(112, 112 * floor / min(peers.values())))
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("speed, in % of reading its bytes once")
    figure.suptitle(machine, fontsize=9, parse_math=False)
    figure.savefig(path, dpi=130)
