"""A torch.compile backend that decodes language models at the speed of memory."""

from fxweld.backend import Backend
from fxweld.errors import BuildError, DeclinedError
from fxweld.ops.attention import attention
from fxweld.ops.gated_mlp import gated_mlp
from fxweld.ops.linear import linear
from fxweld.report import Report, Site
from fxweld.tracing import explain
from fxweld.weights.prepack import prepack, refresh

__all__ = [
    "Backend",
    "BuildError",
    "DeclinedError",
    "Report",
    "Site",
    "attention",
    "explain",
    "gated_mlp",
    "linear",
    "prepack",
    "refresh",
]
