"""Decides whether a site keeps our op: only if that builds, agrees with the original, and wins."""

import contextlib
import functools
import hashlib
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from fxweld import errors, pipeline, torch_private
from fxweld.formats.layouts import layout_for
from fxweld.fx_passes import prepacked
from fxweld.graph import autocast, regions
from fxweld.graph.calls import is_tensor, read, value
from fxweld.graph.conditions import Settings
from fxweld.graph.regions import Region, Verdict
from fxweld.kernels import cpu
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.lowerings import matmul
from fxweld.measuring import tile_search, timing, verdicts
from fxweld.measuring import torch_private as private
from fxweld.measuring.examples import Examples, Probe
from fxweld.measuring.verdicts import UnmeasuredError
from fxweld.ops import attention
from fxweld.ops.matmul import OPS
from fxweld.shapes import SMALL_M, row_count
from fxweld.torch_private import known

MARGIN = 1.03
# The passes have proven the rewrite. This only has to tell a broken kernel from rounding.
_MOST_ERROR = 0.03
_ROUNDS = 15
# Building tiles is most of the cost, so a graph starts no search after so many seconds of them.
_SECONDS_FOR_TILES = 10

Forward = Callable[..., Sequence[Tensor]]


class Compiler(NamedTuple):
    """How the graph will run."""

    name: str  # stands for it in a verdict's key
    is_captured: bool
    compile: Callable[[GraphModule, Sequence[object]], Forward] | None = (
        None  # None runs it eagerly
    )
    needs_attention: bool = False  # its capture depends on our attention


