"""Reads a node in one form, whether it is written as a function, method, operator or aten op.

The graph itself is left as written, so that a declined candidate compiles unchanged.
"""

import functools
import inspect
import math
import re
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from fxweld import torch_private

_TORCH_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn")
_MODULES = (
    *_TORCH_MODULES,
    *("torch._C._special", "torch._C._linalg", "torch._refs", "_operator", "math"),
)
_SYNONYMS = {
    "multiply": "mul",
    "truediv": "div",
    "divide": "div",
    "true_divide": "div",
    "subtract": "sub",
    "negative": "neg",
    "clip": "clamp",
    "special_expit": "sigmoid",
    "special_erf": "erf",
    "mm": "matmul",
    "linalg_matmul": "matmul",
    "numpy_T": "T",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "_sym_sqrt": "sqrt",
}
# torch takes NumPy's names for these arguments too.
_KEYWORDS = {"axis": "dim", "axis0": "dim0", "axis1": "dim1", "keepdims": "keepdim"}
_KEYWORDS |= {"x": "input", "a": "input", "x1": "input", "x2": "other"}
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift", "concat"),
)
_IN_PLACE_OPERATORS = {f"i{name}": name for name in _OPERATORS}
_IN_PLACE_OPERATORS |= {"setitem": "setitem", "delitem": "delitem"}
# These update running statistics or noise, though their names do not say so.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "rrelu_with_noise", "fake_quant", "backward")
_RESHAPES_IN_PLACE = (
    *("t", "transpose", "squeeze", "unsqueeze", "resize", "resize_as", "as_strided", "set"),
)
_VIEWS = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "contiguous"),
    *("t", "T", "mT", "transpose", "permute", "getitem", "narrow", "select", "chunk", "split"),
    *("unbind", "to", "dropout", "detach"),
)
# These keep every value, in its row and column. The pass proves their shapes and dtypes.
_VALUE_PRESERVING = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
    *("contiguous", "clone", "to", "type", "type_as", "float", "double", "half", "bfloat16"),
)
GROUPED_MATMULS = "_grouped_mm", "grouped_mm", "transformers::grouped_mm_fallback"
_MATH_PI = re.compile(r"(\.math|\['math'\])\.pi$")


class Call(NamedTuple):
    name: str  # without an in-place suffix; "" for what is not a torch or Python builtin
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    in_place: bool = False

    def argument(self, position: int, *keywords: str, default: object = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[key] for key in keywords if key in self.kwargs), default)

    @property
    def input(self) -> Any:
        return self.argument(0, "input", "self", "tensor")

    @property
    def other(self) -> Any:
        return self.argument(1, "other", "mat2", "exponent")


_signature = functools.cache(inspect.signature)


def read(node: Node) -> Call:
    args, kwargs, target = node.args, node.kwargs, node.target
    in_place = False
    if node.op == "call_method":
        name = str(target)
    elif node.op != "call_function":
        return Call("")
    elif schema := torch_private.operator_schema(target):
        namespace, name, in_place = schema
        name = name if namespace == "aten" else f"{namespace}::{name}"
    elif target is getattr:
        name, args = str(args[1]), args[:1]
    elif getattr(target, "__module__", None) in _MODULES:
        name = target.__name__  # type: ignore[union-attr]
        if inspect.isfunction(target) and target.__module__ == "torch.nn.functional":
            bound = _signature(target).bind(*args, **kwargs)
            args, kwargs = (), bound.arguments
    else:
        return Call("")

    if kwargs.get("out") is not None:
        return Call("")
    kwargs = {_KEYWORDS.get(key, key): argument for key, argument in kwargs.items()}
    if name.startswith("__"):
        name = name.strip("_")
    elif name.endswith("_") and getattr(target, "__module__", None) != "_operator":
        name, in_place = name[:-1], True
    if name in _IN_PLACE_OPERATORS:
        name, in_place = _IN_PLACE_OPERATORS[name], True
    return Call(_SYNONYMS.get(name, name), args, kwargs, in_place or bool(kwargs.get("inplace")))


def label(node: Node) -> str:
    """The node's operation, as a reason names it."""
    return f"`{getattr(node.target, '__name__', node.target)}`"


