"""pointwise: a short program of elementwise steps, over up to four operands that broadcast.

    "constant:0,mul:0:4,sigmoid:5,mul:6:1,bfloat16:7"     (sigmoid(x * constants[0]) * second)

Values are numbered: the four operands, and then each step's result. A step computes in fp32, and
one that is named for a dtype rounds to it. The last step is such a one, and gives the result its
dtype. It is for inference.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import DTYPES, check_operand
from fxweld.ops import library
from fxweld.torch_private import known

OP, OUT_OP = library.define(
    "pointwise",
    "Tensor x, Tensor? second, Tensor? third, Tensor? fourth, str program, float[] constants",
    scratch=(),
    settings=(),
)
MOST_OPERANDS, MOST_STEPS, MOST_AXES = 4, 48, 5
# The kernels have a row of each name, in glue/pointwise.cpp and in glue/templates.py.
BINARY: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")
}
UNARY: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("neg", "exp", "erf", "tanh", "sigmoid")},
    **{name: getattr(F, name) for name in ("softplus", "silu", "gelu")},
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
ROUNDINGS = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
CONSTANT = "constant"

Step = tuple[str, tuple[int, ...]]


def spelled(steps: Sequence[Step]) -> str:
    return ",".join(":".join((name, *map(str, places))) for name, places in steps)


class Arguments(NamedTuple):
    x: Tensor
    second: Tensor | None
    third: Tensor | None
    fourth: Tensor | None
    program: str
    constants: Sequence[float]

    @property
    def steps(self) -> list[Step]:
        words = (step.split(":") for step in self.program.split(","))
        return [(name, tuple(map(int, places))) for name, *places in words]

    @property
    def dtype(self) -> torch.dtype:
        return ROUNDINGS[self.steps[-1][0]]

    @property
    def shape(self) -> list[int]:
        """Unlike `torch.broadcast_shapes`, this adds no guard."""
        shapes = [each.shape for each in self[:MOST_OPERANDS] if isinstance(each, Tensor)]
        return [
            next((s[axis] for s in shapes if len(s) >= -axis and not known(s[axis] == 1)), 1)
            for axis in range(-max(map(len, shapes)), 0)
        ]


def reference(*args: object) -> Tensor:
    a = Arguments._make(args)
    wide = torch.promote_types(a.x.dtype, torch.float32)
    values = [
        (a.x if each is None else each).to(wide) for each in (a.x, a.second, a.third, a.fourth)
    ]
    for name, places in a.steps:
        if name == CONSTANT:
            values.append(a.x.new_full((), a.constants[places[0]], dtype=wide))
        elif name in ROUNDINGS:
            own = values[places[0]]
            values.append(own if wide == torch.float64 else own.to(ROUNDINGS[name]).to(wide))
        else:
            values.append((BINARY | UNARY)[name](*(values[place] for place in places)))
    dtype = wide if wide == torch.float64 else a.dtype
    return values[-1].expand(a.shape).to(dtype, copy=True, memory_format=torch.contiguous_format)


def check(a: Arguments) -> None:
    steps, shape = a.steps, a.shape
    if not 0 < len(shape) <= MOST_AXES or len(steps) > MOST_STEPS:
        raise ValueError(f"pointwise takes 1 to {MOST_AXES} axes, and {MOST_STEPS} steps")
    present = set()
    for place, (name, operand) in enumerate(zip(a._fields, a[:MOST_OPERANDS], strict=False)):
        if isinstance(operand, Tensor):
            if operand.dtype not in DTYPES:
                raise ValueError(f"{name} must be float32, float16 or bfloat16")
            sizes = zip(operand.shape, shape[len(shape) - operand.dim() :], strict=True)
            expected = (1 if known(own == 1) else size for own, size in sizes)
            check_operand(name, operand, a.x, *expected, dtype=operand.dtype)
            present.add(place)
    for place, (name, places) in enumerate(steps, MOST_OPERANDS):
        count = 2 if name in BINARY else int(name in (*UNARY, *ROUNDINGS, CONSTANT))
        allowed = set(range(len(a.constants))) if name == CONSTANT else present
        if not count or len(places) != count or not allowed.issuperset(places):
            raise ValueError(f"program has no such step as {spelled([(name, places)])!r}")
        present.add(place)
    if steps[-1][0] not in ROUNDINGS:
        raise ValueError("program must end with a dtype")


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.x.new_empty(a.shape, dtype=a.dtype)


library.register_fake(OP, Arguments, _fake)
library.forbid_gradient(OP)
