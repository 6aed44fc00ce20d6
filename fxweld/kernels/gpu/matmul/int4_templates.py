"""The main loop for int4 on NVIDIA's tensor cores. Codes become floats only in registers.

                    a step: SLICES groups along K
                  +---------+---------+---------+---------+
    BLOCK_N rows  | warp 0  | warp 1  | warp 2  | warp 3  |   (code - zero) @ x, scaled
                  +---------+---------+---------+---------+

A step is one batched dot, with a group as the batch. So warps share out K and not N, and 16 rows
keep four of them busy: a narrow layer fills the GPU with no split of K, and no second launch.
A group's scale multiplies its few sums, and not its many weights.

K and the strides are constants, so that addresses are immediates, and whole steps have no masks.
"""

import triton
import triton.language as tl

# Four bytes of codes become eight 16-bit floats. Each is a nibble in the mantissa of the power of
# two that counts in ones. $0 and $1 get the low nibbles. ptxas cancels these moves against those
# that interleave the two results again.
_UNPACK = """{
.reg .b32 high, pair<4>;
.reg .b16 code<8>;
shr.b32 high, $4, 4;
prmt.b32 pair0, $4, high, 0x0400;
prmt.b32 pair1, $4, high, 0x0501;
prmt.b32 pair2, $4, high, 0x0602;
prmt.b32 pair3, $4, high, 0x0703;
lop3.b32 pair0, pair0, 0x000f000f, POWER, 0xea;
lop3.b32 pair1, pair1, 0x000f000f, POWER, 0xea;
lop3.b32 pair2, pair2, 0x000f000f, POWER, 0xea;
lop3.b32 pair3, pair3, 0x000f000f, POWER, 0xea;
mov.b32 {code0, code1}, pair0;
mov.b32 {code2, code3}, pair1;
mov.b32 {code4, code5}, pair2;
mov.b32 {code6, code7}, pair3;
mov.b32 $0, {code0, code2};
mov.b32 $1, {code4, code6};
mov.b32 $2, {code1, code3};
mov.b32 $3, {code5, code7};
}"""
_UNPACK_FP16 = tl.constexpr(_UNPACK.replace("POWER", "0x64006400"))
_UNPACK_BF16 = tl.constexpr(_UNPACK.replace("POWER", "0x43004300"))


@triton.jit
def _less_zero(pairs: tl.tensor, zeros: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Returns code - zero, which TYPE holds exactly."""
    UNPACK: tl.constexpr = _UNPACK_FP16 if tl.float16 == TYPE else _UNPACK_BF16
    # The results are declared as integers, since a constant dtype is not unwrapped in a tuple.
    low, high = tl.inline_asm_elementwise(
        UNPACK, "=r,=r,=r,=r,r", [pairs], (tl.int16, tl.int16), True, 4
    )
    raised = tl.interleave(low, high).to(TYPE, bitcast=True)
    if zeros is None:
        values = (raised - (1024 + 8 if tl.float16 == TYPE else 128 + 8)).to(TYPE)
    else:
        power = (zeros.to(tl.int16) | (0x6400 if tl.float16 == TYPE else 0x4300)).to(tl.int16)
        values = raised - power.to(TYPE, bitcast=True)
    return values


@triton.jit
def _table(
    table: tl.tensor,
    STRIDE: tl.constexpr,
    first: tl.tensor,
    n: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """A table is loaded as it lies. Loaded in the dot's shape, it would impose its own layout."""
    at = n[:, None] * STRIDE + groups[None, :]
    return tl.load(table + first * STRIDE + at, mask=groups[None, :] < GROUPS, other=0)


@triton.jit
def project(
    x: tl.tuple,
    weight: tl.tuple,
    first: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Returns this split's sums, [BLOCK_N, BLOCK_M].

    FORM is ("int4", group, slices, K, and the row strides of codes, scales and zeros).
    """
    GROUP: tl.constexpr = FORM[1]
    SLICES: tl.constexpr = FORM[2]
    GROUPS: tl.constexpr = FORM[3] // GROUP
    IS_WHOLE: tl.constexpr = GROUPS % SLICES == 0
    # Rows past the last repeat it, and are never stored.
    n = tl.minimum(tl.arange(0, BLOCK_N), (N - 1 - first).to(tl.int32))
    g, m = tl.arange(0, SLICES), tl.arange(0, BLOCK_M)[None, None, :]
    slices = g[:, None, None]
    codes_at = n[None, :, None] * FORM[4] + slices * (GROUP // 2) + tl.arange(0, GROUP // 2)
    x_at = m.to(tl.int64) * x[1] + (slices * GROUP + tl.arange(0, GROUP)[None, :, None]) * x[2]
    share = tl.cdiv(tl.cdiv(GROUPS, SLICES), tl.num_programs(1)) * SLICES
    begin = tl.program_id(1) * share
    sums = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
    # The tables' tiles are too small for an asynchronous copy, so they are loaded a step ahead.
    scales = _table(weight[2], FORM[5], first, n, begin + g, GROUPS)
    if len(weight) > 5:
        zeros = _table(weight[5], FORM[6], first, n, begin + g, GROUPS)
    for group in range(begin, tl.minimum(begin + share, GROUPS), SLICES):
        inside = tl.full((SLICES, 1, 1), True, tl.int1) if IS_WHOLE else group + slices < GROUPS
        codes = weight[0] + (first * FORM[4] + group * (GROUP // 2))
        pairs = tl.load(codes + codes_at, mask=inside, other=0)
        own = x[0] + tl.cast(group * GROUP, tl.int64) * x[2]
        rows = tl.load(own + x_at, mask=inside & (m < M), other=0.0)
        factors = tl.trans(scales)[:, :, None].to(tl.float32)
        scales = _table(weight[2], FORM[5], first, n, group + SLICES + g, GROUPS)
        if len(weight) > 5:
            values = _less_zero(pairs, tl.trans(zeros)[:, :, None], rows.dtype)
            zeros = _table(weight[5], FORM[6], first, n, group + SLICES + g, GROUPS)
        else:
            values = _less_zero(pairs, None, rows.dtype)
        sums += tl.dot(values, rows) * factors
    return tl.sum(sums, 0)
