"""What only SGLang has: flags, the source of Marlin's op, and its own idea of a step."""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from moe_autotune.errors import UnsupportedError
from moe_autotune.families import marlin
from moe_autotune.families.base import H100
from moe_autotune.records import LayerShape
from moe_autotune.settings import Mode, Settings, load_settings
from tests.engine.forks import forked, run

pytestmark = pytest.mark.only("sglang")


def settings_after(*flags):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    sys.argv[1:] = ["--model-path", "dummy", *map(str, flags)]
    load_plugins()
    prepare_server_args(sys.argv[1:])
    return load_settings()


@forked
def test_flags_beat_variables_and_reach_the_schedulers(tmp_path):
    os.environ.update(MOE_AUTOTUNE_BUDGET="5", MOE_AUTOTUNE_WORKLOAD="decode")
    flags = ("--moe-autotune-budget=90", "--moe-autotune-mode", "use")
    chosen = settings_after(*flags, "--moe-autotune-cache", tmp_path / "c")
    assert (chosen.budget_s, chosen.mode, chosen.workload) == (90, Mode.USE, "decode")
    assert chosen.cache == tmp_path / "c"


@forked
def test_a_config_file_may_hold_the_flag(tmp_path):
    (tmp_path / "server.yaml").write_text("moe-autotune: true\nmoe-autotune-budget: 7\n")
    assert settings_after("--config", tmp_path / "server.yaml").budget_s == 7


@forked
def test_the_switch_overrides_the_flag():
    os.environ["MOE_AUTOTUNE"] = "0"
    assert settings_after("--moe-autotune") is None


def test_marlins_candidates_are_within_the_limits_in_the_ops_source():
    """vLLM's wheel has no source of its build, which has these tiles and 128 x 64 besides."""
    import sglang

    source = next(Path(sglang.__file__).parent.rglob("moe_wna16_marlin.cuh")).read_text()
    sizes = {int(size) for size in re.findall(r"if \(moe_block_size == (\d+)\)", source)}
    tiles = {
        batch: {(int(k), int(n)) for k, n in re.findall(r"\{(\d+), (\d+), \d+\}", table)}
        for batch, table in re.findall(r"(\w+)_batch_thread_configs\[\] = (.*?);", source, re.S)
    }
    shape = LayerShape(256, 6, 4096, 256, "bfloat16", quantization="int4_wo")
    space = marlin.MarlinFamily(shape, H100, has_tiles=True).space([])
    assert {config["block_size_m"] for config in space} == sizes
    for batch, small in (("small", True), ("large", False)):
        tiled = [c for c in space if "thread_k" in c and (c["block_size_m"] <= 16) == small]
        assert {(c["thread_k"], c["thread_n"]) for c in tiled} == tiles[batch] | {(128, 64)}


@pytest.mark.parametrize(
    ("mode", "dp_size", "gathered", "real", "padded"),
    [
        ("DECODE", 1, None, 3, 8),
        ("EXTEND", 1, None, 3, 4),
        ("DECODE", 2, None, 16, 16),  # under DP attention, padding counts as real
        ("IDLE", 2, 64, 64, 64),
    ],
)
@forked
def test_a_step_under_a_graph_counts_at_the_graphs_size(mode, dp_size, gathered, real, padded):
    """No graph can be captured without a device, so these are the runners' fields after one."""
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from moe_autotune_sglang.counting import Steps

    runner = SimpleNamespace(
        decode_cuda_graph_runner=SimpleNamespace(bs=4, captured_req_width=2),
        prefill_cuda_graph_runner=SimpleNamespace(capture_num_tokens=[4, 8, 16, 32]),
    )
    batch = SimpleNamespace(
        rids=["a"], forward_mode=ForwardMode[mode], input_ids=[0] * 3, global_dp_buffer_len=gathered
    )
    steps = Steps(runner, dp_size, warms_up=False)
    assert steps.tokens(SimpleNamespace(can_run_graph=True), (batch,), {}) == (real, padded)
    if dp_size > 1:
        batch.original_global_num_tokens_cpu = [3, 2]
        masked = Steps(runner, dp_size, warms_up=False, masks_padding=True)
        assert masked.tokens(SimpleNamespace(can_run_graph=True), (batch,), {}) == (5, padded)


