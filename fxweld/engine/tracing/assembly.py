"""Runs the passes on a trace's graphs, and joins them into the steps of one program."""

import dataclasses
import operator
import re
from collections.abc import Mapping

from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Target

from fxweld import pipeline, sites
from fxweld.engine.program import Name, Size, Source, Step, leaves, mapped
from fxweld.engine.tracing import torch_private
from fxweld.engine.tracing.layers import INSTANCE, Instance
from fxweld.engine.tracing.recorder import SOURCE
from fxweld.engine.tracing.symbols import Symbols
from fxweld.fx_passes import prepacked
from fxweld.graph import conditions
from fxweld.graph.calls import (
    is_tensor,
    is_view,
    may_be_view,
    may_write,
    preserves_values,
    read,
    value,
)
from fxweld.graph.conditions import Settings
from fxweld.measuring import judge
from fxweld.ops import matmul
from fxweld.report import Site

# A call that draws random numbers advances the generator, even if nothing reads its result.
_RANDOM = re.compile("rand|dropout|bernoulli|multinomial|normal|poisson|gumbel|rrelu")


class Assembly:
    def __init__(self, graph: Graph, symbols: Symbols, settings: Settings, is_step: bool) -> None:
        self.inputs: dict[Source, Name] = {}
        self.steps: list[Step] = []
        self.sites: list[Site] = []
        self.layer_count = 0
        self._symbols = symbols
        # native.py does the job of this pass, for sizes that are symbolic here.
        self._settings = settings._replace(
            disable=(*settings.disable, "sequence"), runs_eagerly=True
        )
        inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
        is_captured = is_step and "sequence" not in settings.disable
        # What the passes leave runs as torch's own ops, so those are what a site must beat.
        compiler = judge.Compiler("eager", is_captured, needs_attention=is_captured)
        self._judge = judge.for_graph(self._settings, {value(n).device for n in inputs}, compiler)
        self._rewritten: dict[Graph, tuple[GraphModule, list[Site]]] = {}
        self._traits: dict[Node, tuple[bool, ...]] = {}
        module, own = self._rewrite(graph)
        self.outputs = self._inline(module, [], None)
        self.sites += own
        self.graph_count = len(self._rewritten)
        self._prune()

    def _rewrite(self, graph: Graph) -> tuple[GraphModule, list[Site]]:
        if graph not in self._rewritten:
            with self._symbols.in_operation():
                module, outcomes = pipeline.rewrite(
                    GraphModule(nn.Module(), graph), self._settings, self._judge
                )
                self._rewritten[graph] = module, sites.report_of(module, outcomes).sites
        return self._rewritten[graph]

    def _inline(self, module: GraphModule, arguments: list[object], layer: Instance | None) -> list:
        names: dict[Node, object] = {}

        def named(leaf: object) -> object:
            if isinstance(leaf, torch_private.Number):
                return self._symbols.size(leaf)
            return names[leaf] if isinstance(leaf, Node) else leaf

        placeholders = module.graph.find_nodes(op="placeholder")
        sources = {node: node.meta[SOURCE] for node in placeholders if SOURCE in node.meta}
        for position, node in prepacked.added_inputs(module):
            sources[node] = sources[placeholders[position]]._replace(kind="packed")
        for node in module.graph.nodes:
            if node.op == "placeholder":
                if node.users:
                    names[node] = self._input(sources[node], arguments, layer)
                continue
            args, kwargs = mapped(named, (node.args, node.kwargs))
            if node.op == "output":
                return args[0]
            if isinstance(value(node), torch_private.Number):
                names[node] = named(value(node))
            elif node.target is operator.getitem and isinstance(args[0], list):
                names[node] = args[0][args[1]]
            elif instance := node.meta.get(INSTANCE):
                names[node] = self._inline_layer(instance, list(args))
            else:
                names[node] = self._add(node, args, kwargs)
        raise AssertionError("a graph ends with its output")

    def _inline_layer(self, instance: Instance, arguments: list[object]) -> list:
        module, own = self._rewrite(instance.template.graph)
        self.layer_count += 1
        for site in own:
            path = instance.path + site.module.removeprefix(instance.template.path)
            self.sites.append(dataclasses.replace(site, module=path))
        return self._inline(module, arguments, instance)

    def _input(
        self, source: Source | Size, arguments: list[object], layer: Instance | None
    ) -> object:
        if isinstance(source, Size):
            return source
        if layer and source.kind == "argument":
            return arguments[source.place]
        if layer and source.kind != "slots":
            index = layer.state[source.place] if source.is_constant else layer.place
            source = source._replace(place=index)
        return self.inputs.setdefault(source, Name(f"{source.kind}{len(self.inputs)}"))

    def _add(self, node: Node, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Name:
        if node not in self._traits:
            is_ours = read(node).name.startswith("fxweld::") and not read(node).in_place
            must_run = may_write(node) or value(node) is None or _RANDOM.search(read(node).name)
            grows = self._symbols.depends_on_a_length(value(node))
            aliases = (
                conditions.shares_memory(node, e) for e in node.all_input_nodes if is_tensor(e)
            )
            may_alias = not is_tensor(node) or may_be_view(node) or any(aliases)
            may_alias = (may_alias or preserves_values(read(node))) and not is_ours
            self._traits[node] = bool(must_run) and not is_ours, is_view(node), grows, may_alias
        traits, plain = self._traits[node], matmul.OPS.get(node.target)
        if plain in matmul.FUSED and not kwargs and not value(node).requires_grad:
            # A native step launches only the fused forms.
            fused = matmul.FUSED[plain]
            results = self._step(fused.op, fused.flatten(plain.read(*args)), {}, *traits)
            return self._step(operator.getitem, (results, 0), {}, False, True, traits[2])
        return self._step(node.target, args, kwargs, *traits)

    def _step(
        self, target: Target, args: tuple[object, ...], kwargs: Mapping[str, object], *traits: bool
    ) -> Name:
        self.steps.append(Step(Name(f"v{len(self.steps)}"), target, args, kwargs, *traits))
        return self.steps[-1].name

    def _prune(self) -> None:
        needed, kept = set(leaves(self.outputs)), []
        for step in reversed(self.steps):
            if step.writes or step.name in needed:
                kept.append(step)
                needed.update(step.reads)
        self.steps = kept[::-1]
        self.inputs = {source: name for source, name in self.inputs.items() if name in needed}
