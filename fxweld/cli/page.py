"""`fxweld explain --html`: one page, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from fxweld.cli.graph_view import GraphView
from fxweld.report import Report, groups_of


def render(name: str, sections: Sequence[tuple[str, Report, Sequence[GraphView]]]) -> str:
    source = Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template.render(name=name, sections=sections, groups_of=groups_of)
