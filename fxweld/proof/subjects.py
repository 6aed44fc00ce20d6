"""The ops under proof. An op that is listed here is put through every level."""

from fxweld.proof.attention_subject import ATTENTION
from fxweld.proof.matmul_subjects import GATED_MLP, LINEAR, PACKED_LINEAR

SUBJECTS = {
    "linear": LINEAR,
    "packed_linear": PACKED_LINEAR,
    "gated_mlp": GATED_MLP,
    "attention": ATTENTION,
}
