"""Records torch calls as an FX graph, in the spelling that Dynamo gives the passes."""

import contextlib
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import Argument
from torch.overrides import TorchFunctionMode

from fxweld.engine.program import Size, Source, UntraceableError, leaves, mapped
from fxweld.engine.signature import autocast_state
from fxweld.engine.snapshot import Snapshot
from fxweld.engine.tracing import torch_private
from fxweld.engine.tracing.layer_index import resolved
from fxweld.engine.tracing.symbols import Symbols
from fxweld.torch_private import ENTER_AUTOCAST, EXIT_AUTOCAST

_Arguments = tuple[tuple[Argument, ...], dict[str, Argument]]
# The key, in a placeholder's meta, of its Source or its Size.
SOURCE = "fxweld_source"
_OPERATORS: dict[str, Callable[..., object]] = {
    "__getitem__": operator.getitem,
    "__setitem__": operator.setitem,
}
_OPERATORS |= {"__pow__": operator.pow, "__floordiv__": operator.floordiv}
_REFLECTED = {"__rsub__": operator.sub, "__rdiv__": operator.truediv, "__rpow__": operator.pow}
# Where these return their input, that follows from dtypes and settings, and not from strides.
_CASTS = "to", "float", "half", "bfloat16", "long", "bool", "type", "type_as", "dropout"
_FOR_BACKWARD = "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "backward"


