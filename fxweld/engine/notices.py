"""Tells of a site that no program holds: `explain` each time, and the user once."""

import warnings

from fxweld import tracing
from fxweld.backend import Backend
from fxweld.report import Report, Site


class Notices:
    def __init__(self, backend: Backend | None = None) -> None:
        """A backend gets each report too, and raises for a declined site if it is strict."""
        self._backend = backend
        self.said: set[str | None] = set()

    def give(self, site: Site, warning: str) -> None:
        """The warning is for a site that is declined."""
        tracing.note(report := Report(sites=[site], graph_breaks=[]))
        if self._backend:
            self._backend.require_fused(report)
        if site.reason in self.said or tracing.is_explaining():
            return
        self.said.add(site.reason)
        if self._backend:
            self._backend.reports.append(report)
        if not site.fused:
            warnings.warn(warning, stacklevel=3)
