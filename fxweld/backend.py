"""The backend: copy the graph, run the passes, hand it to the inner compiler."""

import functools
import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from fxweld import lowerings, pipeline, sites, torch_private
from fxweld.errors import DeclinedError
from fxweld.fx_passes import prepacked, unfused
from fxweld.graph.calls import value
from fxweld.graph.conditions import Settings
from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime import targets
from fxweld.report import Report, grouped
from fxweld.weights import packed_copies

log = logging.getLogger(__name__)

INNER_COMPILERS = ("inductor", "aot_eager", "eager")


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

    `reports` holds a report for each graph that this backend compiled.
    """

    def __init__(
        self,
        inner: str | Callable[..., object] = "inductor",
        strict: bool = False,
        disable: Iterable[str] = (),
        *,
        recompute: bool = True,
        batch_invariant: bool = False,
    ) -> None:
        if inner not in INNER_COMPILERS and not callable(inner):
            names = ", ".join(INNER_COMPILERS)
            raise ValueError(f"inner must be one of {names}, or a callable, not {inner!r}.")
        self.inner = inner
        self.strict = strict
        self.recompute = recompute
        self.batch_invariant = batch_invariant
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
        module, outcomes = pipeline.rewrite(module, self.settings)
        report = sites.report_of(module, outcomes, self.disable)
        added = prepacked.added_inputs(module)
        inputs = [*example_inputs, *(torch_private.as_example_input(value(n)) for _, n in added)]
        with cpu.loading({part for each in outcomes if (part := _cpu_kernels_of(each))}):
            compiled = self._compile(module, inputs, mode, options)
        # The report is kept only now, because Dynamo may abandon a graph and trace a better one.
        self.reports.append(report)
        log.info("compiled a graph:\n%s", report)
        self.require_fused(report)
        return packed_copies.supplying(compiled, [position for position, _ in added])

    @property
    def settings(self) -> Settings:
        return Settings(self.disable, self.recompute, self.batch_invariant)

    def require_fused(self, report: Report) -> None:
        """Raises if this backend is strict and the report has a declined candidate."""
        sites = report.sites if self.strict else ()
        if declined := [site for site in sites if not site.fused and site.kind != unfused.KIND]:
            raise DeclinedError("\n".join(grouped(declined)))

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
        gpus = sorted({str(targets.target_of(device)) for device in devices})
        machine = cpu.instruction_set(), torch.get_num_threads(), gpus
        version = f"{source_digest()} {machine}"
        return torch_private.compile_with_inductor(module, inputs, mode, options, version)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this, so that recorded CUDA graphs are dropped too."""
        torch_private.reset_cuda_graphs()

    def __deepcopy__(self, memo: dict[int, object]) -> "Backend":
        # transformers copies its CompileConfig, and the user's backend must still get the reports.
        return self

    def __repr__(self) -> str:
        names = "inner", "strict", "disable", "recompute", "batch_invariant"
        return f"Backend({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def _cpu_kernels_of(outcome: pipeline.Outcome) -> str | None:
    """The part of the C++ kernels that its op needs."""
    fusion = outcome.fusion
    lowering = fusion and lowerings.LOWERINGS.get(fusion.op)
    if not fusion or not lowering or targets.target_of(fusion.examples[0].device):
        return None
    return cpu.part_of(lowering.op.name())


@functools.cache
def source_digest() -> str:
    """A hash of our source, so that no graph is reused after a plan or a kernel changes."""
    digest, root = hashlib.sha256(), Path(__file__).parent
    for path in sorted(root.rglob("*")):
        is_tool = path.relative_to(root).parts[0] in ("bench", "cli", "proof")
        if path.suffix in (".py", ".h", ".cpp", ".json") and not is_tool:
            digest.update(path.read_bytes())
    return digest.hexdigest()


default_backend = Backend()
