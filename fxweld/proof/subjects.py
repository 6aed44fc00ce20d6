"""The ops under proof. An op that is listed here is put through every level."""

from fxweld.proof import neighbour_subjects
from fxweld.proof.attention_subject import ATTENTION
from fxweld.proof.matmul_subjects import GATED_MLP, LINEAR, PACKED_LINEAR
from fxweld.proof.quant_subjects import QUANT_GATED_MLP, QUANT_LINEAR
from fxweld.proof.training_subjects import LOSS, LOSS_BACKWARD, MLP_BACKWARD, MLP_FORWARD

SUBJECTS = {
    "linear": LINEAR,
    "packed_linear": PACKED_LINEAR,
    "gated_mlp": GATED_MLP,
    "gated_mlp_forward": MLP_FORWARD,
    "gated_mlp_backward": MLP_BACKWARD,
    "quant_linear": QUANT_LINEAR,
    "quant_gated_mlp": QUANT_GATED_MLP,
    "linear_fused": neighbour_subjects.LINEAR_FUSED,
    "packed_linear_fused": neighbour_subjects.PACKED_LINEAR_FUSED,
    "gated_mlp_fused": neighbour_subjects.GATED_MLP_FUSED,
    "quant_linear_fused": neighbour_subjects.QUANT_LINEAR_FUSED,
    "quant_gated_mlp_fused": neighbour_subjects.QUANT_GATED_MLP_FUSED,
    "rotary": neighbour_subjects.ROTARY,
    "experts": neighbour_subjects.EXPERTS,
    "attention": ATTENTION,
    "linear_cross_entropy": LOSS,
    "linear_cross_entropy_backward": LOSS_BACKWARD,
}
