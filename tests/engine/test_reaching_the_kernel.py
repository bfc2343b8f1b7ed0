"""A winner reaches the kernel that it was timed on, and no other."""

import os

import pytest
import torch

from moe_autotune.engine.description import known_engines
from moe_autotune.measure.inputs import Inputs
from moe_autotune.records import Decision, LayerShape
from tests.engine.checkpoints import CONFIGS
from tests.engine.engine import NAME
from tests.engine.forks import forked
from tests.engine.test_layers import TOKENS, Model, assert_close, inputs, launches_of, tune
from tests.samples import candidate

VLLM_ONLY, SGLANG_ONLY = pytest.mark.only("vllm"), pytest.mark.only("sglang")


def environment_of(model):
    (group,) = model.groups(TOKENS)
    return group.environment


@forked
def test_winners_outlive_a_reload_of_the_weights(tmp_path):
    model, winner = Model(tmp_path), candidate(n=16)
    layer, untuned = model.add(), model.add(inter=64)
    model.groups(TOKENS)[0].install({TOKENS: winner})
    for each in (layer, untuned):
        model.reload(each)
    assert launches_of(lambda: model.serve(layer, *inputs()))[1] == [dict(winner.up)] * 2
    assert dict(winner.up) not in launches_of(lambda: model.serve(untuned, *inputs()))[1]


@VLLM_ONLY
@pytest.mark.parametrize(
    ("weights", "variable", "value", "switches"),
    [
        (None, "VLLM_TRITON_USE_TD", "1", ["VLLM_TRITON_USE_TD=1"]),
        (None, "VLLM_TRITON_USE_TD", "0", []),
        (None, "VLLM_USE_DEEP_GEMM_E8M0", "0", []),
        ("fp8 blocks", "VLLM_TRITON_USE_TD", "1", []),
        ("fp8 blocks", "VLLM_USE_DEEP_GEMM_E8M0", "0", ["VLLM_USE_DEEP_GEMM_E8M0=0"]),
        ("fp8 blocks", "VLLM_USE_DEEP_GEMM", "0", ["VLLM_USE_DEEP_GEMM_E8M0=0"]),
    ],
)
@forked
def test_a_variable_is_in_the_key_where_it_changes_the_kernel(
    tmp_path, weights, variable, value, switches
):
    model = Model(tmp_path)
    model.add(CONFIGS.get(weights))
    usual = environment_of(model)
    os.environ[variable] = value
    changed = environment_of(model)
    assert (usual.switches, changed.switches) == ([], switches)
    assert (changed == usual) == (not switches)


