"""The C++ kernels over quantized weights."""

import collections
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxweld.formats import planes
from fxweld.formats.encodings import ENCODINGS
from fxweld.kernels import cpu
from fxweld.ops.matmul import QUANT_LINEAR as OP
from fxweld.proof.accuracy import expect_like_reference
from fxweld.proof.op_info import TensorFactory
from fxweld.proof.quant_cases import QUANT_GATED_MLP, QUANT_LINEAR, Size
from fxweld.proof.values import run_poisoned
from tests.support import DTYPES, examples, python

CPU = torch.device("cpu")
Layer = collections.namedtuple("Layer", OP.names[1:])
INTEGERS = [name for name, each in ENCODINGS.items() if "int8" in each.activations]
FORMS = [(encoding, None) for encoding in ENCODINGS]
FORMS += [(encoding, "int8") for encoding in INTEGERS]


def random_layer(size, make):
    return Layer(*QUANT_LINEAR.arguments(size, make)[1:])


@st.composite
def sizes(draw):
    encoding, activations = draw(st.sampled_from(FORMS))
    shape = [draw(st.integers(0, most)) for most in (40, 100)]
    in_features = draw(st.integers(0, 300) | st.sampled_from([512, 513, 2048, 2177]))
    group, layout = map(
        draw, map(st.sampled_from, ([0, 32, 64, 128], ["plain", "sliced", "transposed"]))
    )
    group = 256 * bool(group) if ENCODINGS[encoding].block else group
    return Size(*shape, in_features, encoding, group, activations, layout)


@pytest.mark.parametrize("info", [QUANT_LINEAR, QUANT_GATED_MLP], ids=["linear", "mlp"])
@settings(max_examples=examples(250), derandomize=True, deadline=None, database=None)
@given(size=sizes(), dtype=st.sampled_from(DTYPES))
def test_any_size(info, size, dtype):
    torch.manual_seed(0)
    args = info.sample(size, dtype, CPU)
    expect_like_reference(run_poisoned(info.op, args), info.reference, *args)


