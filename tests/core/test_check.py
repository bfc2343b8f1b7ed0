import pytest
import torch

from moe_autotune.measure.check import Match, compare_outputs


@pytest.fixture(params=[torch.float16, torch.bfloat16])
def outputs(request):
    """One product, summed in two orders."""
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(size, generator=generator) for size in ((600, 512), (512, 256)))
    by_tiles = sum(left[:, k : k + 32] @ right[k : k + 32] for k in range(0, 512, 32))
    return (by_tiles / 22).to(request.param), (left @ right / 22).to(request.param)


def test_another_order_of_summation_matches(outputs):
    assert not torch.equal(*outputs)
    assert compare_outputs(*outputs) is Match.SAME


@pytest.mark.parametrize(
    "spoil",
    [
        lambda ours: ours[599, 32:48].zero_(),
        lambda ours: ours[0, 0].fill_(torch.nan),
        lambda ours: ours[7, 7].add_(0.5),
        lambda ours: ours.mul_(1.03),
    ],
    ids=["one skipped tile", "one NaN", "one wrong element", "a wrong scale"],
)
def test_a_small_fault_in_a_large_batch_is_found(outputs, spoil):
    spoil(outputs[0])
    assert compare_outputs(*outputs) is Match.DIFFERENT


def test_a_row_of_small_values_is_held_to_its_own_scale(outputs):
    ours, stock = outputs
    stock[3] *= 0.001
    ours[3] = 0
    assert compare_outputs(ours, stock) is Match.DIFFERENT


@pytest.mark.parametrize("value", [0, 1e-7, torch.inf, torch.nan])
def test_an_output_that_vanishes_or_overflows_proves_nothing(value):
    output = torch.full((4, 64), value, dtype=torch.float16)
    assert compare_outputs(output, output) is Match.UNKNOWN


@pytest.mark.parametrize("quantization", ["fp8", "fp8_block", "int8", "int8_block"])
def test_quantized_activations_may_round_the_other_way_but_no_tile_may_be_missing(quantization):
    generator = torch.Generator().manual_seed(0)
    inner = torch.randn(2, 64, 1024, generator=generator).prod(0).bfloat16()
    weights = torch.randn(1024, 4096, generator=generator) / 32

    def down(values):
        scale = values.float().abs().amax(1, keepdim=True)
        if quantization.startswith("fp8"):
            rounded = (values / scale * 448).to(torch.float8_e4m3fn).float() / 448
        else:
            rounded = (values / scale * 127).round() / 127
        return (rounded * scale @ weights).half()

    # Another order of summation leaves some of the first GEMM's results one step away.
    steps = torch.randint(-1, 2, inner.shape, generator=generator, dtype=torch.int16)
    stock, ours = down(inner), down((inner.view(torch.int16) + steps).view(torch.bfloat16))
    assert compare_outputs(ours, stock) is Match.DIFFERENT
    assert compare_outputs(ours, stock, quantization) is Match.SAME
    ours[5, :16] = 0
    assert compare_outputs(ours, stock, quantization) is Match.DIFFERENT
