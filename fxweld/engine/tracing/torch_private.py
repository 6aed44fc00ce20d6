"""The private names of torch that tracing uses. All hold for torch 2.11 to 2.14."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch.fx import Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

FakeTensor = fake_tensor.FakeTensor
NEEDS_DATA = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
Number = torch.SymInt | torch.SymFloat | torch.SymBool


class Decisions(ShapeEnv):
    """Notes each question about a size that was answered, even where the answer needed no guard."""

    def __init__(self) -> None:
        super().__init__(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.answers: list[sympy.Basic] = []

    def evaluate_sym_node(self, sym_node: SymNode, *args: bool, **kwargs: bool) -> sympy.Basic:  # type: ignore[override]
        question = sym_node.expr
        answer = super().evaluate_sym_node(sym_node, *args, **kwargs)
        if question.free_symbols:
            is_flag = answer in (sympy.true, sympy.false)
            fact = (question if answer else sympy.Not(question)) if is_flag else None
            self.answers.append(sympy.Eq(question, answer) if fact is None else fact)
        return answer

    def symbol(self, name: str, hint: int, may_be_zero: bool) -> int:
        source = ConstantSource(name)
        symbol = self.create_symbol(
            hint, source, DimDynamic.DYNAMIC, positive=None if may_be_zero else True
        )
        if may_be_zero:
            self.constrain_symbol_range(symbol, 2, sys.maxsize - 1)
        return cast(int, self.create_symintnode(symbol, hint=hint, source=source))

    def guarded(self) -> list[sympy.Basic]:
        asserted = (each for own in self.deferred_runtime_asserts.values() for each in own)
        return [each.expr for each in (*self.guards, *asserted)]  # type: ignore[attr-defined]


def expression(number: Number | int) -> sympy.Basic:
    return cast(torch.SymInt, number).node.expr


def printed(expr: sympy.Basic, names: Mapping[sympy.Symbol, sympy.Symbol]) -> str:
    with sympy.evaluate(False):
        return PythonPrinter().doprint(expr.xreplace(names))


def fake_mode(sizes: ShapeEnv) -> fake_tensor.FakeTensorMode:
    return fake_tensor.FakeTensorMode(shape_env=sizes, static_shapes=True)


@contextlib.contextmanager
def faking(mode: fake_tensor.FakeTensorMode) -> Iterator[None]:
    """Without the Python dispatcher, some of ATen's kernels refuse symbolic sizes."""
    # A failure becomes a report's reason, so torch need not log its traceback too.
    was_disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        with mode, enable_python_dispatcher():
            yield
    finally:
        fake_tensor.log.disabled = was_disabled


def untraced() -> contextlib.AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def fake_of(mode: fake_tensor.FakeTensorMode, tensor: Tensor) -> Tensor:
    return mode.from_tensor(tensor, static_shapes=True)


class _Source(NamedTuple):
    name: str


def set_source(placeholder: Node, expression: str) -> None:
    """Names where an input was read from, as Dynamo does."""
    placeholder._dynamo_source = _Source(expression)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling` true, for which models take their traceable branches."""
    with compile_lock:
        before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
        try:
            yield
        finally:
            torch.compiler._is_compiling_flag = before
