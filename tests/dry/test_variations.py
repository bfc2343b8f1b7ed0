"""Other weights, GPUs and layouts on the engine's CUDA path. `make test-full` runs these."""

import pytest

from moe_autotune.records import Decision, Routing
from tests import ENGINE_NAME
from tests.dry.starts import ONLY_NCCL, quantized, start
from tests.engine.checkpoints import CONFIGS

pytestmark = pytest.mark.full

_TWO_RANKS = {
    "vllm": {
        "tensor_parallel_size": 2,
        "disable_custom_all_reduce": True,
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
    },
    "sglang": {"tp_size": 2, "disable_custom_all_reduce": True},
}
_EP = {"vllm": {"enable_expert_parallel": True}, "sglang": {"ep_size": 2}}


def assert_serves_our_kernels(started):
    in_graphs = started.kernels_served(replayed=True)
    assert in_graphs[1] == "decode" and "grouped" in in_graphs.values(), in_graphs


def assert_sound(started):
    assert started.summary["decided"] == started.summary["planned"] != []
    started.assert_serves_its_decisions()
    assert started.summary["compiled_while_serving"] == 0
    assert started.notes.of("broke_rule") == []


def test_fp8_blocks_with_routing_sampled(tmp_path):
    model = quantized(tmp_path, CONFIGS["fp8 blocks"])
    # Only a few steps are sampled each second, and SGLang is killed without a last save.
    started = start(tmp_path, {"MOE_AUTOTUNE_ROUTING": "1"}, model, new_tokens=300)
    assert_sound(started)
    assert_serves_our_kernels(started)
    assert {d.shape.quantization for d in started.cache.read(Decision)} == {"fp8_block"}
    # The ids are whatever the memory held, but the steps that were sampled are real.
    assert started.cache.read(Routing)


@pytest.mark.only("vllm")
def test_marlin_int4_on_an_a100(tmp_path):
    """The SGLang that installs with its CUDA kernels has no hook point for Marlin."""
    model = quantized(tmp_path, CONFIGS["int4 GPTQ"] | {"group_size": 128}, dtype="float16")
    started = start(tmp_path, {"DRY_GPU": "a100"}, model, (4, 8, 16, 64), moe_backend="marlin")
    assert_sound(started)
    decided = {(d.winner.family, d.environment.device) for d in started.cache.read(Decision)}
    assert decided == {("marlin", "Dry A100-SXM4-80GB")}


@pytest.mark.only("sglang")
def test_torch_compile_keeps_our_kernels(tmp_path):
    """vLLM's other starts have torch.compile and piecewise graphs, as those are its defaults."""
    # SGLang cannot compile Qwen3's attention, so this is a Mixtral with the same experts.
    sizes = {"num_local_experts": 128, "intermediate_size": 768, "head_dim": 64}
    model = quantized(
        tmp_path, None, architectures=["MixtralForCausalLM"], model_type="mixtral", **sizes
    )
    # The compiler copies a layer's KV cache while it tunes, so that must be small.
    options = {"enable_torch_compile": True, "torch_compile_max_bs": 2, "max_total_tokens": 4096}
    started = start(tmp_path, {}, model, **options)
    assert_sound(started)
    # At one token, SGLang compiles plain torch in place of any backend.
    assert started.summary["served"][2] == "moe_autotune_decode"
    assert started.kernels_served(replayed=False) == {110: "grouped"}


@pytest.mark.parametrize("ep", [False, True])
def test_two_ranks_on_two_devices_share_the_race_and_serve_the_same_winners(tmp_path, ep):
    options = _TWO_RANKS[ENGINE_NAME] | (_EP[ENGINE_NAME] if ep else {})
    started = start(tmp_path, {"DRY_GPU_COUNT": "2", **ONLY_NCCL}, **options)
    assert_sound(started)
    assert_serves_our_kernels(started)
    assert started.log.count(f"EP{1 + ep}, our kernels] for up to") == 2
    served = {}
    for note in started.notes.while_serving("ran"):
        served.setdefault(note["process"], set()).update(map(repr, note["runs"]))
    first, second = served.values()
    assert first == second
    assert {note["device"] for note in started.notes.of("warmed_up")} == {0, 1}
