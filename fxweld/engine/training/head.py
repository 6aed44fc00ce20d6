"""Defers a model's vocabulary head, so that it can fuse with a loss that is yet to be called."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fxweld import torch_private, tracing
from fxweld.backend import Backend
from fxweld.checks import DEVICE_TYPES, DTYPES
from fxweld.engine.notices import Notices
from fxweld.engine.training.logits import Deferral
from fxweld.operands import Dense, Matmul, Projection
from fxweld.ops import library
from fxweld.report import Site
from fxweld.weights import layers, owners

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_KIND = "linear_cross_entropy"


class Head:
    def __init__(self, model: "PreTrainedModel", backend: Backend) -> None:
        self._model, self._backend = model, backend
        self._notices = Notices(backend)

    @contextlib.contextmanager
    def deferring(self, expects_a_loss: bool) -> Iterator[None]:
        """Within this, the head returns logits that are computed only if something reads them."""
        head = owners.vocabulary_layer(self._model, "output")
        if head is None or not expects_a_loss or _KIND in self._backend.disable:
            yield
            return
        if reason := _obstacle(head):
            self._report(reason, type(head).__name__)
            yield
            return
        thread, made = threading.get_ident(), list[Deferral]()

        def forward(x: Tensor) -> Tensor:
            if threading.get_ident() != thread or not (m := _matmul(head, x)):
                return type(head).forward(head, x)
            made.append(Deferral(m, self._report))
            return made[-1].logits()

        vars(head)["forward"] = forward
        try:
            yield
        finally:
            vars(head).pop("forward", None)
        for deferral in made:
            deferral.outlive_the_weights()

    def _report(self, reason: str | None, source: str) -> None:
        # Finding the head's path walks the model, which a step should not pay for.
        if not reason and None in self._notices.said and not tracing.is_explaining():
            return
        head = owners.vocabulary_layer(self._model, "output")
        path = next(name for name, each in self._model.named_modules() if each is head)
        site = Site(kind=_KIND, fused=not reason, reason=reason, module=path, source=source)
        warning = f"fxweld.compile computes all the logits, because {reason} ({source})."
        self._notices.give(site, warning)


def _obstacle(head: nn.Module) -> str | None:
    if torch_private.forward_hooks(head) or torch_private.backward_hooks(head):
        return "its head has a hook"
    if "forward" in vars(head) or not (
        layers.is_linear(head) or isinstance(head, layers.QuantLinear)
    ):
        return (
            f"its head is a {type(head).__module__}.{type(head).__name__}, or has its own forward"
        )
    if (
        torch_private.has_modes()
        or torch_private.in_transform()
        or torch_private.has_global_hooks()
    ):
        return "it runs under a torch mode, a transform or a hook for all modules"
    if isinstance(weight := head.weight, Tensor) and type(weight) not in (Tensor, nn.Parameter):
        return f"its head's weight is a {type(weight).__name__}"
    if weight.dtype not in DTYPES or weight.device.type not in DEVICE_TYPES:
        return f"there are no kernels for {weight.dtype} on {weight.device}"
    return None


def _matmul(head: nn.Module, x: Tensor) -> Matmul | None:
    """Returns None where the head itself must judge its input."""
    if type(x) is not Tensor or x.dim() < 2 or not x.numel() or not torch.is_grad_enabled():
        return None
    if isinstance(head, layers.QuantLinear):
        x, projection = head.operands(x)
        return Matmul(x, [projection])
    x, weight, bias = library.autocast(x, layers.matrix_of(head), head.bias)  # type: ignore[arg-type]
    fits = (x.dtype, x.device, x.shape[-1]) == (weight.dtype, weight.device, weight.shape[1])
    return Matmul(x, [Projection(Dense(weight), bias)]) if fits else None
