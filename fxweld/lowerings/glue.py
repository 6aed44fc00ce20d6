"""pointwise, route, dispatch and combine: one launch each, with no scratch."""

import functools
from collections.abc import Callable

from torch import Tensor

from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.ops import pointwise, routing
from fxweld.ops.routing import Combine, Dispatch, Route
from fxweld.shapes import Buffer


def _compute(a: pointwise.Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.glue import launches

    operands = a.x, a.second, a.third, a.fourth
    launches.pointwise(call.results[0], operands, a.steps, a.constants)


def _launch(
    reference: Callable[..., Tensor | list[Tensor]], a: Route | Dispatch | Combine, call: Call
) -> None:
    from fxweld.kernels.gpu.glue import launches

    if isinstance(a, Route) or len(a[1]) <= launches.MOST_CHOICES:
        getattr(launches, reference.__name__)(call.results, *a)
        return
    results = reference(*a)
    for out, result in zip(
        call.results, results if isinstance(results, list) else [results], strict=True
    ):
        out.copy_(result)


LOWERINGS: list[Lowering] = [
    Lowering(
        pointwise.OP,
        pointwise.OUT_OP,
        pointwise.Arguments,
        pointwise.check,
        lambda target, a: Plan({}, [Buffer(a.shape, a.dtype)]),
        _compute,
    ),
    *(
        Lowering(
            op,
            out_op,
            kind,
            lambda a: a.check(),
            lambda target, a: Plan({}, a.results),
            functools.partial(_launch, reference),
        )
        for op, out_op, kind, reference in (
            (routing.ROUTE, routing.ROUTE_OUT, Route, routing.route),
            (routing.DISPATCH, routing.DISPATCH_OUT, Dispatch, routing.dispatch),
            (routing.COMBINE, routing.COMBINE_OUT, Combine, routing.combine),
        )
    ),
]
