"""The output check on a whole fp8 layer, with the rounding of Hopper's accumulator modelled."""

import functools

import pytest
import torch

from fp8_faults import FAULTS, Call
from fp8_layer import BLOCK, Arithmetic, Fp8Layer
from moe_autotune.backends.backend_curve import why_wrong
from moe_autotune.measure.check import Match, compare_outputs

EXACT, SHORT = Arithmetic(), Arithmetic(short_sums=BLOCK)


@functools.cache
def layer_of(experts=32, topk=8, hidden=256, width=256):
    """The blocks differ in size by up to three times, as those of a backend race do."""
    generator = torch.Generator().manual_seed(0)

    def matrices(rows, depth):
        blocks = (experts, rows // BLOCK, BLOCK, depth // BLOCK, BLOCK)
        sizes = 0.5 + torch.rand((*blocks[:2], 1, blocks[3], 1), generator=generator)
        values = torch.randn(blocks, generator=generator) * sizes / depth**0.5
        return values.view(experts, rows, depth)

    return Fp8Layer(matrices(2 * width, hidden), matrices(hidden, width), topk, blocks=True)


@pytest.mark.parametrize(("tokens", "stocks"), [(1, SHORT), (8192, EXACT)])
def test_each_fault_is_caught_in_an_output_that_would_otherwise_match(tokens, stocks):
    """Among thousands of rows, another arithmetic alone may put one past the limit."""
    layer = layer_of()
    batch = layer.batch(tokens, seed=0)
    call, stock = Call(layer, batch, EXACT, seed=0), layer.parts(batch, stocks).sum(1)
    assert compare_outputs(call.output, stock, "fp8_block") is Match.SAME
    matches = {fault.__name__: compare_outputs(fault(call), stock, "fp8_block") for fault in FAULTS}
    assert matches == dict.fromkeys(matches, Match.DIFFERENT)


def test_two_backends_may_round_their_scales_differently_and_each_fault_is_still_caught():
    layer = layer_of(experts=10, topk=4, hidden=2048, width=128)
    batch = layer.batch(512, seed=0)
    call = Call(layer, batch, Arithmetic(power_of_two_scales=False), seed=0)
    default = [layer.parts(batch, EXACT).sum(1)]
    assert why_wrong([call.output], default, "fp8_block") == ""
    assert all(why_wrong([fault(call)], default, "fp8_block") for fault in FAULTS)


def with_one_element_off(share):
    stock = torch.ones((2, 1024), dtype=torch.bfloat16)
    ours = stock.clone()
    ours[1, 7] += share
    return ours, stock


@pytest.mark.parametrize(
    ("quantization", "within", "beyond"),
    [("fp8", 0.11, 0.13), ("fp8_block", 0.11, 0.13), ("int8", 0.05, 0.07), ("", 0.02, 0.04)],
)
def test_only_fp8_lets_one_element_be_three_times_as_far_off_as_a_row(quantization, within, beyond):
    assert compare_outputs(*with_one_element_off(within), quantization) is Match.SAME
    assert compare_outputs(*with_one_element_off(beyond), quantization) is Match.DIFFERENT


@pytest.mark.parametrize(("two_backends", "within", "beyond"), [(0, 1.03, 1.05), (1, 1.11, 1.13)])
def test_a_row_may_be_off_by_4_percent_or_12_between_backends(two_backends, within, beyond):
    stock = torch.ones((2, 64), dtype=torch.float16)
    compare = functools.partial(compare_outputs, quantization="fp8", two_backends=two_backends)
    assert compare(stock * within, stock) is Match.SAME
    assert compare(stock * beyond, stock) is Match.DIFFERENT
