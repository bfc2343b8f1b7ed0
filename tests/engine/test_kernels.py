"""Our own kernels against float32, under the interpreter, with no engine's layer around them."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_autotune.errors import UnsupportedError
from moe_autotune.families import own_families
from moe_autotune.families.base import H100
from moe_autotune.kernels import decode, grouped
from moe_autotune.kernels.experts import Layout
from moe_autotune.kernels.reference import in_float32
from moe_autotune.records import Candidate, Config, LayerShape
from tests.engine.made_up_experts import ACTIVATIONS, UNGATED, MadeUp, align

LAYOUTS = [Layout(), Layout(up_first=True), Layout(1), Layout(32, up_first=True)]


@st.composite
def layers(draw, sizes, scales, placings, eight_bits=(torch.float8_e4m3fn,)):
    def one_of(values):
        return draw(st.sampled_from(list(values)))

    (hidden, inner), gated, bias = one_of(sizes), draw(st.integers(0, 3)) > 0, draw(st.booleans())
    blocks = (s for s in scales if not isinstance(s, tuple) or inner % s[0] == 0)
    layouts = (each for each in LAYOUTS if inner % (each.run or 1) == 0)
    local = draw(st.integers(2, 5))
    return MadeUp(
        *(hidden, inner, local, draw(st.integers(1, min(local, 3)))),
        dtype=one_of((torch.float16, torch.bfloat16)),
        eight_bits=one_of(eight_bits),
        scales=one_of(blocks),
        layout=one_of(layouts) if gated else Layout(),
        activation=one_of(ACTIVATIONS if gated else UNGATED),
        gated=gated,
        bias=bias,
        placing=one_of(placings),
        weighs_input=not bias and draw(st.integers(0, 3)) == 0,
        factor=one_of((1.0, 2.5)),
        seed=draw(st.integers(0, 99)),
    )


def family_of(made, name):
    weights = "fp8_block" if made.scales else ""
    shape = LayerShape(
        made.ids, made.topk, made.hidden, made.inner, "", "", made.gated, False, weights
    )
    return own_families(shape, H100, [name]).members[0]


def assert_computes(made, run, inputs, in_place, limit):
    """Padding rows and tokens with no local expert must be exactly zero."""
    hidden, weights, ids = inputs
    expected, given = made.expected(*inputs), hidden.clone()
    output = given if in_place else torch.full_like(hidden, torch.nan)
    run(given, weights, ids, output)
    errors = (output.float() - expected).norm(dim=1)
    assert expected.norm() > 0.01 and (errors <= limit * expected.norm(dim=1)).all(), errors
    assert in_place or torch.equal(given.nan_to_num(), hidden.nan_to_num())
    torch.testing.assert_close(
        in_float32(made.experts, *inputs), expected, atol=1e-4 * float(expected.abs().max()), rtol=0
    )


@given(
    layers(
        sizes=[(64, 64), (72, 40), (136, 96), (128, 128), (328, 32)],
        scales=[None, "row", "tensor", (128, 128), (32, 64), (64, 32), (1, 32)],
        placings=["all", "map", "range"],
        eight_bits=(torch.float8_e4m3fn, torch.int8),
    ),
    st.data(),
)
@settings(max_examples=60)
def test_the_decode_kernel_computes_what_float32_does(made, data):
    def config(outputs, **own):
        rows = [n for n in (8, 32, 64) if outputs % n == 0]
        knobs = {"BN": rows, "BK": (64, 256), "ORDER": (0, 1), "num_warps": (4,), **own}
        return {knob: data.draw(st.sampled_from(values)) for knob, values in knobs.items()}

    up, down = config(made.inner, UNROLL=(1, 2)), config(made.hidden, SLOTS=(1, 2, 4))
    assert family_of(made, "decode").is_valid(Candidate("decode", Config(up), Config(down)))
    tokens = data.draw(st.integers(1, 3))
    inputs = made.inputs(tokens, padding=data.draw(st.integers(0, tokens - 1)))
    made.experts.verify(inputs[0])
    run = functools.partial(decode.run, made.experts, up, down, overlap=False)
    assert_computes(made, run, inputs, data.draw(st.booleans()), 2 * torch.finfo(made.dtype).eps)


@given(
    layers(
        sizes=[(128, 128), (256, 128), (128, 256), (192, 64)],
        scales=[None, (128, 128)],
        placings=["all", "map"],
    ).filter(lambda made: not grouped.why_unfit(made.experts)),
    st.data(),
)
@settings(max_examples=50)
def test_the_grouped_kernel_computes_what_float32_does(made, data):
    """With few tokens some experts are empty, and a crowded one has several blocks."""
    spaces = family_of(made, "grouped").spaces
    up = data.draw(st.sampled_from(spaces["up"]))
    down = data.draw(st.sampled_from([c for c in spaces["down"] if c["BM"] == up["BM"]]))
    tokens = data.draw(st.sampled_from([2, 9, 40]))
    inputs = made.inputs(tokens, data.draw(st.integers(0, tokens // 2)), data.draw(st.booleans()))
    aligned = functools.partial(align, keeps_others=data.draw(st.booleans()))
    run = functools.partial(
        grouped.run, made.experts, up, down, align=aligned, allocate=full_of_nans, overlap=False
    )
    limit = 0.12 if made.scales else 3 * torch.finfo(made.dtype).eps
    assert_computes(made, run, inputs, data.draw(st.booleans()), limit)


def full_of_nans(buffers, like):
    return [torch.full(shape, torch.nan).to(dtype) for shape, dtype in buffers]


def test_an_id_beyond_the_experts_reads_no_weights():
    made = MadeUp(64, 64)
    hidden, weights, ids = made.inputs(2)
    ids[1] = made.ids
    (candidate, _) = family_of(made, "decode").widest()
    run = functools.partial(decode.run, made.experts, candidate.up, candidate.down, overlap=False)
    assert_computes(made, run, (hidden, weights, ids), False, 0.01)


def test_in_float16_the_grouped_kernel_weighs_an_output_before_it_can_overflow():
    made = MadeUp(64, 64)
    made.experts.down.values.mul_(2**13)
    made._down *= 2**13
    hidden, weights, ids = made.inputs(9)
    hidden *= 3
    assert made.expected(hidden, weights, ids).abs().max() > torch.finfo(torch.float16).max
    (candidate, _) = family_of(made, "grouped").widest()
    run = functools.partial(
        grouped.run, made.experts, candidate.up, candidate.down, align=align, overlap=False
    )
    assert_computes(made, run, (hidden, weights / 100, ids), False, 0.01)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m._replace(values=m.values.view(torch.uint8)), "held as torch.uint8"),
        (lambda m: m._replace(scales=None), "held as torch.float8"),
        (lambda m: m._replace(values=m.values.mT.contiguous().mT), "not contiguous"),
        (lambda m: m._replace(scales=m.scales.int()), "scales are padded or packed"),
        (lambda m: m._replace(scales=m.scales.repeat(1, 1, 2)), "scales are padded or packed"),
        (lambda m: m._replace(block=(96, 64)), "spans both"),
        (lambda m: m._replace(bias=torch.zeros(3, 64)), "biases are not one for each row"),
    ],
)
def test_weights_that_would_be_misread_are_refused(change, reason):
    made = MadeUp(64, 64, scales=(64, 64))
    hidden = made.inputs(1)[0]
    made.experts.verify(hidden)
    with pytest.raises(UnsupportedError, match=reason):
        made.experts._replace(up=change(made.experts.up)).verify(hidden)
