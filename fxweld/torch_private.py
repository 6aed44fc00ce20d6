"""Every private torch name that the backend uses. All hold for torch 2.11 to 2.14.

Inductor and Dynamo are imported where they are used, so that `import fxweld` stays quick.
"""

import collections
import contextlib
import copy
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast
from unittest import mock

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    maybe_get_fake_mode,
    unset_fake_temporarily,
)
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode

if TYPE_CHECKING:
    import sympy
    from torch._dynamo.output_graph import GraphCompileReason as GraphCompileReason
    from torch._inductor.ir import TensorBox as IRNode

_Model = TypeVar("_Model")
_Tensor = TypeVar("_Tensor", bound=Tensor)

# Graphs

ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
SET_GRAD_ENABLED = torch._C._set_grad_enabled


def copy_graph(module: GraphModule) -> GraphModule:
    """A copy that is safe to rewrite, and that keeps the marks which make weights static inputs."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source
    graph.set_codegen(copy.deepcopy(module.graph._codegen))
    result = GraphModule(module, graph)
    result.meta = dict(module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        if hasattr(module, name):
            setattr(result, name, getattr(module, name))
    for name, child in result.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, copy_graph(child))
    return result


def mark_static_input(placeholder: Node) -> None:
    """Makes CUDA graphs read an added input in place, and record again if it moves."""
    placeholder._dynamo_source = None
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def erased_from(module: GraphModule) -> list[Node]:
    """Returns a list to which each node is added as it is erased."""
    erased: list[Node] = []
    module._register_erase_node_hook(erased.append)
    return erased


def copy_placeholder(node: Node, graph: Graph, name: str | None = None) -> Node:
    """Adds an input to the graph that stands for a node of another one."""
    placeholder = graph.placeholder(name or node.name)
    if hasattr(node, "_dynamo_source"):
        placeholder._dynamo_source = node._dynamo_source
    return placeholder


def as_example_input(example: Tensor) -> Tensor:
    """A fake like this one, in the fake mode that Dynamo set up for the backend."""
    with torch._guards.TracingContext.get().fake_mode or contextlib.nullcontext():
        return torch.empty(example.shape, dtype=example.dtype, device=example.device)


def input_source(placeholder: Node) -> str:
    """The Python expression that Dynamo read this input from, or ""."""
    source = getattr(placeholder, "_dynamo_source", None)
    return "" if source is None else source.name


def is_erased(node: Node) -> bool:
    return node._erased


def dtensor_step(node: Node) -> str | None:
    """Returns "from_local", "redistribute" or "to_local" if the node is that DTensor call.

    Before torch 2.14, Dynamo wraps each of them in a closure.
    """
    target: Any = node.target
    name = target if node.op == "call_method" else getattr(target, "__name__", "")
    settings = [*node.args, *node.kwargs.values()]
    if name.startswith("prim") and getattr(target, "__module__", "").startswith("torch._dynamo"):
        name, held = name[len("prim_") :], inspect.getclosurevars(target).nonlocals
        settings = [*held.get("args_as_value", ()), *held.get("kwargs_as_value", {}).values()]
    elif node.op != "call_method" and not getattr(target, "__qualname__", "").startswith(
        "DTensor."
    ):
        return None
    # With run_check, from_local sends the first rank's values to the others.
    sends = name == "from_local" and any(each is True for each in settings)
    return name if name in ("from_local", "redistribute", "to_local") and not sends else None


def operator_schema(target: object) -> tuple[str, str, bool] | None:
    """A `torch.ops` target's namespace, its name, and whether it may write to an argument."""
    return _schema_of(target) if isinstance(target, OpOverload | OpOverloadPacket) else None


@functools.cache
def _schema_of(target: OpOverload | OpOverloadPacket) -> tuple[str, str, bool]:
    if isinstance(target, OpOverload):
        schemas = [target._schema]
    else:
        # An overload that writes to `out` is chosen only by that keyword.
        schemas = [getattr(target, name)._schema for name in target.overloads()]
        schemas = [s for s in schemas if not any(a.is_out for a in s.arguments)] or schemas
    namespace, name = schemas[0].name.split("::")
    return namespace, name, any(schema.is_mutable for schema in schemas)


