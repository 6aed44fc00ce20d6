import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxweld.kernels.gpu.attention.flash_tiles import AttentionTile
from fxweld.kernels.gpu.runtime.targets import TARGETS
from tests.support import DTYPES


def tile(target="gfx950", head_dim=128, value_dim=128, group=4, token_gen=True, **rest):
    return AttentionTile(
        TARGETS[target], torch.bfloat16, head_dim, value_dim, group, token_gen, **rest
    )


def test_it_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        tile().group = 2


def test_the_values_for_gfx950():
    prefill, decode = tile(token_gen=False), tile()
    assert (prefill.mma_shape, decode.mma_shape) == ((32, 32, 16), (16, 16, 32))
    assert (prefill.double_buffer, prefill.double_buffer_k_only) == (True, False)
    assert (decode.double_buffer, decode.double_buffer_k_only, decode.block_n) == (False, True, 64)
    narrow = tile(head_dim=64, value_dim=64)
    assert (narrow.double_buffer_k_only, narrow.block_n) == (False, 128)
    assert [tile(head_dim=head_dim).shared_kv for head_dim in (256, 320)] == [False, True]
    assert not tile(head_dim=320, token_gen=False).shared_kv
    for each in (prefill, decode, tile(head_dim=576, value_dim=512, mla_mode=True)):
        assert each.full_kv
        assert not each.head_dim_padded


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx950"])
def test_a_ragged_mask_shortens_a_prompts_key_blocks(target):
    aligned, ragged = (tile(target, token_gen=False, ragged_mask=each) for each in (False, True))
    assert ragged.block_n == aligned.block_n // 2


def test_heads_and_tokens_fold_into_rows():
    folded = tile(group=7, q_seq_len=4)
    assert (folded.heads_per_tile, folded.block_m, folded.head_tiles) == (7, 32, 1)
    assert tile(group=48, q_seq_len=8).head_tiles == 6


@pytest.mark.parametrize("target", ["gfx942", "sm_75"])
@pytest.mark.parametrize("mla_mode", [False, True])
def test_latent_decode_fits_64_kib(target, mla_mode):
    assert tile(target, 576, 512, group=16, mla_mode=mla_mode).shared_memory <= 64 * 1024


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(TARGETS.values())),
    st.sampled_from(DTYPES),
    st.sampled_from([16, 80, 192, 576]),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 70)),
    st.integers(1, 8) | st.integers(9, 300),
)
def test_the_maps_cover_each_output_row_once(target, dtype, head_dim, heads, tokens):
    batch, kv_heads, group = heads
    query = torch.empty(batch, kv_heads * group, tokens, head_dim, dtype=dtype, device="meta")
    key = query.new_empty(batch, kv_heads, 1, head_dim)
    config = AttentionTile.of(target, query, key, key[..., :512])
    offsets = []
    for program in range(config.programs(batch, kv_heads, tokens)):
        place = config.place(program, kv_heads, tokens)
        assert place.first_head // group == place.kv_head
        offsets += config.offsets(place, tokens, query.stride())
    assert sorted(offsets) == list(range(0, query.numel(), head_dim))
    assert config.shared_memory <= target.shared_memory
    assert dataclasses.replace(config, ragged_mask=True).shared_memory <= target.shared_memory
