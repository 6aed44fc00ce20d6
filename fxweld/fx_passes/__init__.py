"""The rewrites, in the order in which they run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.fx_passes import (
    attention,
    autocast,
    gated_mlp,
    linear,
    linear_cross_entropy,
    quant_linear,
)
from fxweld.fx_passes.proof import Candidate, Declined, Settings, require

# A pass yields candidates, each of which is rewritten or declined before the next is asked for.
PASSES: dict[str, Callable[[GraphModule, Settings], Iterator[Candidate]]] = {
    "attention": attention.candidates,
    "quant_linear": quant_linear.candidates,
    "gated_mlp": gated_mlp.candidates,
    "linear_cross_entropy": linear_cross_entropy.candidates,
    "linear": linear.candidates,
}

# Higher-order ops that just call their child graphs. Others batch them or inline them in a kernel.
_PLAIN_CALLERS = ("tag_activation_checkpoint", "wrap", "invoke_subgraph", "cond", "while_loop")
_DEFAULTS = Settings()


class Outcome(NamedTuple):
    kind: str
    anchor: Node  # says where the candidate stood
    op: Node | None  # what it became
    reason: str | None


def rewrite(
    module: GraphModule, settings: Settings = _DEFAULTS
) -> tuple[GraphModule, list[Outcome]]:
    """A rewritten copy of Dynamo's graph, and what became of each candidate."""
    module = torch_private.copy_graph(module)
    obstacle = "it runs under forward-mode AD" if torch_private.in_forward_ad() else None
    autocast.mark(module, None)
    outcomes = list(_rewrite(module, settings, obstacle))
    # A later pass may have taken an earlier one's op into its own.
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    alive = {None, *(node for graph in graphs for node in graph.nodes)}
    return module, [outcome for outcome in outcomes if outcome.op in alive]


def _rewrite(module: GraphModule, settings: Settings, obstacle: str | None) -> Iterator[Outcome]:
    if any(_name(node).endswith("_make_dual") for node in module.graph.nodes):
        obstacle = "it runs under forward-mode AD"
    for kind, find in PASSES.items():
        for candidate in find(module, settings) if kind not in settings.disable else ():
            try:
                require(obstacle is None, str(obstacle))
                yield Outcome(kind, candidate.anchor, candidate.rewrite(), None)
            except Declined as declined:
                yield Outcome(kind, candidate.anchor, None, str(declined))
    module.graph.lint()
    module.recompile()

    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            holders = module.graph.find_nodes(op="get_attr", target=name)
            users = [user for holder in holders for user in holder.users]
            autocast.mark(child, next(iter(users), None))
            callers = map(_name, users)
            unusual = (f"it is inside `{c}`" for c in callers if c not in _PLAIN_CALLERS)
            yield from _rewrite(child, settings, obstacle or next(unusual, None))


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")