def schema_arguments(op: OpOverload) -> list[torch.Argument]:
    return op._schema.arguments


def written_arguments(op: OpOverload, args: Sequence[object]) -> list[object]:
    pairs = zip(args, schema_arguments(op), strict=False)
    return [arg for arg, formal in pairs if formal.is_write]


def is_plain(example: Tensor) -> bool:
    """False for tensor subclasses and for the wrappers of `torch.func`."""
    return type(example) is FakeTensor


def fake_mode_of(example: Tensor) -> FakeTensorMode:
    mode = maybe_get_fake_mode(example)  # also inside a subclass
    assert mode is not None
    return mode


def outside_fake_mode() -> contextlib.AbstractContextManager[object]:
    return unset_fake_temporarily()


def share_storage(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def storage_id(tensor: Tensor) -> int:
    return address_of_storage(tensor) if is_plain(tensor) else id(tensor)


def address_of_storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version_of(tensor: Tensor) -> int | None:
    """Counts the writes to a tensor. An inference tensor keeps no count."""
    return None if tensor.is_inference() else tensor._version


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_transform() -> bool:
    """True under forward-mode AD and under the transforms of `torch.func`."""
    return in_forward_ad() or torch._C._are_functorch_transforms_active()


def is_batched(tensor: Tensor) -> bool:
    """Whether it is a gradient of `torch.autograd.grad(..., is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


class OpLog(TorchDispatchMode):
    """Lists the ops that run under it, each with the devices of its tensors that have axes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[OpOverload, set[torch.device]]] = []

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = op(*args, **(kwargs or {}))
        leaves = torch.utils._pytree.tree_leaves((args, kwargs, result))
        self.calls.append((op, {t.device for t in leaves if isinstance(t, Tensor) and t.dim()}))
        return result


# Sizes


def known(condition: bool | torch.SymBool) -> bool:
    """True if the condition holds for every size that the graph serves. Adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def hint(size: int) -> int:
    """The size in the call that is being traced; 1 if it depends on data. Adds no guard."""
    found = size.node.hint if isinstance(size, torch.SymInt) else size
    return 1 if found is None else found


def hint_of_number(number: torch.SymFloat | torch.SymBool) -> object:
    return number.node.hint


def fixed(size: int) -> int | None:
    """The size's value, if that is the same for every size that the graph serves. Adds no guard."""
    return hint(size) if known(size == hint(size)) else None


def factors(size: int) -> tuple[int, tuple[object, ...]] | None:
    """A size as a constant times symbols, or None if it is no such product. Adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size, ()
    constant, product = size.node.shape_env.simplify(size.node.expr).as_coeff_Mul()
    powers = {} if product == 1 else product.as_powers_dict()
    if not constant.is_Integer or not all(s.is_Symbol and n == 1 for s, n in powers.items()):
        return None
    return int(constant), tuple(powers)


def depends_on_data(size: object) -> bool:
    return isinstance(size, torch.SymInt | torch.SymFloat) and size.node.hint is None


def fixed_number(number: object) -> float | None:
    """The value of a number that is not symbolic, or that is already guarded. Adds no guard."""
    if isinstance(number, torch.SymFloat | torch.SymInt):
        return float(number.node.expr) if number.node.expr.is_number else None
    return float(number) if isinstance(number, int | float) else None


def is_unchanged_attribute(placeholder: Node) -> bool:
    """Whether this input is a module's float, of which Dynamo has seen only one value."""
    from torch._dynamo import pgo

    source = getattr(placeholder, "_dynamo_source", None)
    if source is None or not source.guard_source.is_unspecialized_nn_module():
        return False
    frames = (state.automatic_dynamic for state in pgo.get_code_state().values())
    return {type(frame[source.name].scalar) for frame in frames if source.name in frame} == {float}