def test_a_process_that_runs_no_model_does_not_import_the_model_runner():
    code = (
        "import sys, moe_autotune_sglang as plugin; plugin.register();"
        "from moe_autotune_sglang.symbols import MODEL_RUNNER_MODULE as name;"
        "print('imported', name in sys.modules)"
    )
    exit_code, output = run([sys.executable, "-c", code], {**os.environ, "MOE_AUTOTUNE": "1"})
    assert exit_code == 0 and output.endswith("imported False\n"), output


@forked
def test_a_server_that_persists_its_graphs_is_left_alone(tmp_path):
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    from moe_autotune_sglang.scheduler import attach

    def runner(persistence):
        arguments = SimpleNamespace(cuda_graph_persistence=persistence)
        return SimpleNamespace(device="cpu", server_args=arguments)

    arguments = ServerArgs(model_path="dummy", device="cpu")
    publish(arguments, role="scheduler", ranks=SpawnRanks(0, gpu_id=0))
    assert attach(runner(arguments.cuda_graph_persistence), Settings(tmp_path / "cache"))
    with pytest.raises(UnsupportedError, match="--cuda-graph-persistence"):
        attach(runner("load"), Settings(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("backend", "method", "fp4_experts", "takes_logits"),
    [
        ("TRITON", "Renormalize", False, False),
        ("FLASHINFER_TRTLLM", "Renormalize", False, True),
        ("FLASHINFER_TRTLLM", "Unspecified", False, False),
        ("FLASHINFER_MXFP4", "Renormalize", False, True),
        ("FLASHINFER_MXFP4", "Renormalize", True, False),
    ],
)
@forked
def test_a_kernel_is_given_the_logits_where_sglangs_router_passes_them_on(
    tmp_path, backend, method, fp4_experts, takes_logits
):
    import torch
    from sglang.srt.layers.moe.topk import TopK
    from sglang.srt.layers.moe.utils import MoeRunnerBackend, RoutingMethodType

    from tests.engine.layers_sglang import Model

    model = Model(tmp_path)
    router = TopK(model.add().top_k, layer_id=0, is_fp4_experts=fp4_experts)
    router.bind_runner_backend(
        MoeRunnerBackend[backend], routing_method_type=RoutingMethodType[method]
    )
    model.layers.append(router)
    (layer,) = model.groups(4)[0].layers
    logits = torch.randn(4, 4)
    weights, _ = layer.select(torch.zeros(4, 128, dtype=torch.float16), logits)
    assert (weights.shape == logits.shape) is takes_logits


@pytest.mark.parametrize("masks", [False, True])
@forked
def test_a_start_races_padding_as_padding_only_where_it_is_masked(tmp_path, masks):
    from moe_autotune_sglang import scheduler
    from tests.engine.layers_sglang import Model

    model = Model(tmp_path, chunked_prefill_size=8)
    model.add()
    scheduler.masks_padding = lambda runner: masks  # SGLang masks only on CUDA, under DP.
    runner = SimpleNamespace(model=model.layers, device="cpu", is_draft_worker=False)
    (group,) = scheduler._find_groups(runner)
    assert group.skips_padding is masks


@forked
def test_deep_gemm_is_raced_with_the_free_memory_that_a_server_has(tmp_path):
    import torch
    from sglang.srt.layers.moe.moe_runner import deep_gemm

    from moe_autotune_sglang.contestant import _limit_deep_gemm
    from tests.engine.layers_sglang import Model

    Model(tmp_path, mem_fraction_static=0.75)
    os.environ["SGLANG_DEEPGEMM_MASKED_MEMORY_BUDGET_FRACTION"] = "1"
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(total_memory=80 << 30)
    _limit_deep_gemm(SimpleNamespace(device=torch.device("cuda")))
    assert deep_gemm._masked_standard_layout_memory_budget_bytes == 20 << 30
