"""Logits that are computed only when something reads them.

A call that scores.py can follow gives more such logits, or a fused loss. Any other call reads
them: all of one head's logits are then computed, as eager would have, and stand for those tensors.

They are true tensors to autograd. So C++ that takes one, such as an autograd function's `apply`,
gets its values from `__torch_dispatch__`, and sends its gradient through `_Link`.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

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
_NO_GRADIENT = f"The gradient of a fused loss does not pass its logits. {_ADVICE}"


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


def _caller() -> str:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch", "fxweld.")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Deferral:
    """One call of a head."""

    def __init__(self, m: Matmul, report: Callable[[str | None, str], None]) -> None:
        self.report, self.is_read, self.has_fused = report, False, False
        self.made: list[weakref.ref[DeferredLogits]] = []
        self._hold(m)

    def _hold(self, m: Matmul) -> None:
        self._matmul, self._versions = m, self._versions_of(m)

    @staticmethod
    def _versions_of(m: Matmul) -> list[int | None]:
        return [torch_private.version_of(t) for t in leaves(m) if isinstance(t, Tensor)]

    @property
    def matmul(self) -> Matmul:
        if self._versions_of(self._matmul) != self._versions:
            raise RuntimeError(
                "These logits cannot be computed any more: the frozen head, or its input, was "
                f"overwritten after the forward. {_ADVICE}"
            )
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
        is_volatile = (t is not None and (t.requires_grad or is_shared) for t in own)
        copies = (t.clone() if must else t for t, must in zip(own, is_volatile, strict=True))
        self._hold(_with_operands(self._matmul, x, *copies))

    def read(self, reason: str) -> None:
        if self.is_read:
            return
        self.report(reason, _caller())
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            library.without_autocast(self.matmul.x),
        ):
            for each in [alive for alive in (made() for made in self.made) if alive is not None]:
                source = _project(self.matmul) if each.parent is None else each.parent.computed
                each.computed = each.steps[-1](source)
        self.is_read = True


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[[], "DeferredLogits"], *operands: Tensor) -> Tensor:
        logits = make()
        ctx.deferral, ctx.steps = logits.deferral, logits.steps
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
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
    computed: Tensor  # once they are read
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
            made.steps = (*(() if parent is None else parent.steps), step)
            return made

        logits = _Link.apply(make, *_operands(deferral.matmul))
        logits.link = logits.grad_fn
        deferral.made.append(weakref.ref(logits))
        return logits

    def _is_untouched(self) -> bool:
        return self.link is not None and self.grad_fn is self.link

    def _plain(self, reason: str) -> Tensor:
        self.deferral.read(reason)
        if self._is_untouched():
            return self.computed
        with torch_private.as_plain_tensors():
            return torch.ops.aten.alias(self)

    def _hooked(self, hook: object) -> None:
        """FSDP hooks every output, and is content if one of its hooks runs."""
        is_fsdps = str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
        if self.deferral.has_fused and not is_fsdps:
            raise RuntimeError(_NO_GRADIENT)
        self.link = None

    def _follow(
        self, func: Callable[..., Any], rest: Sequence[object], kwargs: Mapping[str, object]
    ) -> Tensor:
        """Raises Declined if the call needs the values."""
        name, deferral = func.__name__, self.deferral
        # DDP clones its outputs within an autograd function.
        is_followed = self._is_untouched() and (torch.is_grad_enabled() or name == "clone")
        if deferral.is_read or not is_followed:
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
        if name in _HOOKS:
            args[0]._hooked(args[-1])
        if name in ("grad", "backward"):
            for each in leaves((args, kwargs)):
                is_asked = isinstance(each, cls) and (func.__name__ == name or each.retains_grad)
                if is_asked and cast(DeferredLogits, each).deferral.has_fused:
                    raise RuntimeError(_NO_GRADIENT)
        if name in (*_METADATA, *_HOOKS):
            with torch_private.as_plain_tensors():
                return func(*args, **kwargs)
        reason = f"`{name}` reads them"
        deferred = [each for each in leaves((args, kwargs)) if isinstance(each, cls)]
        if len(deferred) == 1 and args and args[0] is deferred[0] and name == func.__name__:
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
