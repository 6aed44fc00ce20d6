"""Traces each distinct layer once, and calls its graph for the layers that are like it.

Two layers are alike if all that they hold and all that they are given is equal, tensors' values
aside. Only a layer's own index may differ, and only while it goes to nothing but the cache.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from transformers.utils import output_capturing

from fxweld import torch_private
from fxweld.engine import stacks
from fxweld.engine.program import CacheEntry, Source, States, leaves, mapped
from fxweld.engine.snapshot import Snapshot
from fxweld.engine.tracing.layer_index import LayerIndex
from fxweld.engine.tracing.recorder import SOURCE, Recorder
from fxweld.engine.tracing.torch_private import untraced
from fxweld.graph.calls import value

# The key, in a node's meta, of the Instance that it calls.
INSTANCE = "fxweld_instance"


@dataclass
class Visit:
    """What the layer that is being traced has done, besides torch calls."""

    index: int | None = None
    is_unique: bool = False  # it has read its index, or another layer's cache
    updates: list[tuple[bool, CacheEntry]] = field(default_factory=list)
    marks_cross: bool = False
    states: tuple[States, bool] | None = None  # its recurrent layer's, and whether that counted


class Template(NamedTuple):
    """A layer's graph. Its placeholders' sources count the layer's own arguments and tensors."""

    graph: Graph
    outputs: list[Node]
    result: object  # with an `_Output` for each tensor
    visit: Visit
    path: str


class Instance(NamedTuple):
    template: Template
    state: list[int]  # the position, among the model's tensors, of each of the layer's
    place: int
    path: str


@dataclass(frozen=True)
class _Output:
    place: int
    is_argument: bool


def call_layer(*arguments: Tensor) -> list[Tensor]:
    """The target of a node that stands for a layer. The layer's graph replaces it."""
    raise NotImplementedError


