"""The backend: copy the graph, run the passes, hand it to the inner compiler."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxweld import cache, lowerings, pipeline, sites, torch_private
from fxweld.errors import DeclinedError
from fxweld.fx_passes import prepacked, unfused
from fxweld.graph.calls import value
from fxweld.graph.conditions import Settings
from fxweld.kernels import cpu
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.measuring import judge
from fxweld.report import Report, grouped
from fxweld.weights import packed_copies

log = logging.getLogger(__name__)

INNER_COMPILERS = ("inductor", "aot_eager", "eager")
# `strict` does not raise for these. A later kind must not fail a model that passed without it.
_LENIENT = (
    *(unfused.KIND, "standalone_norm", "pointwise", "routing", "narrow_lora", "lora"),
    *(sites.CHECKPOINT, "add_lora", "causal_conv", "gated_delta", "selective_update"),
)


class Backend:
    """A `torch.compile` backend; `backend="fxweld"` is `Backend()`.

    Args:
        inner: what compiles the rewritten graph: "inductor", "aot_eager", "eager", or any
            other `torch.compile` backend as a callable.
        strict: raise, with the report's reason, where a candidate was declined. A site of the
            kind `matmul` never was a candidate.
        disable: kinds not to rewrite, such as `("gated_mlp",)`.
        recompute: in training, compute an MLP's pre-activations again instead of saving them.
        batch_invariant: up to 32 rows, a row's projections and MLPs do not depend on the others.
        measure: on a GPU, keep a rewrite only where it is measured to beat the original.

    `reports` holds a report for each graph that this backend compiled.
    """

    measure = True  # for a backend that an earlier release pickled

    def __init__(
        self,
        inner: str | Callable[..., object] = "inductor",
        strict: bool = False,
        disable: Iterable[str] = (),
        *,
        recompute: bool = True,
        batch_invariant: bool = False,
        measure: bool = True,
    ) -> None:
        if inner not in INNER_COMPILERS and not callable(inner):
            names = ", ".join(INNER_COMPILERS)
            raise ValueError(f"inner must be one of {names}, or a callable, not {inner!r}.")
        self.inner = inner
        self.strict = strict
        self.recompute = recompute
        self.batch_invariant = batch_invariant
        self.measure = measure
        self.disable = (disable,) if isinstance(disable, str) else tuple(disable)
        for kind in self.disable:
            if kind not in pipeline.PASSES:
                kinds = ", ".join(pipeline.PASSES)
                raise ValueError(f"Unknown kind {kind!r} in disable: the kinds are {kinds}.")
        self.reports: list[Report] = []
        self.__name__ = "fxweld"

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[object],
        *,
        mode: str | None = None,
        options: dict[str, object] | None = None,
    ) -> Callable[..., Any]:
        devices = {each.device for each in example_inputs if isinstance(each, torch.Tensor)}
        own = judge.for_graph(self.settings, devices, self._compiler(mode, options))
        module, outcomes = pipeline.rewrite(module, self.settings, own)
        report = sites.report_of(module, outcomes, self.disable)
        added = prepacked.added_inputs(module)
        inputs = [*example_inputs, *(torch_private.as_example_input(value(n)) for _, n in added)]
        with cpu.loading({part for each in outcomes if (part := _cpu_kernels_of(each))}):
            compiled = self._compile(module, inputs, mode, options)
        # The report is kept only now, because Dynamo may abandon a graph and trace a better one.
        self._add_lost_checkpoints(report)
        self.reports.append(report)
        log.info("compiled a graph:\n%s", report)
        self.require_fused(report)
        return packed_copies.supplying(compiled, [position for position, _ in added])

    def _add_lost_checkpoints(self, report: Report) -> None:
        """It warns too, since a trainer's user holds no backend whose reports they could read."""
        for site in sites.lost_checkpoints(sites.breaks_of_running_calls()):
            if not any(site in earlier.sites for earlier in self.reports):
                report.sites.append(site)
                warnings.warn(f"fxweld leaves layers unfused, because {site.reason}.", stacklevel=1)

    @property
    def settings(self) -> Settings:
        return Settings(self.disable, self.recompute, self.batch_invariant, self.measure)

    def require_fused(self, report: Report) -> None:
        """Raises if this backend is strict and the report has a declined candidate."""
        sites = [site for site in report.sites if self.strict and not site.left_to_stock]
        if declined := [site for site in sites if not site.fused and site.kind not in _LENIENT]:
            raise DeclinedError("\n".join(grouped(declined)))

    def _compiler(self, mode: str | None, options: dict[str, object] | None) -> judge.Compiler:
        """What a site is timed under. Any compiler but Inductor is taken to run it eagerly."""
        if self.inner != "inductor":
            return judge.Compiler("eager", is_captured=False)
        # The clock captures a graph of its own.
        own = {**(options or {}), "triton.cudagraphs": False, "fx_graph_cache": False}
        compile_site = functools.partial(self._compile, mode=mode, options=own)
        name = repr(("inductor", mode, options))
        return judge.Compiler(name, torch_private.inductor_captures(mode, options), compile_site)

    def _compile(
        self,
        module: GraphModule,
        inputs: Sequence[object],
        mode: str | None,
        options: dict[str, object] | None,
    ) -> Callable[..., Any]:
        if self.inner != "inductor":
            return torch_private.compile_with_dynamo_backend(self.inner, module, inputs)
        lowerings.register_with_inductor()
        devices = {each.device for each in inputs if isinstance(each, torch.Tensor)}
        found = filter(None, map(targets.target_of, devices))
        gpus = sorted(repr((target, sorted(tiles.table(target).items()))) for target in found)
        machine = cpu.instruction_set(), torch.get_num_threads(), gpus
        version = f"{cache.source_digest()} {machine}"
        return torch_private.compile_with_inductor(module, inputs, mode, options, version)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this, so that recorded CUDA graphs are dropped too."""
        torch_private.reset_cuda_graphs()

    def __deepcopy__(self, memo: dict[int, object]) -> "Backend":
        # transformers copies its CompileConfig, and the user's backend must still get the reports.
        return self

    def __repr__(self) -> str:
        names = "inner", "strict", "disable", "recompute", "batch_invariant", "measure"
        return f"Backend({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def _cpu_kernels_of(outcome: pipeline.Outcome) -> str | None:
    """The part of the C++ kernels that its op needs."""
    fusion = outcome.fusion
    lowering = fusion and lowerings.LOWERINGS.get(fusion.op)
    if not fusion or not lowering or targets.target_of(fusion.examples[0].device):
        return None
    return cpu.part_of(lowering.op.name())


default_backend = Backend()