def value(node: object) -> Any:
    """The fake tensor, or symbolic number, that Dynamo recorded for a node."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def may_write(node: Node) -> bool:
    """False only for nodes that are known to change neither a tensor nor a global mode."""
    if node.op in ("placeholder", "get_attr", "output"):
        return False
    if torch_private.dtensor_step(node) in ("to_local", "redistribute"):
        return False
    call = read(node)
    if call.name.startswith("embedding"):
        return call.in_place or call.kwargs.get("max_norm") is not None
    hidden = any(writer in call.name for writer in _HIDDEN_WRITERS)
    harmless = "_check", "_assert", *GROUPED_MATMULS
    private = call.name.startswith("_") and not call.name.startswith(harmless)
    return not call.name or call.in_place or hidden or private


def preserves_values(call: Call) -> bool:
    """Whether the call returns its first operand's values, at most reshaped, copied or cast."""
    if call.name == "dropout":
        training = call.argument(2, "training", "train", default=True)
        return training is False or constant(call.argument(1, "p", default=0.5)) == 0
    return call.name in _VALUE_PRESERVING and not call.in_place


def is_plain_arithmetic(call: Call) -> bool:
    unscaled = call.kwargs.get("alpha", 1) == 1 and len(call.args) <= 2
    return unscaled and call.kwargs.get("rounding_mode") is None


def may_be_view(node: Node) -> bool:
    call = read(node)
    return (
        call.name in _VIEWS
        and not call.in_place
        and bool(node.args)
        and isinstance(call.input, Node)
    )


def is_view(node: Node) -> bool:
    """Whether the node reads no values, because its results are views of its first operand."""
    if not may_be_view(node):
        return False
    tensors = [t for each in (node, node.args[0]) for t in _as_list(value(each))]
    if not all(isinstance(t, Tensor) and torch_private.is_plain(t) for t in tensors):
        return False
    return all(torch_private.share_storage(tensors[0], other) for other in tensors)


def _as_list(example: object) -> list[Any]:
    return list(example) if isinstance(example, list | tuple) else [example]


def reshapes_in_place(node: Node) -> bool:
    """After such a node, the recorded shape of its operand is no longer the one that was read."""
    call = read(node)
    return call.in_place and call.name in _RESHAPES_IN_PLACE


def constant(argument: object) -> float | None:
    """The argument's value, if it is a number that cannot change between calls."""
    if isinstance(argument, int | float):
        return float(argument)
    if not isinstance(argument, Node) or is_tensor(argument):
        return None
    if (fixed := torch_private.fixed_number(value(argument))) is not None:
        return fixed
    if not isinstance(value(argument), torch.SymFloat):
        return None
    call = read(argument)
    if call.name == "item":
        # With dynamic=True, Dynamo makes an input even of this.
        return math.pi if _MATH_PI.search(torch_private.input_source(call.input)) else None
    operands = [constant(each) for each in call.args]
    if call.name not in ("add", "sub", "mul", "div", "pow", "sqrt", "neg") or None in operands:
        return None
    compute: Any = math.sqrt if call.name == "sqrt" else argument.target
    return compute(*operands)


def setting(argument: object) -> float | None:
    """A constant, or a module's float attribute that has never changed, which is then guarded.

    With dynamic=True, Dynamo makes every float symbolic. It guards a module's ints in this way.
    """
    number = constant(argument)
    if number is not None or not isinstance(argument, Node) or read(argument).name != "item":
        return number
    is_unchanged = torch_private.is_unchanged_attribute(read(argument).input)
    return float(value(argument)) if is_unchanged else None


def permutation(node: Node) -> list[int] | None:
    """For each axis of the node, its input's axis, if the node only reorders them."""
    call, rank = read(node), value(node).dim()
    order = list(range(rank))
    if call.in_place or rank < 2:
        return None
    if call.name in ("t", "T"):
        return order[::-1]
    if call.name == "permute":
        axes = call.args[1:] or [call.kwargs["dims"]]
        axes = axes[0] if isinstance(axes[0], list | tuple) else axes
        return [a % rank for a in axes] if all(isinstance(a, int) for a in axes) else None
    if call.name not in ("transpose", "mT"):
        return None
    a, b = call.argument(1, "dim0", default=-2), call.argument(2, "dim1", default=-1)
    if not (isinstance(a, int) and isinstance(b, int)):
        return None
    order[a], order[b] = order[b], order[a]
    return order
