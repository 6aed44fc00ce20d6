import pytest
import torch

from fxweld.ops import (
    add_lora,
    attention,
    attention_forward,
    causal_conv,
    experts,
    gated_delta,
    gated_mlp_backward,
    grouped_linear,
    library,
    linear_cross_entropy,
    norm,
    pointwise,
    rotary,
    routing,
    selective_update,
    snapshot,
)
from fxweld.ops.matmul import FUSED, PACKED_GATED_MLP, PACKED_LINEAR, QUANT_GATED_MLP
from fxweld.proof.op_db import OP_DB

CPU = torch.device("cpu")
WITHOUT_GRADIENT = (
    *(each.op for each in FUSED.values()),
    *(each.OP for each in (rotary, norm, causal_conv, gated_delta, experts, grouped_linear)),
    *(pointwise.OP, selective_update.OP, routing.ROUTE, routing.DISPATCH, routing.COMBINE),
    add_lora.OP,
    PACKED_LINEAR.op,
    PACKED_GATED_MLP.op,
    QUANT_GATED_MLP.op,
    gated_mlp_backward.QUANT_OP,
    gated_mlp_backward.OP,
    linear_cross_entropy.BACKWARD_OP,
    linear_cross_entropy.QUANT_BACKWARD_OP,
    norm.BACKWARD_OP,
)


@pytest.mark.parametrize("name", OP_DB)
def test_opcheck(name):
    info = OP_DB[name]
    cases = list(info.cases(CPU))
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # This one compares the inputs before and after, and a packed dtype has no comparison.
    checks += ["test_schema"] * ("packed" not in name)
    # Of a quantized layer, x and the bias have gradients. A loss's scale and cap have none.
    frozen = (5, 6) if name == "linear_cross_entropy" else range(1, 7) if "quant" in name else ()
    frozen = (1, 2, 3, *range(17, 35)) if name == "quant_gated_mlp_forward" else frozen
    frozen = (1, *range(3, 13)) if name == "quant_linear_cross_entropy" else frozen
    for case in (cases[0], cases[3]):
        args = [
            arg.detach().requires_grad_(info.op not in WITHOUT_GRADIENT and place not in frozen)
            if isinstance(arg, torch.Tensor) and arg.is_floating_point()
            else arg
            for place, arg in enumerate(info.sample(case.size, torch.float32, CPU))
        ]
        op = library.overload_for(info.op, args)
        assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


def test_opcheck_of_a_snapshot():
    checks = torch.library.opcheck(snapshot.OP, (torch.randn(3, 4, requires_grad=True).t(),))
    assert set(checks.values()) == {"SUCCESS"}


def test_opcheck_of_the_op_for_the_cpu_alone():
    operands = (torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2, 2))
    args = attention.Arguments(*operands, causal=True, tokens_first=True)
    assert set(torch.library.opcheck(attention_forward.OP, tuple(args)).values()) == {"SUCCESS"}
