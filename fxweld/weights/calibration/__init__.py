"""`quantize(calibrate=...)`: chooses each weight's format, and rounds it to suit its inputs.

All the work is done on a copy that shares the model's tensors, so a failure changes nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxweld.formats.quantized import concatenate
from fxweld.operands import Quantized
from fxweld.weights import owners
from fxweld.weights.calibration import blocks, feedback, text
from fxweld.weights.calibration.blocks import Form
from fxweld.weights.calibration.kernels import OurKernels
from fxweld.weights.slots import Slot

# A layer with less than this share of its block's weights gets 8 bits. Keys and values of grouped
# heads are such layers, and so is all attention beside experts. They cost little, and matter much.
_SMALL_SHARE = 0.04


def run(
    model: nn.Module, chosen: Sequence[Slot], batches: bool | Iterable[Tensor], seed: int
) -> dict[Slot, Quantized]:
    from rich.console import Console
    from rich.progress import Progress

    if (table := owners.vocabulary_layer(model, "input")) is None:
        raise TypeError(f"calibrate needs a transformers model, not {type(model).__name__}.")
    own: Any
    own, copies = blocks.sharing_copy(model)
    for module in own.eval().modules():
        # A compiled model's forward would not call the hooks.
        vars(module).pop("forward", None), vars(module).pop("generate", None)
    slots = {slot: Slot(copies[slot.module], slot.name) for slot in chosen}
    head, stack = owners.vocabulary_layer(own, "output"), list(blocks.blocks_of(own))
    forms = _forms(list(slots.values()), stack, head)
    with (
        torch.autocast(own.device.type, enabled=False),
        Progress(console=Console(stderr=True), transient=True) as progress,
    ):

        def task(name: str, total: int) -> Callable[[], None]:
            return functools.partial(progress.advance, progress.add_task(name, total=total))

        if isinstance(batches, bool):
            with OurKernels():
                ids = text.written_by(own, seed, task("Writing text", text.PASSAGE_TOKENS))
        else:
            ids = text.joined(
                batches,
                len(table.get_parameter("weight")),
                text.context_length(own) or text.MOST_TOKENS,
            )
            ids = ids.to(own.device)
        calibrator = blocks.Calibrator(forms, task("Rounding layers", len(stack)))
        for block in stack:
            calibrator.watch(block)
        if head is not None:
            head.register_forward_pre_hook(blocks.stop)
        others = {"decoder_input_ids": ids} if own.config.is_encoder_decoder else {}
        with contextlib.suppress(blocks.ReachedError), calibrator.watching:
            own(input_ids=ids, use_cache=False, **others)

        def result(slot: Slot) -> Quantized:
            """The head, and whatever no text reaches, takes its nearest codes."""
            if slot in calibrator.rounded:
                return calibrator.rounded[slot]
            return concatenate([feedback.quantize(each, *forms[slot]) for each in slot.matrices])

        return {slot: result(each) for slot, each in slots.items()}


def _forms(
    slots: Sequence[Slot], stack: Sequence[nn.Module], head: nn.Module | None
) -> dict[Slot, Form]:
    sizes: dict[nn.Module, int] = {}
    for block in stack:
        sizes |= dict.fromkeys(block.modules(), sum(each.numel() for each in block.parameters()))

    def form(slot: Slot) -> Form:
        is_small = slot.parameter.numel() < _SMALL_SHARE * sizes.get(slot.module, 0)
        if slot.module is head or (is_small and not slot.is_stack):
            return Form.wide(slot)
        return Form("uint4", 32)

    return {slot: form(slot) for slot in slots}