def same_size(a: int, b: int) -> bool:
    """Compares two sizes that eager also compares, so any guard is one that it has added."""
    if known(a == b):
        return True
    hints = [size.node.hint if isinstance(size, torch.SymInt) else size for size in (a, b)]
    return bool(hints[0] is not None and hints[0] == hints[1] and a == b)


# Compilers


@functools.cache
def aten_is_vectorized(dtype: torch.dtype) -> bool:
    """Whether torch's CPU matmul has a vectorised kernel for this type on this processor."""
    if dtype == torch.float32:
        return True
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)()


def compile_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def uses_cxx11_abi() -> bool:
    return torch._C._GLIBCXX_USE_CXX11_ABI


def compile_with_dynamo_backend(
    name: str | Callable[..., Any], module: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)(module, list(inputs))


# Inductor hashes this option, a table of names and versions, into each of its cache keys. Unlike
# a custom pass's `uuid`, it leaves the user's own passes as they are.
_VERSIONS = "unsafe_marked_cacheable_functions"


def compile_with_inductor(
    module: GraphModule,
    inputs: Sequence[object],
    mode: str | None,
    options: dict[str, object] | None,
    version: str,
) -> Callable[..., Any]:
    from torch._inductor import config

    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    versions = inductor.config.get(_VERSIONS, getattr(config, _VERSIONS))
    inductor.config[_VERSIONS] = {**versions, "fxweld": version}
    return inductor(module, list(inputs))


def inductor_captures(mode: str | None, options: dict[str, object] | None) -> bool:
    from torch._inductor import config

    own = torch._TorchCompileInductorWrapper(mode, options, None).config
    return bool(own.get("triton.cudagraphs", config.triton.cudagraphs))


@contextlib.contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Makes a capture allocate one in its pool. One from outside could be freed under the graph."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


class InductorGraph:
    """Adds to the graph that Inductor is lowering, at its current node."""

    def __init__(self) -> None:
        from torch._inductor import config, lowering
        from torch._inductor.virtualized import V

        self._lowering = lowering
        # The node's arguments, as fake tensors.
        self.examples = [
            torch.fx.node.map_arg(a, lambda n: n.meta["val"]) for a in V.graph.current_node.args
        ]
        self.device = cast(Tensor, self.examples[0]).device
        self.is_ours = "fxweld" in getattr(config, _VERSIONS)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> "IRNode":
        return self._lowering.empty(self._sizes(shape), dtype=dtype, device=self.device)

    def view(self, tensor: "IRNode", shape: Sequence[int]) -> "IRNode":
        is_alike = len(shape) == len(tensor.get_size())
        return tensor if is_alike else self._lowering.view(tensor, self._sizes(shape))

    def as_matrix(self, tensor: "IRNode") -> "IRNode":
        *leading, last = tensor.get_size()
        return self.view(tensor, [math.prod(leading), last])

    def call(self, op: OpOverload, *args: object) -> object:
        return self._lowering.fallback_handler(op, add_to_fallback_set=False)(*args)

    @staticmethod
    def _sizes(shape: Sequence[int]) -> list["sympy.Expr"]:
        from torch._inductor.utils import convert_shape_to_inductor

        return convert_shape_to_inductor(shape)


def register_inductor_lowering(
    op: OpOverload, lower: Callable[..., object], keeps_strides: bool
) -> None:
    """Has Inductor call `lower(InductorGraph(), *arguments)` for the op.

    That is after functionalization, so Inductor has no cause to clone a buffer which it adds.
    """
    from torch._inductor import lowering

    if keeps_strides:
        lowering.add_layout_constraint(op, lowering.constrain_to_fx_strides)
    register = lowering.register_lowering(op, type_promotion_kind=None)
    register(lambda *args: lower(InductorGraph(), *args))


# Tracing