@VLLM_ONLY
@forked
def test_fp8_on_marlin_is_keyed_by_whether_it_has_blocks(tmp_path):
    from vllm import _custom_ops

    model = Model(tmp_path, "marlin")
    _custom_ops.gptq_marlin_repack = lambda b_q_weight, size_k, size_n, **_: torch.zeros(
        (size_k // 16, size_n * 4), dtype=torch.int32
    )
    for weights in ("fp8 per tensor", "fp8 blocks"):
        model.add(CONFIGS[weights], hidden=256)
    whole, in_blocks = model.groups(TOKENS)
    assert whole.shape == in_blocks.shape
    assert whole.environment.switches == []
    assert in_blocks.environment.switches == ["fp8 blocks of 128"]


@SGLANG_ONLY
@forked
def test_the_fused_sum_is_in_the_key_where_sglang_uses_it(tmp_path):
    model = Model(tmp_path, enable_fused_moe_sum_all_reduce=True)
    for topk in (2, 3):
        model.add(topk=topk)
    switches = [group.environment.switches for group in model.groups(TOKENS)]
    assert switches == [[], ["--enable-fused-moe-sum-all-reduce"]]


@SGLANG_ONLY
@forked
def test_a_layer_with_interleaved_weights_is_tuned_apart_from_others_of_its_shape(tmp_path):
    model = Model(tmp_path)
    model.add()
    method = model.add().quant_method
    assert method.w13_swiglu_interleaved is False
    method.w13_swiglu_interleaved = True  # SGLang sets this only on CUDA.
    switches = [group.environment.switches for group in model.groups(TOKENS)]
    assert switches == [[], ["SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"]]


@SGLANG_ONLY
@forked
def test_narrowed_fp8_blocks_limit_the_k_tile_by_their_depth(tmp_path):
    from sglang.srt.layers.quantization import fp8

    model = Model(tmp_path)
    # These are the blocks of Qwen3-30B-A3B at TP8, where a shard is 96 wide.
    fp8._is_cpu, fp8._tp_refined_moe_block_sizes = False, lambda **_: ([32, 128], [128, 32])
    layer = model.add(CONFIGS["fp8 blocks"], hidden=256, inter=96)
    (group,) = model.groups(TOKENS)
    assert group.shape.quant_block == 32, "the shape keeps the id that it has in released caches"
    assert group.family.is_valid(candidate(k=128)) and not group.family.is_valid(candidate(k=256))
    stock = model.serve(layer, *inputs(hidden=256))
    group.install({TOKENS: candidate(k=128)})
    ours, configs = launches_of(lambda: model.serve(layer, *inputs(hidden=256)))
    assert [config["BLOCK_SIZE_K"] for config in configs] == [128, 32]
    assert_close(ours, stock)


@VLLM_ONLY
def test_vllm_knows_each_advised_backend_for_those_weights():
    from vllm.model_executor.layers.fused_moe.oracle import (
        fp8,
        int8,
        int_wna16,
        mxfp4,
        nvfp4,
        unquantized,
    )

    by_part_of_kind = {
        "mxfp4": mxfp4.map_mxfp4_backend,
        "nvfp4": nvfp4.map_nvfp4_backend,
        "int4": int_wna16.map_wna16_backend,
        "int8": int8.map_int8_backend,
        "fp8": fp8.map_fp8_backend,
        "": unquantized.map_unquantized_backend,
    }
    engine = known_engines()[NAME]
    for kind, name in engine.tunable_backends.items():
        resolve = next(resolve for part, resolve in by_part_of_kind.items() if part in kind)
        assert name.upper() in str(resolve(name))
        shape = LayerShape(8, 2, 128, 128, "bfloat16", quantization=kind)
        assert f"`--moe-backend {name}`" in engine.advice(shape, "another")


@VLLM_ONLY
@forked
def test_triton_is_tuned_at_the_token_counts_for_which_another_backend_falls_back_on_it(tmp_path):
    from vllm.model_executor.layers.fused_moe.experts import triton_cutlass_moe as wrapping

    model = Model(tmp_path)
    layer = model.add(CONFIGS["fp8 per channel"])
    kernel = layer.routed_experts.quant_method.moe_kernel
    # This is vLLM's wrapper as on a B200. CUTLASS needs a GPU, and is never reached here.
    wrapping.CutlassExpertsFp8 = type(kernel.fused_experts)
    wrapper = wrapping.TritonOrCutlassExperts(
        kernel.fused_experts.moe_config, kernel.fused_experts.quant_config
    )
    wrapper.is_sm100, kernel.impl.fused_experts = True, wrapper
    (group,) = model.groups(64)
    assert (group.max_tokens, group.why_untuned) == (wrapping._SM100_TRITON_MAX_M, "")
    assert group.kernel_source == "vllm_triton_or_cutlass_experts"
    stock = model.serve(layer, *inputs())
    (decision,) = tune(model, tmp_path).read(Decision)
    ours, configs = launches_of(lambda: model.serve(layer, *inputs()))
    assert not decision.stock_won and configs == [dict(decision.winner.up)] * 2
    assert_close(ours, stock)
    wrapper.is_sm100 = False
    assert "which is not tuned" in model.groups(64)[0].why_untuned


@SGLANG_ONLY
@forked
def test_padding_is_raced_as_padding_where_sglang_masks_it(tmp_path):
    from types import SimpleNamespace

    from moe_autotune_sglang import counting, symbols

    model = Model(tmp_path)
    model.add()
    (group,) = model.groups(4)
    group.skips_padding, made_up = True, Inputs(group)
    hidden = made_up.hidden(4)
    routing = made_up.routing(hidden, "balanced", real_tokens=3)
    output = group.run(group.stock(4), 0, hidden, routing.weights, routing.ids)
    assert [bool(row.any()) for row in output] == [True, True, True, False]

    def masks(dp, ep, **of_runner):
        symbols.get_parallel = lambda: SimpleNamespace(attn_dp_size=dp, moe_ep_size=ep)
        return counting.masks_padding(SimpleNamespace(**of_runner))

    symbols.dp_skips_padding = lambda: True  # SGLang says so only on CUDA.
    assert [masks(1, 1), masks(1, 2), masks(2, 2), masks(2, 1)] == [False, False, False, True]
    assert not masks(2, 1, moe_skips_dp_pad_rows=False)
