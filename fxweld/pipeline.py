"""The rewrites, in the order in which they run."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.fx_passes import (
    add_lora,
    attention,
    custom,
    epilogue,
    experts,
    gated_mlp,
    invariance,
    linear,
    linear_cross_entropy,
    lora,
    norm,
    pointwise,
    quant_linear,
    rotary,
    routing,
    shards,
    siblings,
    standalone_norm,
    unfused,
)
from fxweld.fx_passes.recurrent import causal_conv, gated_delta, selective_update
from fxweld.graph import autocast, editing, effects, grad_mode
from fxweld.graph.calls import reshapes_in_place, value
from fxweld.graph.conditions import Candidate, Declined, Settings, require
from fxweld.graph.regions import Provenance, Region, Verdict
from fxweld.lowerings import sequence

# A pass yields candidates, each of which is rewritten or declined before the next is asked for.
Pass = Callable[[GraphModule, Settings], Iterator[Candidate]]
# Users' own passes are added to these.
_FIRST: dict[str, Pass] = {"local_shards": shards.candidates}
_PATTERNS: dict[str, Pass] = {
    "attention": attention.candidates,
    "quant_linear": quant_linear.candidates,
    "experts": experts.candidates,
    "narrow_lora": lora.narrowing,
    "gated_mlp": gated_mlp.candidates,
    "lora": lora.candidates,
    "add_lora": add_lora.candidates,
    "linear_cross_entropy": linear_cross_entropy.candidates,
    "linear": functools.partial(linear.candidates, "linear"),
    "large_linear": functools.partial(linear.candidates, "large_linear"),
}
# These fuse more work into the ops above, or merge them. Those ops' sites stay in the report.
_LATER_FUSIONS: dict[str, Pass] = {
    "siblings": siblings.candidates,
    "norm": norm.candidates,
    "epilogue": epilogue.candidates,
    "rotary": rotary.candidates,
    "causal_conv": causal_conv.candidates,
    "gated_delta": gated_delta.candidates,
    "selective_update": selective_update.candidates,
    "routing": routing.candidates,
    "standalone_norm": standalone_norm.candidates,
    "pointwise": pointwise.candidates,
    "batch_invariant": invariance.candidates,
    "sequence": sequence.candidates,
}
PASSES = ChainMap(_LATER_FUSIONS, _PATTERNS, _FIRST)

# Higher-order ops that just call their child graphs. Others batch them or inline them in a kernel.
_PLAIN_CALLERS = ("tag_activation_checkpoint", "wrap", "invoke_subgraph", "cond", "while_loop")
_DEFAULTS = Settings()
# Times a fused op against the nodes that it stands for.
Judge = Callable[[Region], Verdict | None]


class Fusion(NamedTuple):
    """A call of an op, as its pass left it. A later pass may fuse it into another op."""

    op: object
    examples: Sequence[Any]  # its arguments, with a fake tensor for each node
    note: str | None


class Outcome(NamedTuple):
    kind: str
    anchor: Node  # says where the candidate stood
    fusion: Fusion | None
    reason: str | None
    verdict: Verdict | None = None  # if it was measured


def register_pass(kind: str) -> Callable[[custom.Rewrite], custom.Rewrite]:
    """Adds a rewrite to every `Backend` and to `explain`, under this kind.

    It is called with each node that makes a tensor, and returns None to pass it over. Otherwise it
    returns a node that it added to `node.graph`, or raises `DeclinedError` with its reason.
    """
    if not isinstance(kind, str) or not kind:
        raise TypeError('register_pass takes the name of a kind: @register_pass("my_kind").')

    def register(rewrite: custom.Rewrite) -> custom.Rewrite:
        if kind in PASSES:
            raise ValueError(f"There is already a pass of the kind {kind!r}.")
        _FIRST[kind] = functools.partial(custom.candidates, rewrite)
        return rewrite

    return register


def registered_passes() -> list[tuple[str, Pass]]:
    """The passes that users have added."""
    return [(kind, find) for kind, find in _FIRST.items() if find is not shards.candidates]


def rewrite(
    module: GraphModule, settings: Settings = _DEFAULTS, judge: Judge | None = None
) -> tuple[GraphModule, list[Outcome]]:
    """A rewritten copy of Dynamo's graph, and what became of each candidate."""
    module = torch_private.copy_graph(module)
    obstacle = "it runs under forward-mode AD" if torch_private.in_forward_ad() else None
    for modes in (autocast, grad_mode):
        modes.mark(module, None)
    return module, list(_rewrite(module, settings, obstacle, judge))