def graph_break_of(module: GraphModule) -> "GraphCompileReason | None":
    """Dynamo's record (`reason`, `user_stack`) of the break that ended this graph, if one did."""
    ending = getattr(module, "compile_subgraph_reason", None)
    return ending if ending is not None and ending.graph_break else None


def recorded_graph_breaks() -> list["GraphCompileReason"]:
    """Every break since Dynamo was reset, under any backend, including those that end no graph."""
    from torch._dynamo import utils

    return utils.graph_break_reasons


def graph_break() -> None:
    """Has Python run the whole call that Dynamo is inlining, from its start."""
    with torch._dynamo.patch_dynamo_config(nested_graph_breaks=False):
        torch._dynamo.graph_break()


def without_recompile_limit() -> contextlib.AbstractContextManager[object]:
    from torch._dynamo import config

    return config.patch(recompile_limit=config.accumulated_recompile_limit)


def compiled_graph_count() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


@contextlib.contextmanager
def scratch_tracing() -> Iterator[list["GraphCompileReason"]]:
    """Lets Dynamo trace without using up recompiles, or making sizes dynamic, in later compiles.

    On exit, the list that it yields holds Dynamo's record of each graph break.
    """
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
    from torch._dynamo import convert_frame, pgo, utils

    def compiled_code() -> list[types.CodeType]:
        seen = (reference() for reference in convert_frame.input_codes.seen)
        return [code for code in seen if code and _debug_get_cache_entry_list(code)]

    before = {id(code): code for code in compiled_code()}
    earlier_breaks = len(utils.graph_break_reasons)
    breaks: list[GraphCompileReason] = []
    try:
        with (
            without_recompile_limit(),
            mock.patch.object(pgo, "_CODE_STATE", collections.defaultdict(pgo.CodeState)),
        ):
            yield breaks
    finally:
        breaks += utils.graph_break_reasons[earlier_breaks:]
        for code in compiled_code():
            if id(code) not in before:
                reset_code(code)


GUARDS_EVENT = "TorchDynamo Cache Lookup"


def profiled_events(profile: Any) -> list[tuple[str, int, float]]:
    """Each event's name, its start, and its milliseconds."""
    events = profile.profiler.kineto_results.events()
    return [(each.name(), each.start_ns(), each.duration_ns() / 1e6) for each in events]


def allocation_changes(profile: Any) -> list[int]:
    """The bytes of each allocation and release, in order. A release is negative."""
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def without_values(kind: type[_Tensor], like: Tensor, device: torch.device) -> _Tensor:
    """It has no memory. The subclass's `__torch_dispatch__` supplies the values."""
    geometry = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(kind, *geometry, dtype=like.dtype, device=device)


def as_plain_tensors() -> contextlib.AbstractContextManager[None]:
    """Within this, no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


def has_global_hooks() -> bool:
    modules = torch.nn.modules.module
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def has_modes() -> bool:
    """Whether a mode watches or changes torch's calls, as `torch.device(...)` does."""
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


def guarding_hooks() -> contextlib.AbstractContextManager[object]:
    """By default Dynamo does not notice a hook that is added after it has compiled."""
    from torch._dynamo import config

    return config.patch(skip_nnmodule_hook_guards=False)


def drop_compiled_call(module: torch.nn.Module) -> None:
    """Undoes `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)


def original_module(module: _Model) -> _Model:
    return getattr(module, "_orig_mod", module)


def without_wrappers(name: str) -> str:
    """Strips from a dotted name the parts that torch.compile and checkpoint wrappers add."""
    wrappers = "_orig_mod", "_checkpoint_wrapped_module"
    return ".".join(part for part in name.split(".") if part not in wrappers)


def uncompiled(target: Callable[..., object]) -> Callable[..., object]:
    """What `torch.compile(target)` or `target.compile()` wrapped; otherwise the target itself."""
    target = original_module(target)
    if isinstance(target, torch.nn.Module):
        return target._call_impl if target._compiled_call_impl else target
    return torch._dynamo.eval_frame.innermost_fn(target)
