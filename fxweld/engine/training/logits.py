"""Logits that are computed only when something reads them.

A call that scores.py can follow gives more such logits, or a fused loss. Any other call reads
them: all of one head's logits are then computed, as eager would have, and stand for those tensors.

They are true tensors to autograd. So C++ that takes one, such as an autograd function's `apply`,
gets its values from `__torch_dispatch__`, and sends its gradient through `_Link`. That goes past
the computed logits, so it raises if they have a hook or an edit that autograd recorded.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld import torch_private
from fxweld.engine.program import leaves, mapped
from fxweld.engine.training import scores
from fxweld.engine.training.scores import Scores
from fxweld.graph.conditions import Declined
from fxweld.operands import Dense, Matmul
from fxweld.ops import library
from fxweld.ops.matmul import QUANT_LINEAR

_Step = Callable[[Tensor], Tensor]
_METADATA = (
    *("shape", "size", "dim", "ndim", "numel", "stride", "dtype", "device", "layout", "__len__"),
    *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_contiguous", "is_leaf"),
    *("is_floating_point", "is_complex", "element_size", "requires_grad", "grad_fn", "grad"),
    *("_base", "_is_view", "retains_grad"),
)
_HOOKS = "register_hook", "retain_grad"
_ADVICE = 'Compile with disable=("linear_cross_entropy",) to have real logits.'
_NO_GRADIENT = f"The gradient of a loss that may fuse does not pass its logits. {_ADVICE}"
_OVERWRITTEN = (
    "These logits cannot be computed any more: the frozen head, or its input, was overwritten "
    f"after the forward. {_ADVICE}"
)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def _project(m: Matmul) -> Tensor:
    ((weight, bias, _),) = m.projections
    if isinstance(weight, Dense):
        return F.linear(m.x, weight.weight, bias)
    return QUANT_LINEAR.op(*QUANT_LINEAR.flatten(m))


def _operands(m: Matmul) -> list[Any]:
    ((weight, bias, _),) = m.projections
    return [m.x, weight[0], bias]


def _with_operands(m: Matmul, x: Tensor, first: Tensor, bias: Tensor | None) -> Matmul:
    (p,) = m.projections
    weight = type(p.weight)._make((first, *p.weight[1:]))
    return Matmul(x, [p._replace(weight=weight, bias=bias)])


def _checksums(tensors: Sequence[Tensor]) -> list[Tensor]:
    """They show a write through `.data`, such as PEFT's merge, which no version counts."""
    bits = (each.view(_INTEGERS[each.itemsize]) for each in tensors)
    return [each.sum(-1, dtype=each.dtype) for each in bits]


