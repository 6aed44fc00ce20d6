"""The ops under proof. An op that is listed here is put through every level."""

from fxweld.proof import fused_cases, glue_cases
from fxweld.proof.attention_cases import ATTENTION
from fxweld.proof.experts_cases import EXPERTS, GROUPED_LINEAR
from fxweld.proof.matmul_cases import GATED_MLP, LINEAR, PACKED_GATED_MLP, PACKED_LINEAR
from fxweld.proof.norm_cases import NORM, NORM_BACKWARD
from fxweld.proof.quant_cases import QUANT_GATED_MLP, QUANT_LINEAR
from fxweld.proof.quant_grouped_cases import QUANT_GROUPED_LINEAR
from fxweld.proof.recurrent_cases import CAUSAL_CONV, GATED_DELTA, SELECTIVE_UPDATE
from fxweld.proof.rotary_cases import ROTARY
from fxweld.proof.training_cases import (
    LOSS,
    LOSS_BACKWARD,
    MLP_BACKWARD,
    MLP_FORWARD,
    QUANT_LOSS,
    QUANT_LOSS_BACKWARD,
    QUANT_MLP_BACKWARD,
    QUANT_MLP_FORWARD,
)

OP_DB = {
    "linear": LINEAR,
    "packed_linear": PACKED_LINEAR,
    "gated_mlp": GATED_MLP,
    "packed_gated_mlp": PACKED_GATED_MLP,
    "gated_mlp_forward": MLP_FORWARD,
    "gated_mlp_backward": MLP_BACKWARD,
    "quant_linear": QUANT_LINEAR,
    "quant_gated_mlp": QUANT_GATED_MLP,
    "quant_gated_mlp_forward": QUANT_MLP_FORWARD,
    "quant_gated_mlp_backward": QUANT_MLP_BACKWARD,
    "linear_fused": fused_cases.LINEAR_FUSED,
    "packed_linear_fused": fused_cases.PACKED_LINEAR_FUSED,
    "gated_mlp_fused": fused_cases.GATED_MLP_FUSED,
    "packed_gated_mlp_fused": fused_cases.PACKED_GATED_MLP_FUSED,
    "quant_linear_fused": fused_cases.QUANT_LINEAR_FUSED,
    "quant_gated_mlp_fused": fused_cases.QUANT_GATED_MLP_FUSED,
    "rotary": ROTARY,
    "norm": NORM,
    "norm_backward": NORM_BACKWARD,
    "causal_conv": CAUSAL_CONV,
    "gated_delta": GATED_DELTA,
    "selective_update": SELECTIVE_UPDATE,
    "pointwise": glue_cases.POINTWISE,
    "add_lora": glue_cases.ADD_LORA,
    "route": glue_cases.ROUTE,
    "dispatch": glue_cases.DISPATCH,
    "combine": glue_cases.COMBINE,
    "experts": EXPERTS,
    "grouped_linear": GROUPED_LINEAR,
    "quant_grouped_linear": QUANT_GROUPED_LINEAR,
    "attention": ATTENTION,
    "linear_cross_entropy": LOSS,
    "linear_cross_entropy_backward": LOSS_BACKWARD,
    "quant_linear_cross_entropy": QUANT_LOSS,
    "quant_linear_cross_entropy_backward": QUANT_LOSS_BACKWARD,
}