class Recorder(TorchFunctionMode):
    def __init__(self, symbols: Symbols, state: Snapshot, paths: Mapping[int, str]) -> None:
        super().__init__()
        self.graph, self.symbols, self.state, self._paths = Graph(), symbols, state, paths
        self.positions = {id(tensor): index for index, tensor in enumerate(state.tensors)}
        self.nodes: dict[int, Node] = {}  # by the id of the fake tensor
        # The model's code may catch an error of ours, and go on along a branch that eager skips.
        self.failure: BaseException | None = None
        self._inputs: dict[Source | Size, Node] = {}
        self._alive: list[object] = []
        self._autocast, self._grad_mode = autocast_state(), torch.is_grad_enabled()

    def input(self, source: Source | Size, make: Callable[[], object]) -> object:
        """Returns the example of this input, and adds its placeholder at the first request."""
        if source not in self._inputs:
            with torch_private.untraced():
                example = make()
            with self.graph.inserting_before(None):
                node = self._inputs[source] = self.graph.placeholder(f"input_{len(self._inputs)}")
            node.meta[SOURCE] = source
            self.bind(example, node)
        return self._inputs[source].meta["example_value"]

    def empty(self, source: Source, shape: Sequence[int], like: object) -> Tensor:
        """An input of this shape, with the dtype and the device of `like`."""
        settings = {name: getattr(like, name) for name in ("dtype", "device")}
        with self.symbols.in_operation():
            example = self.input(source, lambda: torch.empty(shape, **settings))
        assert isinstance(example, Tensor)
        return example

    def bind(self, example: object, node: Node) -> None:
        node.meta["example_value"] = example
        self._alive.append(example)
        if isinstance(example, Tensor):
            self.nodes[id(example)] = node
        elif isinstance(example, list | tuple):
            for place, each in enumerate(example):
                if isinstance(each, Tensor):
                    item = self.graph.call_function(operator.getitem, (node, place))
                    item.meta = dict(node.meta)
                    self.bind(each, item)

    def fake(self, argument: object) -> object:
        if not isinstance(argument, Tensor) or isinstance(argument, torch_private.FakeTensor):
            return argument
        if id(argument) not in self.positions:
            raise UntraceableError("it reads a tensor that is neither an argument nor the model's")
        source = Source("state", self.positions[id(argument)])
        example = self.input(source, lambda: torch_private.fake_of(self.symbols.mode, argument))
        path = self.state.paths[id(argument)].replace("._buffers.", "._buffers[")
        torch_private.set_source(self._inputs[source], path)
        return example

    def node_of(self, example: object) -> Argument:
        if isinstance(example, torch_private.Number):
            if not torch_private.expression(example).free_symbols:
                return example.node.hint
            size = self.symbols.size(example)
            self.input(size, lambda: example)
            return self._inputs[size]
        if not isinstance(example, Tensor):
            return cast(Argument, example)
        if id(example) not in self.nodes:
            raise UntraceableError("it makes a tensor under `vmap`, or by another hidden way")
        return self.nodes[id(example)]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        # Watching torch's own code would make a trace several times slower.
        profiler = sys.getprofile()
        sys.setprofile(None)
        try:
            return self._run(func, args, kwargs or {})
        except BaseException as error:
            self.failure = self.failure or (None if isinstance(error, AttributeError) else error)
            raise
        finally:
            sys.setprofile(profiler)

    def _run(
        self, func: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        name = getattr(func, "__name__", "")
        if name == "__set__":
            raise UntraceableError("it sets an attribute of a tensor")
        if not set(autocast_state()) <= set(self._autocast):
            raise UntraceableError("it turns autocast on")
        if self._grad_mode and name in _FOR_BACKWARD:
            raise UntraceableError(f"it calls `{name}`")
        has_tensors = any(isinstance(each, Tensor) for each in leaves((args, kwargs)))
        given = args
        args, kwargs = mapped(lambda leaf: self.fake(resolved(leaf)), (args, kwargs))
        with self.symbols.in_operation(name):
            result = func(*args, **kwargs)
        makes_tensors = any(isinstance(each, Tensor) for each in leaves(result))
        if not makes_tensors and not (has_tensors and result is None and name != "__get__"):
            return result
        is_in_place = name.endswith("_") or kwargs.get("inplace")
        if isinstance(result, Tensor) and args and result is args[0] and not is_in_place:
            if name in _CASTS and "memory_format" not in kwargs:
                return given[0]
            with self.symbols.in_operation():
                result = torch.ops.aten.alias(result)
        if self._grad_mode and not torch.is_grad_enabled():
            raise UntraceableError("it turns gradients off, or has an autograd function of its own")
        given_nodes = cast(_Arguments, mapped(self.node_of, (args, kwargs)))
        with self._without_autocast():
            node = self._add(func, name, *given_nodes)
        node.meta |= self._place(sys._getframe())
        self.bind(result, node)
        return result

    @contextlib.contextmanager
    def _without_autocast(self) -> Iterator[None]:
        """Where the model has turned autocast off, as for RoPE's angles, the graph does so too."""
        off = [pair for pair in self._autocast if pair not in autocast_state()]
        entered = [self.graph.call_function(ENTER_AUTOCAST, (*pair, False, None)) for pair in off]
        yield
        for node in reversed(entered):
            self.graph.call_function(EXIT_AUTOCAST, (node,))

    def _add(
        self,
        func: Callable[..., object],
        name: str,
        args: tuple[Argument, ...],
        kwargs: dict[str, Argument],
    ) -> Node:
        if name == "__get__":
            return self.graph.call_function(getattr, (args[0], func.__self__.__name__))  # type: ignore[attr-defined]
        if name in _OPERATORS:
            return self.graph.call_function(_OPERATORS[name], args)
        if name in _REFLECTED:
            return self.graph.call_function(_REFLECTED[name], args[::-1])
        if getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
            return self.graph.call_method(name, args, kwargs)
        return self.graph.call_function(func, args, kwargs)

    def _place(self, frame: types.FrameType | None) -> dict[str, object]:
        """Where the call stands in the model and in its source, as Dynamo notes it."""
        place: dict[str, object] = {}
        while len(place) < 2 and (frame := frame and frame.f_back):
            code = frame.f_code
            if not str(frame.f_globals.get("__name__")).startswith(("torch.", "fxweld.")):
                place.setdefault("stack_trace", f'File "{code.co_filename}", line {frame.f_lineno}')
            module = frame.f_locals.get("self") if code.co_name == "forward" else None
            if isinstance(module, nn.Module) and id(module) in self._paths:
                place.setdefault("nn_module_stack", {"": (self._paths[id(module)], type(module))})
        return place