def _history(tensor: Tensor) -> object:
    """It changes with each write that autograd records, through any view."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def _caller() -> str:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch", "fxweld.")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Deferral:
    """One call of a head."""

    def __init__(self, m: Matmul, report: Callable[[str | None, str], None]) -> None:
        self.report, self.is_read, self.has_fused, self.has_hooks = report, False, False, False
        self.made: list[weakref.ref[DeferredLogits]] = []
        self._hold(m, [])

    def _hold(self, m: Matmul, shared: list[Tensor]) -> None:
        self._matmul, self._versions = m, self._versions_of(m)
        self._shared, self._sums = shared, _checksums(shared)

    @staticmethod
    def _versions_of(m: Matmul) -> list[int | None]:
        return [torch_private.version_of(t) for t in leaves(m) if isinstance(t, Tensor)]

    @property
    def matmul(self) -> Matmul:
        if self._versions_of(self._matmul) != self._versions:
            raise RuntimeError(_OVERWRITTEN)
        return self._matmul

    def logits(self) -> "DeferredLogits":
        m = self.matmul
        like = torch.empty(m.result_shapes[0], dtype=m.x.dtype, device="meta")
        return DeferredLogits.of(self, like, Scores.of(m.x), None, lambda logits: logits)

    def outlive_the_weights(self) -> None:
        """Copies what an optimizer may change, or FSDP free, before the logits are read."""
        if self.is_read or not any(each() is not None for each in self.made):
            return
        x, *own = _operands(self.matmul)
        is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        shared: list[Tensor] = []

        def kept(tensor: Tensor) -> Tensor:
            if tensor.requires_grad or is_shared:
                return tensor.clone()
            # A cast or a move of the model gives the parameter other memory, and not this alias.
            shared.append(tensor.detach())
            return shared[-1]

        copies = [None if each is None else kept(each) for each in own]
        self._hold(_with_operands(self._matmul, x, *copies), shared)  # type: ignore[arg-type]

    def read(self, reason: str) -> None:
        alive = (each for made in self.made if (each := made()) is not None)
        if not (unread := [each for each in alive if not each.reading]):
            return
        if not all(map(torch.equal, _checksums(self._shared), self._sums)):
            raise RuntimeError(_OVERWRITTEN)
        self.report(reason, _caller())
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            library.without_autocast(self.matmul.x),
        ):
            for each in unread:
                source = _project(self.matmul) if each.parent is None else each.parent.computed
                computed = each.steps[-1](source)
                each.reading.append((computed, _history(computed)))
        self.is_read = True


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[[], "DeferredLogits"], *operands: Tensor) -> Tensor:
        logits = make()
        ctx.deferral, ctx.steps, ctx.reading = logits.deferral, logits.steps, logits.reading
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.deferral.has_hooks or any(_history(t) is not first for t, first in ctx.reading):
            raise RuntimeError(
                "These logits were edited in place or hooked, and were also given to an autograd "
                f"function, whose gradient would miss that. {_ADVICE}"
            )
        m, needed = ctx.deferral.matmul, ctx.needs_input_grad[1:]

        def again(*operands: Any) -> list[Tensor]:
            logits = _project(_with_operands(m, *operands))
            return [functools.reduce(lambda values, step: step(values), ctx.steps, logits)]

        return None, *library.in_places(
            library.differentiate(again, _operands(m), needed, [grad]), needed
        )


class DeferredLogits(Tensor):
    deferral: Deferral
    like: Tensor  # on the meta device
    scores: Scores
    parent: "DeferredLogits | None"
    steps: tuple[_Step, ...]  # from the head's result to these
    reading: list[tuple[Tensor, object]]  # once they are read, a tensor and its first history
    link: object  # their `grad_fn`, for as long as the gradient may go past it

    @classmethod
    def of(
        cls,
        deferral: Deferral,
        like: Tensor,
        own: Scores,
        parent: "DeferredLogits | None",
        step: _Step,
    ) -> "DeferredLogits":
        def make() -> DeferredLogits:
            made = torch_private.without_values(cls, like, deferral.matmul.x.device)
            made.deferral, made.like, made.scores, made.parent = deferral, like, own, parent
            made.steps, made.reading = (*(() if parent is None else parent.steps), step), []
            return made

        logits = _Link.apply(make, *_operands(deferral.matmul))
        logits.link = logits.grad_fn
        deferral.made.append(weakref.ref(logits))
        return logits

    @property
    def computed(self) -> Tensor:
        return self.reading[0][0]

    def _is_untouched(self) -> bool:
        with torch_private.as_plain_tensors():
            return self.link is not None and self.grad_fn is self.link

    def _plain(self, reason: str) -> Tensor:
        self.deferral.read(reason)
        if self._is_untouched():
            return self.computed
        with torch_private.as_plain_tensors():
            return torch.ops.aten.alias(self)

    def _described(self) -> Tensor:
        """The tensor whose shape, gradient and hooks are those of these logits."""
        return self.computed if self.reading and self._is_untouched() else self

    def _prepare_for(self, hook: object, reason: str) -> None:
        """FSDP hooks every output, and is content if one of its hooks runs."""
        if str(getattr(hook, "__module__", "")).startswith("torch.distributed."):
            self.link = self.link if self.reading else None
        elif self.deferral.has_fused:
            raise RuntimeError(_NO_GRADIENT)
        elif self._is_untouched():
            self.deferral.read(reason)
            self.deferral.has_hooks = True

    def _follow(
        self, func: Callable[..., Any], rest: Sequence[object], kwargs: Mapping[str, object]
    ) -> Tensor:
        """Raises Declined if the call needs the values."""
        name, deferral = func.__name__, self.deferral
        # DDP clones its outputs within an autograd function.
        is_followed = self._is_untouched() and (torch.is_grad_enabled() or name == "clone")
        # A checkpoint must compute its loss again as it first did, though they were read since.
        is_replayed = deferral.has_fused and torch_private.in_backward()
        if not is_followed or (deferral.is_read and not is_replayed):
            raise Declined(f"`{name}` reads them")

        def step(logits: Tensor) -> Tensor:
            return func(logits, *rest, **kwargs)

        if name in scores.LOSSES:
            result = scores.LOSSES[name](self.scores, deferral.matmul, self.like, *rest, **kwargs)
            deferral.has_fused = True
            deferral.report(None, _caller())
            return result
        like, own = self.scores.after(name, self.like, step, rest, kwargs)
        return self if like is self.like else self.of(deferral, like, own, self, step)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        reason, is_getter = f"`{name}` reads them", name != getattr(func, "__name__", "")
        if name in _HOOKS:
            args[0]._prepare_for(args[-1], reason)
        is_differentiating = name in ("grad", "backward") and not is_getter
        if is_differentiating and any(isinstance(t, cls) for t in leaves((args[1:], kwargs))):
            raise RuntimeError(_NO_GRADIENT)
        if name in (*_METADATA, *_HOOKS) and not is_differentiating:
            with torch_private.as_plain_tensors():
                own = args[0]._described() if isinstance(args[0], cls) else args[0]
                return func(own, *args[1:], **kwargs)
        deferred = [each for each in leaves((args, kwargs)) if isinstance(each, cls)]
        if len(deferred) == 1 and args and args[0] is deferred[0] and not is_getter:
            try:
                return args[0]._follow(func, args[1:], kwargs)
            except Declined as declined:
                reason = str(declined)
        args, kwargs = mapped(
            lambda t: t._plain(reason) if isinstance(t, cls) else t, (args, kwargs)
        )
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: torch_private.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        def values(leaf: object) -> object:
            if not isinstance(leaf, cls):
                return leaf
            leaf.deferral.read(f"`{op.name()}` reads them")
            return leaf.computed.detach()

        args, kwargs = mapped(values, (args, dict(kwargs or {})))
        return op(*args, **kwargs)
