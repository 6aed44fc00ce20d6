"""A torch.compile backend that decodes language models at the speed of memory."""

from fxweld import accelerate_names
from fxweld.backend import Backend, default_backend
from fxweld.engine.api import compile, uncompile
from fxweld.errors import BuildError, DeclinedError
from fxweld.ops.attention import attention
from fxweld.ops.gated_mlp import gated_mlp
from fxweld.ops.linear import linear
from fxweld.pipeline import register_pass
from fxweld.report import Report, Site
from fxweld.tracing import explain
from fxweld.weights.checkpoints.loading import load
from fxweld.weights.checkpoints.saving import save
from fxweld.weights.prepack import prepack, refresh
from fxweld.weights.rounding import quantize

__all__ = [
    "Backend",
    "BuildError",
    "DeclinedError",
    "Report",
    "Site",
    "attention",
    "compile",
    "default_backend",
    "explain",
    "gated_mlp",
    "linear",
    "load",
    "prepack",
    "quantize",
    "refresh",
    "register_pass",
    "save",
    "uncompile",
]

accelerate_names.register()
