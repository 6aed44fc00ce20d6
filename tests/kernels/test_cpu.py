"""The C++ kernels against fp64, over seeded random shapes and strides."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fxweld.activations import ACTIVATIONS
from fxweld.formats.layouts import layout_for
from fxweld.kernels import cpu
from fxweld.kernels.cpu.training import steps
from fxweld.ops import attention
from fxweld.ops.matmul import GATED_MLP, LINEAR, PACKED_LINEAR
from fxweld.proof import training_cases
from fxweld.proof.accuracy import expect_like_reference
from fxweld.proof.op_db import OP_DB
from fxweld.proof.values import run_poisoned
from tests.support import DTYPES, examples, python, weight

seeded = settings(max_examples=examples(300), derandomize=True, deadline=None, database=None)
rows = st.integers(0, 34) | st.sampled_from([1, 64, 70])
sizes = st.integers(0, 70) | st.sampled_from([96, 257, 600])


@st.composite
def laid_out(draw, values):
    """The same values with other strides, amid NaNs that no kernel may read."""
    order = draw(st.permutations(range(values.dim())))
    strides = [draw(st.sampled_from([1, 1, 1, 2])) for _ in order]
    margin = draw(st.integers(0, 3))
    values = values.permute(order)
    spans = [slice(margin, margin + n * s, s) for n, s in zip(values.shape, strides, strict=True)]
    canvas = values.new_full([span.stop + margin for span in spans], math.nan)
    return canvas[tuple(spans)].copy_(values).movedim(list(range(len(order))), order)


@st.composite
def layers(draw, out_features, in_features, dtype):
    bias = draw(st.none() | laid_out(torch.randn(out_features).to(dtype)))
    return draw(laid_out(weight(out_features, in_features, dtype))), bias


@st.composite
def activations(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    values = torch.randn(draw(rows), draw(sizes)).to(draw(st.sampled_from(DTYPES)))
    return draw(laid_out(values))


@st.composite
def linear_arguments(draw):
    x = draw(activations())
    return x, *draw(layers(draw(sizes), x.shape[1], x.dtype))


@st.composite
def mlp_arguments(draw):
    x, width = draw(activations()), draw(sizes)
    shapes = (width, x.shape[1]), (width, x.shape[1]), (draw(sizes), width)
    weights, biases = zip(*(draw(layers(*shape, x.dtype)) for shape in shapes), strict=True)
    clamps = st.sampled_from([None, [1.5, 0.0, -math.inf, 1.0], [-1.0, 0.5, -0.5, 2.0]])
    activation = draw(st.sampled_from(list(ACTIVATIONS)))
    return x, *weights, *biases, activation, draw(clamps), draw(clamps)


@st.composite
def masks(draw, shape, dtype):
    """Runs of visible keys, so that blocks, splits and whole rows come out empty."""
    shape = [*(draw(st.sampled_from([1, size])) for size in shape[:3]), shape[3]]
    start, length = (torch.randint(shape[3] + 1, (*shape[:3], 1)) for _ in range(2))
    position = torch.arange(shape[3]) - start * draw(st.booleans())
    visible = (position >= 0) & (position < length)
    hidden = draw(st.sampled_from([-math.inf, torch.finfo(dtype).min]))
    fill = None if hidden == -math.inf else hidden
    if draw(st.booleans()):
        return visible, fill
    dtype = draw(st.sampled_from([dtype, torch.float32]))
    return draw(laid_out(torch.randn(shape).to(dtype).where(visible, hidden))), fill


@st.composite
def attention_arguments(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    dtype = draw(st.sampled_from(DTYPES))
    batch, kv_heads, group = (draw(st.integers(1, most)) for most in (2, 3, 7))
    tokens = draw(st.integers(0, 9) | st.sampled_from([33, 70]))
    keys = draw(st.integers(0, 20) | st.sampled_from([64, 193, 700]))
    head_dim, value_dim = (draw(st.integers(1, 40) | st.sampled_from([64, 136])) for _ in range(2))
    heads = kv_heads * group
    shapes = (heads, tokens, head_dim), (kv_heads, keys, head_dim), (kv_heads, keys, value_dim)
    operands = [draw(laid_out(torch.randn(batch, *shape).to(dtype))) for shape in shapes]
    mask, fill = draw(st.just((None, None)) | masks((batch, heads, tokens, keys), dtype))
    sinks = draw(st.none() | st.just(torch.randn(1, heads, 1, 1).to(dtype)))
    scale, cap = (draw(st.sampled_from(each)) for each in ([None, 0.3, -0.1], [None, 5.0]))
    return *operands, mask, sinks, scale, cap, fill, *(draw(st.booleans()) for _ in range(3))


@seeded
@given(attention_arguments())
def test_attention(args):
    expect_like_reference(run_poisoned(attention.OP, args), attention.reference, *args)


@seeded
@given(linear_arguments(), st.sampled_from([32, 1000]))
def test_linear(args, max_rows):
    expect_like_reference(run_poisoned(LINEAR.op, args, max_rows), LINEAR.reference, *args)


@seeded
@given(linear_arguments(), st.sampled_from([32, 1000]))
def test_packed_linear(args, max_rows):
    x, w, bias = args
    actual = run_poisoned(PACKED_LINEAR.op, (x, layout_for(w).pack(w), w, bias), max_rows)
    expect_like_reference(actual, LINEAR.reference, *args)


@seeded
@given(mlp_arguments(), st.sampled_from([0, 32, 1000]))
def test_gated_mlp(args, max_rows):
    actual = run_poisoned(GATED_MLP.op, args, max_rows)
    expect_like_reference(actual, GATED_MLP.reference, *args)


@seeded
@given(st.data(), st.sampled_from(DTYPES[1:]), st.booleans(), st.integers(1, 3))
def test_matmul_for_many_rows(data, dtype, wide, threads):
    torch.manual_seed(0)
    cpu.load()
    m, k, n = (data.draw(sizes | st.just(401)) for _ in range(3))
    a, b = (
        data.draw(laid_out(weight(m, k, dtype))),
        data.draw(laid_out(torch.randn(k, n).to(dtype))),
    )
    out = torch.full((m, n), math.nan, dtype=torch.float32 if wide else dtype)
    addend = torch.randn(m, n).to(data.draw(st.sampled_from([dtype, torch.float32])))
    addend = data.draw(st.none() | laid_out(addend))
    steps.multiply(a, b, addend, torch.full((threads * cpu.PRODUCT_WORKSPACE,), math.nan), out)
    exact = a.double() @ b.double() + (0 if addend is None else addend.double())
    torch.testing.assert_close(out, exact.to(out.dtype))


@pytest.mark.parametrize(
    "name", [n for n in OP_DB if ("mlp" in n and "ward" in n) or "entropy" in n]
)
@settings(seeded, max_examples=examples(60))
@given(
    st.builds(
        training_cases.Size,
        st.integers(0, 100),
        st.integers(8, 100),
        st.integers(8, 40),
        st.sampled_from(["plain", "sliced", "transposed"]),
        st.lists(st.sampled_from(["keep", "frozen", "LoRA", "narrow LoRA", "dropout", "cap"])),
    ),
    st.sampled_from(DTYPES),
    st.sampled_from([17, 40, 1000]),
)
@example(training_cases.Size(0, 8, 8, "plain", ["LoRA"]), torch.float16, 17)
def test_chunked_ops(name, size, dtype, chunk):
    torch.manual_seed(0)
    info = OP_DB[name]
    args = info.sample(size, dtype, torch.device("cpu"))
    with training_cases.chunking(chunk):
        expect_like_reference(run_poisoned(info.op, args), info.reference, *args)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_long_sums_and_wide_layers(dtype, transposed):
    for out_features, in_features in ((40, 14336), (9001, 40)):
        w = weight(out_features, in_features, dtype)
        args = (
            torch.randn(3, in_features).to(dtype),
            w.t().contiguous().t() if transposed else w,
            None,
        )
        expect_like_reference(LINEAR.op(*args), LINEAR.reference, *args)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_stay_in_their_rows_and_columns(dtype):
    x, w = torch.randn(5, 37).to(dtype), weight(21, 37, dtype)
    x[1, 36], x[2, 0], w[7, 3] = math.nan, math.inf, -math.inf
    expected = LINEAR.reference(x.double(), w.double(), None).to(dtype)
    torch.testing.assert_close(LINEAR.op(x, w, None), expected, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    x = torch.tensor([-1e18, -200, -20, -1, -1e-30, 0, 1e-3, 3, 90, 1e18, math.nan])[:, None]
    one, zero = torch.ones(1, 1), torch.zeros(1, 1)
    args = x, one, zero, one, None, one[0], None, activation, None, None
    torch.testing.assert_close(GATED_MLP.op(*args), GATED_MLP.reference(*args), equal_nan=True)


def test_result_does_not_depend_on_the_thread_count():
    x, w = torch.randn(7, 300), weight(333, 300)
    expected, threads = LINEAR.op(x, w, None), torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert torch.equal(LINEAR.op(x, w, None), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("capability", ["default", "avx2"])
@pytest.mark.slow
@pytest.mark.sampled(count=0)
def test_lower_instruction_sets(capability):
    if not cpu.instruction_set().startswith({"default": "avx", "avx2": "avx512"}[capability]):
        pytest.skip("this is not below the processor's own instruction set")
    python(
        "-m",
        "pytest",
        __file__,
        "-k",
        "not lower",
        ATEN_CPU_CAPABILITY=capability,
        FXWELD_EXAMPLES="0.25",
    )