@pytest.mark.parametrize("encoding", ["uint4", "nf4", "uint8", "int8", "fp8"])
@pytest.mark.parametrize("rows", [32, 256])
def test_every_code_is_exact(encoding, rows):
    codes = torch.arange(256, dtype=torch.uint8)[:, None]
    layer = Layer(codes, torch.ones(256, 1), None, None, encoding, 0, None, None)
    in_features = 8 // ENCODINGS[encoding].bits
    x = torch.eye(in_features).repeat(rows // in_features, 1)
    nibbles = torch.cat([codes % 16, codes // 16], 1)
    decoded = {
        "uint4": nibbles - 8.0,
        "nf4": torch.tensor(ENCODINGS["nf4"].levels)[nibbles.int()],
        "uint8": codes - 128.0,
        "int8": codes.view(torch.int8).float(),
        "fp8": codes.view(torch.float8_e4m3fn).float(),
    }
    found = QUANT_LINEAR.op(x, *layer)[:in_features].t()
    torch.testing.assert_close(found, decoded[encoding], atol=0, rtol=0, equal_nan=True)


def test_the_levels_of_nf4_are_the_papers_quantiles():
    def quantiles(count):
        return torch.special.ndtri(torch.linspace(0.9677083, 0.5, count + 1)[:-1])

    levels = torch.cat([-quantiles(7), torch.zeros(1), quantiles(8).flip(0)])
    found = torch.tensor(ENCODINGS["nf4"].levels)
    torch.testing.assert_close(found, levels / levels.max(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_ragged_last_group(activations):
    codes = torch.full((3, 72), 0x99, dtype=torch.uint8)
    scales, x = torch.arange(1.0, 6).expand(3, 5), (torch.arange(144) >= 128).float()[None]
    found = QUANT_LINEAR.op(x, codes, scales, None, None, "uint4", 32, None, activations)
    torch.testing.assert_close(found, torch.full((1, 3), 16 * 5.0))


@pytest.mark.parametrize("encoding", INTEGERS)
def test_activations_are_rounded_only_on_request_and_finely(encoding):
    layer = random_layer(Size(4, 64, 512, encoding, 0), TensorFactory(torch.float32, CPU, "plain"))
    x = torch.randn(4, 512)
    x[:, 7] = 1000  # an outlier, which costs only the rest of its block their precision
    blocks = x.unflatten(1, (-1, 32))
    steps = blocks.abs().amax(-1, keepdim=True) / 127
    for activations, taken in ((None, x), ("int8", ((blocks / steps).round() * steps).flatten(1))):
        found = QUANT_LINEAR.op(x, *layer._replace(activations=activations))
        expected = QUANT_LINEAR.reference(taken.double(), *layer)
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("encoding", "activations"), FORMS)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_rows_result_does_not_depend_on_the_others(encoding, activations, is_grouped):
    group = is_grouped * (256 if ENCODINGS[encoding].block else 32)
    size = Size(7, 40, 700, encoding, group, activations, "sliced")
    layer, x = random_layer(size, TensorFactory(torch.float32, CPU, "sliced")), torch.randn(7, 700)
    alone = torch.cat([QUANT_LINEAR.op(row[None], *layer) for row in x])
    assert torch.equal(QUANT_LINEAR.op(x, *layer), alone)


@pytest.mark.parametrize("encoding", INTEGERS)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_integers_do_not_saturate(encoding, sign):
    layer = random_layer(
        Size(1, 256, 64, encoding, 0, "int8"), TensorFactory(torch.float32, CPU, "plain")
    )
    low, high, _, _ = planes.widths(ENCODINGS[encoding], 64)
    layer.codes[:, : low + high] = torch.arange(256, dtype=torch.uint8)[:, None]
    x = torch.full((1, 64), float(sign))
    expected = QUANT_LINEAR.reference(x.double(), *layer).float()
    torch.testing.assert_close(QUANT_LINEAR.op(x, *layer), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_just_its_row(activations, value):
    size = Size(3, 20, 200, activations=activations)
    x, *layer = QUANT_LINEAR.sample(size, torch.bfloat16, CPU)
    x[1, 199], x[2] = value, 0
    found = QUANT_LINEAR.op(x, *layer)
    assert not found[1].isfinite().any()
    assert found[0].isfinite().all()
    assert not found[2].any()


def test_many_rows_go_through_chunks_of_dense_scratch():
    x, *layer = QUANT_LINEAR.sample(Size(40, 150, 96, layout="sliced"), torch.float32, CPU)
    out = torch.empty(40, 150)
    OP.out_op(x, *layer, torch.empty(0), torch.empty(96 * 70), out, 32)
    expect_like_reference(out, QUANT_LINEAR.reference, x, *layer)


def test_gate_and_up_may_differ_in_everything():
    make = TensorFactory(torch.float32, CPU, "transposed")
    gate = random_layer(Size(2, 40, 144, "uint4", 32, layout="transposed"), make)
    up = random_layer(Size(2, 40, 144, "fp8", 64, layout="transposed"), make)
    down = random_layer(Size(2, 9, 40, "int8", 0), make)
    args = make.matrix(2, 144), *gate, *up, *down, "silu", None, None
    expect_like_reference(QUANT_GATED_MLP.op(*args), QUANT_GATED_MLP.reference, *args)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"order": torch.full((64,), 64, dtype=torch.int32)}, "order is out of range"),
        ({"order": torch.arange(64)}, "order must be torch.int32"),
        ({"scales": torch.ones(16, 3)}, r"scales must have shape \[16, 2\]"),
        ({"codes": torch.ones(16, 32)}, "codes must be of a one-byte dtype"),
        ({"codes": torch.ones(32, 16, dtype=torch.uint8).t()}, "codes must have contiguous rows"),
        ({"group": 16}, "group must be one of"),
        ({"encoding": "int3"}, "encoding must be one of"),
        ({"activations": "int4"}, "activations must be"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    x, *layer = QUANT_LINEAR.sample(Size(2, 16, 64, group=32), torch.float32, CPU)
    with pytest.raises((ValueError, RuntimeError), match=message):
        QUANT_LINEAR.op(x, *Layer(*layer)._replace(**change))


@pytest.mark.parametrize("name", ["generic", "avx2", "avx512", "avx512_vnni"])
@pytest.mark.slow
@pytest.mark.sampled(count=0)
def test_lower_instruction_sets(name):
    names = list(cpu.INSTRUCTION_SETS)
    if "neon" in cpu.instruction_set() or names.index(name) >= names.index(cpu.instruction_set()):
        pytest.skip("this is not below the processor's own instruction set")
    script = (
        "import sys, pytest; from fxweld.kernels import cpu\n"
        f"cpu.instruction_set = lambda: {name!r}\n"
        "cpu.load(cpu.QUANT)\n"  # or each example would try a failing build again
        f"sys.exit(pytest.main([{__file__!r}, '-k', 'not lower']))"
    )
    assert " passed" in python("-c", script, FXWELD_EXAMPLES="0.4").stdout