class Layers:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.visit = recorder, Visit()
        self.templates: dict[object, Template] = {}
        # The traced cache sets these. One tells layers' caches apart, and one repeats an update.
        self.cache_key: Callable[[int], object] = lambda index: None
        self.repeat: Callable[[int, Visit], None] = lambda index, visit: None
        self.cache: object = None

    def note_unique(self) -> None:
        self.visit.is_unique = True

    def install(self, model: nn.Module) -> None:
        """Intercepts the layers. `model` is a copy."""
        for layer, path, index, indices in stacks.layers_in(model):
            owners = [(layer.get_submodule(owner), attribute) for owner, attribute in indices]
            ignored = {owner: list(names) for owner, names in stacks.labels(layer).items()}
            for owner, attribute in owners:
                ignored.setdefault(id(owner), []).append(attribute)
            held = Snapshot(ignored, with_code=False).add(layer)
            for owner, attribute in owners:
                vars(owner)[attribute] = LayerIndex(index, self.note_unique)
            own = layer.forward, held, index, path
            layer.forward = functools.wraps(layer.forward)(functools.partial(self._call, *own))

    def _call(
        self,
        forward: Callable[..., object],
        held: Snapshot,
        index: int,
        path: str,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        if self.visit.index is not None:
            self.visit.is_unique = True
            return forward(*args, **kwargs)
        with untraced():
            given, tensors = self._describe((args, kwargs))
            state = [self.recorder.positions[id(tensor)] for tensor in held.tensors]
        key = held.digest, given, self.cache_key(index)
        if template := self.templates.get(key):
            self.repeat(index, template.visit)
            with untraced(), self.recorder.symbols.in_operation():
                fresh = list(map(_like, template.outputs))
            return self._add_call(Instance(template, state, index, path), tensors, fresh)

        before, start = dict(self.recorder.nodes), self.recorder.graph.create_node("output", "")
        self.visit, collected = Visit(index), _collected()
        visit = self.visit
        try:
            result = forward(*args, **kwargs)
        finally:
            self.visit, body = Visit(), list(_after(start))
            self.recorder.graph.erase_node(start)
        with untraced():
            is_pure = given is not None and self._describe((args, kwargs))[0] == given
            is_pure = is_pure and collected == _collected()
            is_plain = isinstance(result, Tensor) or type(result) in (tuple, list)
            is_shared = is_pure and is_plain and not visit.is_unique
            outlined = is_shared and self._outline(
                body, result, tensors, state, before, visit, path
            )
        if not outlined:
            return result
        self.templates[key] = template = outlined
        inputs = {key: n for key, n in self.recorder.nodes.items() if n.op == "placeholder"}
        self.recorder.nodes = inputs | before
        for node in reversed(body):
            self.recorder.graph.erase_node(node)
        outputs = list(map(value, template.outputs))
        return self._add_call(Instance(template, state, index, path), tensors, outputs)

    def _describe(self, arguments: object) -> tuple[str | None, list[Tensor]]:
        """A text that equal arguments share, or None if one is opaque; and their tensors."""
        tensors: list[Tensor] = []
        opaque: list[object] = []

        def spelled(leaf: object) -> object:
            if isinstance(leaf := self.recorder.fake(leaf), Tensor):
                memory = [torch_private.share_storage(leaf, each) for each in tensors]
                same = [leaf is each for each in tensors]
                tensors.append(leaf)
                return leaf.dtype, leaf.device, leaf.shape, leaf.stride(), memory, same
            if leaf is not self.cache and not isinstance(leaf, _SPELLED):
                opaque.append(leaf)
            return "cache" if leaf is self.cache and leaf is not None else leaf

        text = repr(mapped(spelled, arguments))
        return None if opaque else text, tensors

    def _outline(
        self,
        body: list[Node],
        result: object,
        tensors: list[Tensor],
        state: list[int],
        before: dict[int, Node],
        visit: Visit,
        path: str,
    ) -> Template | None:
        """Copies the layer's nodes to a graph of their own, unless they read anything else."""
        graph, inside = Graph(), set(body)
        arguments = {before.get(id(tensor)): place for place, tensor in enumerate(tensors)}
        copies: dict[Node, Node] = {}
        for outer in dict.fromkeys(n for node in body for n in node.all_input_nodes):
            if outer in inside:
                continue
            source = outer.meta.get(SOURCE) if outer.op == "placeholder" else None
            if outer in arguments:
                source = Source("argument", arguments[outer])
            elif isinstance(source, Source) and source.kind == "state" and source.place in state:
                source = Source("state", state.index(source.place))
            elif source is None or getattr(source, "kind", "") in ("state", "argument"):
                return None
            copies[outer] = torch_private.copy_placeholder(outer, graph)
            copies[outer].meta = {"example_value": value(outer), SOURCE: source}
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)

        outputs: list[Node] = []
        foreign = list(map(value, (each for each in copies if each not in inside)))

        def stand_in(leaf: object) -> object:
            if not isinstance(leaf, Tensor):
                return leaf
            if places := [place for place, each in enumerate(tensors) if each is leaf]:
                return _Output(places[0], is_argument=True)
            outputs.append(self.recorder.nodes[id(leaf)])
            return _Output(len(outputs) - 1, is_argument=False)

        tensor_results = (leaf for leaf in leaves(result) if isinstance(leaf, Tensor))
        if not all(id(leaf) in self.recorder.nodes for leaf in tensor_results):
            return None
        tree = mapped(stand_in, result)
        if not inside.issuperset(outputs):
            return None
        # A later layer gets new tensors for its results, so those must share no memory.
        made = list(map(value, outputs))
        others = (t for t in foreign if isinstance(t, Tensor))
        memory = list(map(torch_private.storage_id, made))
        if len(set(memory)) < len(made) or set(memory) & set(map(torch_private.storage_id, others)):
            return None
        if not all(
            isinstance(leaf, (_Output, *_SPELLED)) or leaf is self.cache for leaf in leaves(tree)
        ):
            return None
        graph.output([copies[each] for each in outputs])
        return Template(graph, [copies[each] for each in outputs], tree, visit, path)

    def _add_call(self, instance: Instance, tensors: list[Tensor], outputs: list[Tensor]) -> object:
        node = self.recorder.graph.call_function(
            call_layer, tuple(map(self.recorder.node_of, tensors))
        )
        self.recorder.bind(outputs, node)
        node.meta[INSTANCE] = instance

        def tensor(leaf: object) -> object:
            if not isinstance(leaf, _Output):
                return leaf
            return (tensors if leaf.is_argument else outputs)[leaf.place]

        return mapped(tensor, instance.template.result)


_SPELLED = type(None), bool, int, float, str, torch.SymInt, torch.dtype, torch.device


def _collected() -> list[int]:
    """Counts the outputs, such as attention weights, that transformers' hooks have put aside."""
    return [len(each) for each in (output_capturing._active_collector.get() or {}).values()]


def _like(node: Node) -> Tensor:
    example = value(node)
    return example.new_empty_strided(example.shape, example.stride())


def _after(start: Node) -> Iterator[Node]:
    node = start.next
    while node.op != "root":
        yield node
        node = node.next
