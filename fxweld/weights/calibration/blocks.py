"""Rounds the layers of each block, as the unquantized model's forward leaves it.

A copy of the block is quantized a step at a time, and runs on what the quantized blocks before it
gave. So each layer is rounded for the inputs that it will really get.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.formats.quantized import concatenate, group_for
from fxweld.operands import Quantized
from fxweld.weights import experts, slots
from fxweld.weights.calibration import feedback
from fxweld.weights.calibration.feedback import Inputs
from fxweld.weights.calibration.kernels import OurKernels
from fxweld.weights.slots import Slot

_Module = TypeVar("_Module", bound=nn.Module)
# A few layers get an input this many times the usual size, at a token that attention sinks into.
# Every later token depends on it, and it drowns the other inputs, so such a layer gets 8 bits.
_MASSIVE = 30


class Form(NamedTuple):
    encoding: str
    group: int

    @staticmethod
    def wide(slot: Slot) -> "Form":
        return Form("uint8", group_for(slot.matrices.shape[2], 128))


class ReachedError(Exception):
    """Ends a forward at a module, and carries that module's arguments."""


def stop(module: nn.Module, args: Sequence[object]) -> NoReturn:
    raise ReachedError(*args)


def sharing_copy(model: _Module) -> tuple[_Module, dict[nn.Module, nn.Module]]:
    """Copies the modules, but not their tensors. Returns each module's copy too."""
    tensors = {id(each): each for each in (*model.parameters(), *model.buffers())}
    made = copy.deepcopy(model, tensors)
    return made, dict(zip(model.modules(), made.modules(), strict=True))


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the members of the outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else blocks_of(child)


class _Step(NamedTuple):
    """Modules that read one input, and that input in the unquantized model."""

    modules: list[nn.Module]
    read: object
    original: Tensor


class Calibrator:
    def __init__(self, forms: Mapping[Slot, Form], tick: Callable[[], object]) -> None:
        self.forms, self.tick = forms, tick
        self.rounded: dict[Slot, Quantized] = {}
        self._steps: list[_Step] = []
        # This holds what is in force while a block runs unquantized.
        self.watching = contextlib.ExitStack()
        # The last block's output in the unquantized model, and then in the quantized one.
        self._outputs: tuple[object, object] = None, None
        self._input: object = None

    def watch(self, block: nn.Module) -> None:
        # With bound methods as its hooks, a copy of the block would copy this object too.
        block.register_forward_pre_hook(lambda *args: self._enter(*args))
        block.register_forward_hook(lambda *args: self._leave(*args), with_kwargs=True)

    def _enter(self, block: nn.Module, args: Sequence[object]) -> None:
        first = next(iter(args), None)
        first = self._outputs[1] if first is self._outputs[0] else first
        self._input, self._steps = copy.deepcopy(first), []
        self.watching.enter_context(OurKernels())
        for module in block.modules():
            if any(s in self.forms and s not in self.rounded for s in slots.slots_of(module)):
                self.watching.enter_context(module.register_forward_pre_hook(self._note))

    def _note(self, module: nn.Module, args: Sequence[Tensor]) -> None:
        """Keeps the input of each module's first call. A table's ids tell nothing."""
        is_new = all(module not in step.modules for step in self._steps)
        if not (is_new and args and args[0].is_floating_point()):
            return
        last = self._steps[-1] if self._steps else None
        if (
            last
            and last.read is args[0]
            and not any(map(experts.is_experts, (module, *last.modules)))
        ):
            last.modules.append(module)
        else:
            self._steps.append(_Step([module], args[0], args[0].clone()))

    def _leave(
        self, block: nn.Module, args: Sequence[object], kwargs: dict[str, object], output: object
    ) -> None:
        self.watching.close()
        own, copies = sharing_copy(block)

        def run() -> object:
            first = [copy.deepcopy(self._input)][: len(args)]
            # The forward is called directly, so that the copy's hooks do not come back here.
            with OurKernels():
                return _first(own.forward(*first, *args[1:], **kwargs))

        while self._steps:
            step = self._steps.pop(0)
            # With experts that are layers of their own, the copy may route no token to this one.
            with copies[step.modules[0]].register_forward_pre_hook(stop):
                arguments = _arguments_at_stop(run) or (step.original,)
            made = self._round(step, *arguments)
            self.rounded |= made
            held = {
                Slot(copies[s.module], s.name): s.holding(w, s.parameter.dtype)
                for s, w in made.items()
            }
            slots.install(own, held, "int8" if step.original.is_cpu else None)
        self._outputs = _first(output), run()
        self.tick()

    def _round(self, step: _Step, x: Tensor, *routing: Tensor) -> dict[Slot, Quantized]:
        x, original = (each.reshape(-1, each.shape[-1]) for each in (x, step.original))
        own = [slot for module in step.modules for slot in slots.slots_of(module)]
        if own[0].is_stack:
            return dict(zip(own, self._round_experts(own[0], own[1], x, *routing[:1]), strict=True))
        # A layer that gets only some tokens may get others than it did unquantized.
        is_routed = isinstance(self._input, Tensor) and len(x) < self._input.shape[:-1].numel()
        inputs = Inputs.of(x, None if is_routed or x.shape != original.shape else original)
        sizes = original.norm(dim=1).float()
        is_massive = len(sizes) and sizes.max() > _MASSIVE * sizes.median()
        forms = {slot: Form.wide(slot) if is_massive else self.forms[slot] for slot in own}
        return {slot: feedback.quantize(slot.matrices[0], *forms[slot], inputs) for slot in own}

    def _round_experts(
        self, first: Slot, last: Slot, x: Tensor, chosen: Tensor | None = None
    ) -> list[Quantized]:
        """An expert gets few tokens, so their first layers are all rounded for every token."""
        matrices, biases = first.matrices, experts.bias_of(first.module, first.name)
        parts = []
        for expert, matrix in enumerate(last.matrices):
            routed = x if chosen is None else x[(chosen == expert).any(-1)]
            projected = F.linear(
                routed, matrices[expert], None if biases is None else biases[expert]
            )
            inputs = Inputs.of(experts.activate(first.module, projected))
            parts.append(feedback.quantize(matrix, *self.forms[last], inputs))
        stacked = feedback.quantize(matrices.flatten(0, 1), *self.forms[first], Inputs.of(x))
        return [stacked, concatenate(parts)]


def _arguments_at_stop(run: Callable[[], object]) -> tuple[Any, ...]:
    try:
        run()
    except ReachedError as reached:
        return reached.args
    return ()


def _first(output: object) -> object:
    return output[0] if isinstance(output, tuple | list) else output
