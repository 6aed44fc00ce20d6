"""What a decode layer launches on an H100, at real shapes, through Triton's real launcher.

Counts of programs, instructions and bytes guide the kernels' design. They are no speed.
"""

import re

import pytest
import torch

from fxweld.bench import decode
from fxweld.bench.survey import steps
from fxweld.formats import FORMATS
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.operands import Matmul, Projection
from fxweld.ops.matmul import QUANT_LINEAR
from fxweld.proof import triton_private
from tests.proof import stub_driver
from tests.support import profiled

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
H100 = TARGETS["sm_90"]


def _main_loop(launch):
    """The instructions of the longest loop that multiplies."""
    listing = triton_private.cuobjdump(launch.files[".cubin"].read_bytes(), "-sass")
    code = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,})\*/\s+(.*?);", listing)}
    jumps = ((at, re.search(r"BRA.*0x(\w+)", text)) for at, text in code.items())
    loops = [[code[i] for i in range(int(to[1], 16), at + 1, 16)] for at, to in jumps if to]
    return max((loop for loop in loops if any("MMA" in each for each in loop)), key=len)


def _layer(name, in_int4):
    with torch.no_grad(), stub_driver.running():
        step = steps.hollow(name, 1, in_int4, slots=1000)
        step()
        with stub_driver.launches() as launches:
            _, ran = profiled(step)
    (attend,) = (each for each in launches if each.name == "attend")
    loop = attend.files[".ttgir"].read_text().rpartition("scf.for")[2]
    copied = re.findall(r"async_copy_global_to_local.*<\d+x\d+xbf16", loop)
    # The head and its norm are the last two.
    return [each.name for each in launches[:-2]], attend.grid, len(copied), ran["aten::add_"]


@pytest.mark.parametrize("in_int4", [False, True])
@pytest.mark.parametrize("name", decode.MODELS["cuda"])
def test_a_layer_is_nine_launches_and_its_attention_fills_the_gpu(compiler, name, in_int4):
    names, grid, pipelined, additions = compiler(_layer, name, in_int4)
    gemv = "quant_gemv" if in_int4 else "gemv"
    assert names == ["normalize", gemv, "rotate", "attend", "merge", gemv, "normalize", gemv, gemv]
    assert grid[0] * grid[1] >= 128
    assert pipelined == 2
    assert additions == 0


@pytest.mark.parametrize("name", decode.MODELS["cuda"])
def test_the_output_and_down_projections_keep_48_kib_in_flight(name):
    _, hidden, intermediate = decode.SHAPES[name][:3]
    for k in (hidden, intermediate):
        shape = tiles.Shape("plain", torch.bfloat16, 16, hidden, k)
        assert tiles.bytes_in_flight(H100, shape, tiles.choose(H100, shape).tile) >= 48 << 10


def _int4(rows, n, k, dtype):
    row = FORMATS["uint4"].pack(torch.zeros(1, k, dtype=dtype), 128)
    weight = type(row)(*(part.new_empty(n, part.shape[1]) for part in row[:3]), *row[3:])
    args = QUANT_LINEAR.flatten(Matmul(torch.empty(rows, k, dtype=dtype), [Projection(weight)]))
    with stub_driver.running(), stub_driver.launches() as launches:
        _, ran = profiled(QUANT_LINEAR.op, *args)
    (launch,) = launches
    loop = _main_loop(launch)
    usage = triton_private.cuobjdump(launch.files[".cubin"].read_bytes(), "-res-usage")
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return launch.name, loop, registers, spilled, ran["aten::mm"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("n", "k"), [(4096, 14336), (8192, 8192), (14336, 4096)])
def test_int4_takes_three_instructions_a_weight(compiler, n, k, dtype):
    _, loop, registers, spilled, _ = compiler(_int4, 1, n, k, dtype)
    # Each MMA takes 8 weights from each thread.
    weights = 8 * sum("HMMA.16816" in each for each in loop)
    assert len(loop) <= 3 * weights
    assert registers <= 128
    assert not spilled


@pytest.mark.parametrize("rows", [33, 512])
def test_a_quantized_prompt_is_one_launch_on_the_tensor_cores(compiler, rows):
    name, loop, _, spilled, matmuls = compiler(_int4, rows, 14336, 4096, torch.bfloat16)
    assert (name, spilled, matmuls) == ("quant_gemm", 0, 0)
    assert any("HGMMA" in each for each in loop)
