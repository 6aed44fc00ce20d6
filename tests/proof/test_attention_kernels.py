"""The tile configuration against the kernels that it generates."""

from unittest import mock

import pytest
import torch

from fxweld.kernels.gpu.attention.flash_tiles import AttentionTile
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.ops import attention
from fxweld.proof import simulation, triton_private

# Each row has a field, another value for it, and the tokens and head_dim of a call that it affects.
FIELDS = [
    ("mma_shape", (16, 16, 32), 64, 128),
    ("heads_per_tile", 2, 1, 128),
    ("shared_kv", False, 1, 320),
    ("full_kv", False, 1, 128),
    ("head_dim_padded", True, 1, 96),
    ("double_buffer", False, 64, 128),
    ("double_buffer_k_only", False, 1, 128),
]


def _operands(tokens, head_dim, group=4, batch=1):
    shapes = (2 * group, tokens, head_dim), (2, 64, head_dim), (2, 64, min(head_dim, 256))
    return [torch.randn(batch, *shape).bfloat16() for shape in shapes]


def _built(target, *operands):
    with simulation.simulating(target), triton_private.compiling_for(TARGETS[target]) as kernels:
        attention.OP(*attention.Arguments(*operands))
    return kernels[0]


def _differs(field, other, tokens, head_dim):
    operands = _operands(tokens, head_dim)
    assert getattr(AttentionTile.of(TARGETS["gfx950"], *operands), field) != other
    own = _built("gfx950", *operands)
    with mock.patch.object(AttentionTile, field, other):
        return own.asm["amdgcn"] != _built("gfx950", *operands).asm["amdgcn"]


@pytest.mark.parametrize(("field", "other", "tokens", "head_dim"), FIELDS)
def test_each_field_changes_the_kernel(compiler, field, other, tokens, head_dim):
    assert compiler(_differs, field, other, tokens, head_dim)


def _loads(shared):
    query, key = torch.randn(1, 16, 1, 576).bfloat16(), torch.randn(1, 1, 64, 576).bfloat16()
    value = key[..., :512] if shared else key[..., :512].clone()
    return _built("gfx950", query, key, value).asm["ttir"].count("tt.load")


def test_latent_values_are_not_loaded_again(compiler):
    assert compiler(_loads, True) == compiler(_loads, False) - 1


def _instruction_and_memory(target, tokens, head_dim):
    operands = _operands(tokens, head_dim)
    kernel, tile = _built(target, *operands), AttentionTile.of(TARGETS[target], *operands)
    # AMD's are v_mfma and v_wmma.
    spelling = "ma_f32_{}x{}x{}" if tile.target.is_amd else "m{}n{}k{}"
    assembly = kernel.asm["amdgcn" if tile.target.is_amd else "ptx"]
    return spelling.format(*tile.mma_shape) in assembly, kernel.metadata.shared / tile.shared_memory


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize(("tokens", "head_dim"), [(1, 128), (200, 64)])
def test_the_kernel_has_the_tiles_instruction_and_memory(compiler, target, tokens, head_dim):
    has_instruction, share_of_memory = compiler(_instruction_and_memory, target, tokens, head_dim)
    assert has_instruction
    assert share_of_memory <= 1


def _rows_by_program(tokens, group):
    """The output rows that each program really writes, beside those that the maps give it."""
    from fxweld.kernels.gpu.attention import flash_templates

    operands = _operands(tokens, 16, group, batch=2)
    tile, attend = AttentionTile.of(TARGETS["sm_90"], *operands), flash_templates.attend
    written, mapped, before = [], [], set()
    for count in range(1, tile.programs(2, 2, tokens) + 1):
        out = torch.full_like(operands[0], torch.nan)
        first_programs = mock.MagicMock(__getitem__=lambda self, grid, n=count: attend[n, 1])
        with (
            simulation.simulating("sm_90"),
            mock.patch.object(flash_templates, "attend", first_programs),
        ):
            scratch = torch.empty(0, dtype=torch.int32), torch.empty(0)
            attention.OUT_OP(*attention.Arguments(*operands), *scratch, out)
        rows = set((16 * out[..., 0].flatten().isfinite().nonzero()[:, 0]).tolist())
        written.append(rows - before)
        mapped.append(set(tile.offsets(tile.place(count - 1, 2, tokens), tokens, out.stride())))
        before = rows
    return written, mapped


@pytest.mark.parametrize(("tokens", "group"), [(7, 11), (130, 1)])
def test_the_kernel_follows_the_maps(interpreter, tokens, group):
    written, mapped = interpreter(_rows_by_program, tokens, group)
    assert written == mapped


def _grid_of_a_large_batch():
    from fxweld.kernels.gpu.attention import flash_templates

    with simulation.simulating("sm_90"), mock.patch.object(flash_templates, "attend") as attend:
        attention.attention(*torch.zeros(3, 65536, 1, 1, 16))
    return attend.__getitem__.call_args.args[0]


def test_a_large_batch_takes_the_long_grid_axis(compiler):
    assert compiler(_grid_of_a_large_batch) == (65536, 1)