def _run(
    passes: dict[str, Pass],
    module: GraphModule,
    settings: Settings,
    obstacle: str | None,
    verdicts: Mapping[Node, Verdict],
) -> Iterator[tuple[Node | None, Outcome]]:
    for kind, find in passes.items():
        for candidate in find(module, settings) if kind not in settings.disable else ():
            verdict = verdicts.get(candidate.anchor)
            if verdict and not verdict.keeps_ours:
                yield None, Outcome(kind, candidate.anchor, None, verdict.text, verdict)
                continue
            try:
                require(obstacle is None, str(obstacle))
                node = candidate.rewrite()
            except Declined as declined:
                yield None, Outcome(kind, candidate.anchor, None, str(declined))
            else:
                examples = torch.fx.node.map_arg(node.args, value)
                fusion = Fusion(node.target, examples, node.meta.get(editing.NOTE))
                yield node, Outcome(kind, candidate.anchor, fusion, None, verdict)
        effects.forget(module)


def _later_fusions(module: GraphModule, obstacle: str | None) -> dict[str, Pass]:
    """After a reshape in place, recorded shapes are not those that the nodes before it saw."""
    if obstacle or any(map(reshapes_in_place, module.graph.nodes)):
        return {"batch_invariant": invariance.candidates}
    return _LATER_FUSIONS


def _verdicts(module: GraphModule, settings: Settings, judge: Judge) -> dict[Node, Verdict]:
    """Rewrites a copy to the end, since an op is worth what it is with all that it takes in."""
    copy = torch_private.copy_graph(module)
    provenance = Provenance(module, copy)
    passes = _PATTERNS | _later_fusions(copy, None)
    passes.pop("sequence", None)
    for node, outcome in _run(passes, copy, settings, None, {}):
        if node:
            provenance.note(node, outcome.anchor)
    judged = ((region, judge(region)) for region in provenance.regions())
    return {node: verdict for region, verdict in judged if verdict for node in region.nodes}


def _rewrite(
    module: GraphModule, settings: Settings, obstacle: str | None, judge: Judge | None
) -> Iterator[Outcome]:
    if any(_name(node).endswith("_make_dual") for node in module.graph.nodes):
        obstacle = "it runs under forward-mode AD"
    yield from (outcome for _, outcome in _run(_FIRST, module, settings, obstacle, {}))
    verdicts = _verdicts(module, settings, judge) if judge and not obstacle else {}
    found = list(_run(_PATTERNS, module, settings, obstacle, verdicts))
    declined = {outcome.anchor for node, outcome in found if node is None}
    left = list(unfused.reasons(module, settings, declined))
    # A projection that was fused into an MLP is reported as that MLP.
    alive = {None, *module.graph.nodes}
    yield from (outcome for node, outcome in found if node in alive)
    later = _later_fusions(module, obstacle)
    yield from (outcome for _, outcome in _run(later, module, settings, obstacle, verdicts))
    yield from (Outcome(unfused.KIND, node, None, reason) for node, reason in left)
    module.graph.lint()
    module.recompile()

    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            holders = module.graph.find_nodes(op="get_attr", target=name)
            users = [user for holder in holders for user in holder.users]
            for modes in (autocast, grad_mode):
                modes.mark(child, next(iter(users), None))
            callers = map(_name, users)
            unusual = (f"it is inside `{c}`" for c in callers if c not in _PLAIN_CALLERS)
            nested = settings._replace(is_nested=True)
            yield from _rewrite(child, nested, obstacle or next(unusual, None), judge)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")
