import pytest
import torch

from fxweld.formats.layouts import MFMA, MMA, layout_for
from fxweld.ops.matmul import PACKED_LINEAR
from fxweld.proof.values import run_poisoned
from tests.support import DTYPES, weight


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(16, 256), (211, 576), (1, 1), (0, 5)])
def test_unpack_undoes_pack(dtype, shape):
    w = weight(*shape, dtype)
    for layout in (MMA, MFMA, layout_for(w)):
        assert torch.equal(layout.unpack(layout.pack(w), *shape, dtype), w)


def lanes_of(layout, columns):
    """Returns the (row, k) that each lane holds, in the first fragment."""
    codes = (torch.arange(16)[:, None] * 64 + torch.arange(columns)).half()
    lanes = layout.pack(codes).view(torch.half)[0, 0].reshape(-1, 8)
    return [[divmod(int(code), 64) for code in lane] for lane in lanes]


def test_mma_order_is_that_of_the_a_operand_of_m16n8k16():
    for lane, held in enumerate(lanes_of(MMA, 16)):
        row, k = lane // 4, lane % 4 * 2
        assert held == [(row + r, k + c + i) for c in (0, 8) for r in (0, 8) for i in (0, 1)]


def test_mfma_order_is_that_of_the_a_operand_of_16x16x32():
    for lane, held in enumerate(lanes_of(MFMA, 32)):
        assert held == [(lane % 16, lane // 16 * 8 + i) for i in range(8)]


def test_only_a_packed_copy_is_read_as_one():
    x, w = torch.randn(2, 256).bfloat16(), weight(32, 256, torch.bfloat16)
    packed = layout_for(w).pack(w)
    for impostor in (w, w.view(packed.shape), w.view(torch.bits16), MMA.pack(w)):
        for run in (PACKED_LINEAR.op, lambda *args: run_poisoned(PACKED_LINEAR.op, args)):
            with pytest.raises(ValueError, match="packed must be the weight in"):
                run(x, impostor, w, None)
    with pytest.raises(RuntimeError):
        x @ packed.view(32, 256).T
