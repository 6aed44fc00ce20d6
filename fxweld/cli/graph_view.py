"""What the page shows of one graph: a layer before and after, and where its weights go."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import GraphModule, Node, map_arg

from fxweld import pipeline, sites, torch_private
from fxweld.graph.calls import is_tensor, read, value
from fxweld.graph.conditions import Settings

_LAYER = re.compile(r"(.*?\.)?\d+(?=\.|$)")
_WEIGHT = re.compile(r"\._(?:parameters|buffers)\[")
_LOOKUPS = "embedding", "index_select"


class Line(NamedTuple):
    text: str
    is_ours: bool


class GraphView(NamedTuple):
    layer: str  # "" if the graph has no numbered modules, and is shown whole
    before: list[Line]
    after: list[Line]
    weight_bytes: int
    our_bytes: int

    @classmethod
    def of(cls, module: GraphModule) -> "GraphView":
        # A sequence would hide the ops inside it.
        rewritten, _ = pipeline.rewrite(module, Settings(disable=("sequence",)))
        layer = next(filter(None, map(_layer_of, module.graph.nodes)), "")
        total = ours = 0
        for weight in rewritten.graph.find_nodes(op="placeholder"):
            names = [read(reader).name for reader in _readers(weight)]
            is_matrix = is_tensor(weight) and value(weight).dim() > 1
            is_read_whole = any(name not in _LOOKUPS for name in names)
            if is_matrix and is_read_whole and _WEIGHT.search(torch_private.input_source(weight)):
                total += value(weight).nbytes
                ours += value(weight).nbytes * any(name.startswith("fxweld::") for name in names)
        return cls(layer, _listing(module, layer), _listing(rewritten, layer), total, ours)


def _layer_of(node: Node) -> str:
    found = _LAYER.match(sites.module_path(node)) if node.op != "placeholder" else None
    return found[0] if found else ""


def _readers(node: Node) -> Iterator[Node]:
    """Yields the nodes that read this one, looking through views and casts."""
    for user in node.users:
        name = read(user).name
        passes_on = name in ("t", "T", "mT", "transpose", "chunk", "getitem", "view", "to")
        yield from _readers(user) if passes_on else [user]


def _listing(module: GraphModule, layer: str) -> list[Line]:
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    own = [node for node in calls if _layer_of(node) == layer]
    return [_line(node, layer) for node in calls if own and own[0] <= node <= own[-1]]


class _Name(str):
    def __repr__(self) -> str:
        return self


def _line(node: Node, layer: str) -> Line:
    def spelled(arg: Node) -> _Name:
        source = sites.dotted(torch_private.input_source(arg))
        return _Name(source.removeprefix(f"{layer}.") or arg.name)

    args, kwargs = map_arg((node.args, node.kwargs), spelled)
    name = read(node).name or getattr(node.target, "__name__", str(node.target))
    is_ours = name.startswith("fxweld::")
    # Our ops have many settings, most of them at their defaults, so only names are shown.
    shown = [repr(arg) for arg in args if not is_ours or isinstance(arg, str)]
    shown += (f"{key}={arg!r}" for key, arg in kwargs.items())
    text = f"{node.name} = {name.replace('::', '.')}({', '.join(shown)})"
    return Line(text.replace("slice(None, None, None)", ":"), is_ours)
