"""A torch.compile backend that decodes language models at the speed of memory."""

from fxweld import accelerate_names
from fxweld.backend import Backend, default_backend
from fxweld.errors import BuildError, DeclinedError
from fxweld.ops.attention import attention
from fxweld.ops.gated_mlp_autograd import gated_mlp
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
    "default_backend",
    "explain",
    "gated_mlp",
    "linear",
    "prepack",
    "refresh",
]

accelerate_names.register()