def applies_to(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


def for_graph(
    settings: Settings, devices: Iterable[torch.device], compiler: Compiler
) -> "Judge | None":
    return Judge(settings, compiler) if settings.measure and any(map(applies_to, devices)) else None


class Judge:
    """Serves one graph."""

    def __init__(self, settings: Settings, compiler: Compiler) -> None:
        self._settings, self._compiler = settings, compiler
        self._verdicts: dict[object, Verdict | None] = {}
        self._tile_seconds = 0.0
        self._failed_tiles: list[str] = []

    def __call__(self, region: Region) -> Verdict | None:
        """Returns None for a site that is not put to the test."""
        device = value(region.op.all_input_nodes[0]).device
        if not applies_to(device) or self._is_exempt(region):
            return None
        stock = regions.extract(region.nodes)
        is_autocast = autocast.is_on(min(region.nodes), device)
        inputs = [value(node) for node in stock.graph.find_nodes(op="placeholder")]
        traits = [
            (t.shape, t.stride(), t.dtype, t.device) if isinstance(t, Tensor) else t for t in inputs
        ]
        dtype = next(value(n).dtype for n in region.op.all_input_nodes if is_tensor(n))
        if (
            alike := repr((stock.code, traits, is_autocast, region.op.target))
        ) not in self._verdicts:
            with (
                torch.no_grad(),
                torch.autocast(device.type, dtype if is_autocast else None, is_autocast),
            ):
                self._verdicts[alike] = self._judge(stock, device, is_autocast)
        return self._verdicts[alike]

    def _is_exempt(self, region: Region) -> bool:
        """With gradients, and in a prompt's attention by hand, our op is there to save memory."""
        if any(is_tensor(node) and value(node).requires_grad for node in region.nodes):
            return True
        name = read(region.op).name
        if name == "fxweld::attention":
            is_decode = known(
                value(region.op.all_input_nodes[0]).shape[2] <= attention.DECODE_TOKENS
            )
            is_sdpa = any("scaled_dot_product" in read(node).name for node in region.nodes)
            return self._compiler.needs_attention or not (is_decode or is_sdpa)
        is_invariant = self._settings.batch_invariant and region.op.target in OPS
        return is_invariant or name == "fxweld::linear_cross_entropy"

    def _judge(self, stock: GraphModule, device: torch.device, is_autocast: bool) -> Verdict:
        ours, outcomes = pipeline.rewrite(stock, self._settings._replace(is_one_site=True))
        if not any(outcome.fusion for outcome in outcomes):
            return Verdict(
                False, "it could not be measured: it fuses only amid the rest of the graph"
            )
        examples, target = Examples(stock, ours), targets.target_of(device)
        specs = [spec._replace(device=None) for spec in examples.specs]
        precision = torch.backends.cuda.matmul.fp32_precision
        whole = stock.code, ours.code, specs, self._compiler[:2], is_autocast, precision
        card = (target.card or target.name) if target else cpu.instruction_set()

        def measure() -> Verdict:
            gpus = [device] * (device.type == "cuda")
            with private.on_real_tensors(), torch.random.fork_rng(gpus):
                return self._measure(stock, ours, examples, device)

        verdict = verdicts.find(
            card, hashlib.sha256(repr(whole).encode()).hexdigest()[:32], measure
        )
        if verdict.is_fault:
            warnings.warn(f"fxweld has a fault on this machine: {verdict.text}", stacklevel=2)
        return verdict

    def _measure(
        self, stock: GraphModule, ours: GraphModule, examples: Examples, device: torch.device
    ) -> Verdict:
        times: dict[str, dict[str, float]] = {}
        probes, self._failed_tiles = _valid(stock, examples), []
        with _failure_of_the_original():
            compiled = {"stock": self._compiled(stock, examples, [])}
        try:
            for probe in probes:
                self._search_tiles(ours, _with_packed(ours, examples.at(probe)), device)
            compiled["ours"] = self._compiled(ours, examples, prepacked.added_inputs(ours))
            for probe in probes:
                inputs = examples.at(probe)
                expected = _results(stock.forward, inputs, examples)
                own = functools.partial(_called, compiled["ours"], ours, probe)
                if not _agree(_results(own, inputs, examples), expected):
                    at = f" at {probe.label}" * bool(probe.label)
                    return Verdict(False, f"our kernel disagrees with the original{at}", True)
                given = {"stock": inputs, "ours": _with_packed(ours, inputs)}
                peers = {n: _work(f, probe, given[n], examples) for n, f in compiled.items()}
                with _failure_of_the_original():
                    peers["stock"]()
                    if self._compiler.is_captured and not timing.can_be_captured(
                        peers["stock"], device
                    ):
                        return Verdict(
                            True, "the original waits for the device, so it cannot be captured"
                        )
                times[probe.label] = timing.interleaved(
                    peers, _ROUNDS, device, self._compiler.is_captured
                )
        except torch.OutOfMemoryError as error:
            raise UnmeasuredError(errors.summary(error)) from error
        except UnmeasuredError:
            raise
        except Exception as error:  # noqa: BLE001 (it is reported, and raised under `strict`)
            return Verdict(
                False, f"our kernel does not build or run: {errors.summary(error)}", True
            )
        if self._failed_tiles:
            warnings.warn(
                f"fxweld left out a tile that does not build: {self._failed_tiles[0]}", stacklevel=2
            )
        return _verdict(times)

    def _compiled(
        self, module: GraphModule, examples: Examples, added: list[tuple[int, Node]]
    ) -> Forward:
        """It takes the symbols' values first, since Inductor cannot solve a size for one."""
        module = torch_private.copy_graph(module)
        with module.graph.inserting_before(next(iter(module.graph.nodes))):
            for name in examples.hints:
                module.graph.placeholder(name)
        for node in module.graph.nodes:
            node.meta = {}
        module.recompile()
        if self._compiler.compile is None:
            return module.forward
        with private.new_symbols(examples.hints) as (symbols, faking):
            with faking:
                inputs = examples.empty(symbols)
                inputs += [
                    torch.empty(value(n).shape, dtype=value(n).dtype, device=value(n).device)
                    for _, n in added
                ]
            return self._compiler.compile(module, [*symbols.values(), *inputs])

    def _search_tiles(self, ours: GraphModule, inputs: list[object], device: torch.device) -> None:
        if (target := targets.target_of(device)) is None:
            return
        run = Interpreter(ours, garbage_collect_values=False)
        calls = [node for node in ours.graph.nodes if node.target in OPS]
        if calls:
            run.run(*inputs)
        for node in calls:
            m = OPS[node.target].read(*run.fetch_args_kwargs_from_env(node)[0])
            if not 0 < (rows := row_count(m.x)) <= SMALL_M:
                continue
            residual = m.epilogue.residual
            epilogue = m.epilogue._replace(
                residual=None if residual is None else residual.reshape(rows, -1)
            )
            m = m._replace(x=m.x.reshape(rows, -1), epilogue=epilogue)
            hidden = m.x.new_ones(rows, m.in_features[-1]) if m.gating else None
            for gemv in matmul.gemvs(m, hidden):
                shape, start = tile_search.shape_of(target, gemv), time.monotonic()
                if shape.key not in tiles.table(target) and self._tile_seconds < _SECONDS_FOR_TILES:
                    measure = functools.partial(timing.interleaved, rounds=_ROUNDS, device=device)
                    # Without a cache folder, which has been reported, the untuned tile serves.
                    with contextlib.suppress(OSError):
                        tile_search.search(
                            target, gemv, tiles.likely(target, shape), measure, self._note_tile
                        )
                    self._tile_seconds += time.monotonic() - start

    def _note_tile(self, tile: tiles.Tile, error: Exception) -> None:
        self._failed_tiles.append(f"{tile}: {errors.summary(error)}")


@contextlib.contextmanager
def _failure_of_the_original() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UnmeasuredError(errors.summary(error)) from error


def _valid(stock: GraphModule, examples: Examples) -> list[Probe]:
    """Drops the sizes that the graph never meets. At those it fails, or a slice is cut short."""

    def fits(probe: Probe) -> bool:
        run = Interpreter(stock, garbage_collect_values=False)
        try:
            run.run(*examples.at(probe))
        except torch.OutOfMemoryError as error:
            raise UnmeasuredError(errors.summary(error)) from error
        except (RuntimeError, IndexError):
            return False
        tensors = ((node, real) for node, real in run.env.items() if isinstance(real, Tensor))
        return all(list(real.shape) == examples.shape_of(node, probe) for node, real in tensors)

    valid = list(filter(fits, examples.probes())) or list(filter(fits, [Probe("", examples.hints)]))
    if not valid:
        raise UnmeasuredError("the original fails on made-up inputs")
    return valid


def _with_packed(ours: GraphModule, inputs: list[object]) -> list[object]:
    weights = (cast(Tensor, inputs[place]) for place, _ in prepacked.added_inputs(ours))
    return [*inputs, *(layout_for(weight).pack(weight) for weight in weights)]


def _called(forward: Forward, ours: GraphModule, probe: Probe, *inputs: object) -> Sequence[Tensor]:
    return forward(*probe.symbols.values(), *_with_packed(ours, list(inputs)))


def _results(forward: Forward, inputs: list, examples: Examples) -> list[Tensor]:
    """The results, and what became of copies of the inputs that are written."""
    pairs = list(zip(inputs, examples.specs, strict=True))
    own = [each.clone() if spec.is_written else each for each, spec in pairs]
    return [*forward(*own), *(new for new, old in zip(own, inputs, strict=True) if new is not old)]


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    for own, other in zip(found, expected, strict=True):
        own, other = (each.float().where(other.isfinite(), 0) for each in (own, other))
        if not (own - other).norm() <= _MOST_ERROR * other.norm():
            return False
    return True


def _work(forward: Forward, probe: Probe, inputs: list, examples: Examples) -> timing.Work:
    """A cache's length is set back before each call, or it would outgrow the cache."""
    pairs = zip(inputs, examples.specs, strict=False)
    counters = [(t, t.clone()) for t, s in pairs if s.is_written and not t.is_floating_point()]

    def work() -> object:
        for counter, start in counters:
            counter.copy_(start)
        return forward(*probe.symbols.values(), *inputs)

    return work


def _verdict(times: dict[str, dict[str, float]]) -> Verdict:
    gain = statistics.geometric_mean(ms["stock"] / ms["ours"] for ms in times.values())
    parts = (
        f"{1e3 * ms['ours']:.1f} µs against {1e3 * ms['stock']:.1f}" + f" at {label}" * bool(label)
        for label, ms in times.items()
    )
    return Verdict(gain >= MARGIN, f"ours takes {', '.join(parts)}")
