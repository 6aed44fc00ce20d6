"""The activations of a gated MLP, as a table.

A row here lets the passes recognise an activation and the ops accept it. The kernels have a row of
the same name in cpu/matmul/activations.h and in gpu/matmul/activations.py.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from sympy.polys.rings import PolyElement


class Activation(NamedTuple):
    label: str  # as a report names it
    reference: Callable[[Tensor], Tensor]
    # It is a polynomial in v and in f = function(slope * (v + cubic * v^3)).
    function: str
    polynomials: Callable[["PolyElement", "PolyElement"], list["PolyElement"]]  # all are equal
    slope: float = 1.0
    cubic: float = 0.0


ACTIVATIONS = {
    "silu": Activation("SiLU", F.silu, "sigmoid", lambda v, f: [v * f]),
    "gelu": Activation("GELU", F.gelu, "erf", lambda v, f: [v * (f + 1) / 2], math.sqrt(0.5)),
    "gelu_tanh": Activation(
        "GELU",
        functools.partial(F.gelu, approximate="tanh"),
        "tanh",
        lambda v, f: [v * (f + 1) / 2],
        slope=math.sqrt(2 / math.pi),
        cubic=0.044715,
    ),
    "relu2": Activation(
        "squared ReLU", lambda v: F.relu(v).square(), "relu", lambda v, f: [f * f, v * f]
    ),
}
