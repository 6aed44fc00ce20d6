"""gated_mlp_backward: the gradients of gated_mlp_forward's arguments that are `needed`.

It recomputes gate and up unless they are given. As an op of its own, it is out of reach of the
common-subexpression pass, which would undo that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxweld.checks import check_operand
from fxweld.ops import gated_mlp_forward, library
from fxweld.torch_private import OpOverload

_INPUTS = (
    f"{gated_mlp_forward.INPUTS}, Tensor grad, Tensor? low_grad, Tensor? gate, Tensor? up, "
    "bool[] needed"
)
_SCRATCH = *gated_mlp_forward.SCRATCH, "sums"
OP, OUT_OP = library.define("gated_mlp_backward", _INPUTS, _SCRATCH, (), several=True)
QUANT_OP, QUANT_OUT_OP = library.define(
    "quant_gated_mlp_backward",
    f"{_INPUTS}, {gated_mlp_forward.TABLES}",
    (*_SCRATCH, "dense"),
    (),
    several=True,
)
_SHARED = gated_mlp_forward.Arguments._fields.index("keep")


class Arguments(NamedTuple):
    forward: gated_mlp_forward.Arguments
    grad: Tensor
    low_grad: Tensor | None  # the gradient of the forward's second result
    gate: Tensor | None
    up: Tensor | None
    needed: Sequence[bool]

    @classmethod
    def of(cls, *args: Any) -> "Arguments":
        """Groups the op's flat arguments."""
        own, tables = args[_SHARED : _SHARED + 5], args[_SHARED + 5 :]
        return cls(gated_mlp_forward.Arguments.read(*args[:_SHARED], False, *tables), *own)

    @property
    def flat(self) -> tuple[object, ...]:
        return *self.forward[:_SHARED], *self[1:], *self.forward.tables

    @property
    def op(self) -> OpOverload:
        return QUANT_OP if self.forward.tables else OP

    @property
    def wanted(self) -> dict[str, Tensor]:
        """The forward's arguments whose gradients are the results."""
        named = zip(self.forward._asdict().items(), self.needed, strict=False)
        return {name: tensor for (name, tensor), needed in named if needed}


def reference(*args: object) -> list[Tensor]:
    b = Arguments.of(*args)
    grads = [b.grad] if b.low_grad is None else [b.grad, b.low_grad]
    return library.differentiate(gated_mlp_forward.reference, b.forward.flat, b.needed, grads)


def check(b: Arguments) -> None:
    a = b.forward
    gated_mlp_forward.check(a)
    if (b.low_grad is None) != (a.down_a is None) or (b.gate is None) != (b.up is None):
        raise ValueError("low_grad must be given with down_a, and gate with up")
    given = {"grad": b.grad, "low_grad": b.low_grad, "gate": b.gate, "up": b.up}
    if a.down_a is None:
        del given["low_grad"]
    results = a._replace(keep=True).results
    for (name, tensor), (shape, dtype) in zip(given.items(), results, strict=True):
        check_operand(name, tensor, a.x, *shape, dtype=dtype)
    library.check_needed(b.needed, a[: gated_mlp_forward.DIFFERENTIABLE])
    if a.tables and any(b.needed[1:4]):
        raise ValueError("needed must have no flag for a quantized weight")


def _fake(b: Arguments) -> list[Tensor]:
    check(b)
    return [tensor.new_empty(tensor.shape) for tensor in b.wanted.values()]


for _op in (OP, QUANT_OP):
    library.register_fake(_op, Arguments.of, _fake)
    library.forbid_gradient(_op)
