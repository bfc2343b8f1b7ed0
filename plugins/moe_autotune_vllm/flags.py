"""What vLLM's flags mean for the MoE layers. This module does not import it."""

from collections.abc import Mapping

from moe_autotune.errors import InputError
from moe_autotune.formats.model_config import Hub
from moe_autotune.offline.flags import Flags, ServerFlags, is_true
from moe_autotune.offline.options import read_options
from moe_autotune_vllm import NAME
from moe_autotune_vllm.deployment import deployment_of

OPTIONS = read_options(__package__)
_DEEP_GEMM = "VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM"
_UNDERSTOOD = {
    *("VLLM_BATCH_INVARIANT", *_DEEP_GEMM),
    # These change no layer's shape or backend.
    *("VLLM_LOGGING_LEVEL", "max_model_len", "max_num_seqs", "seed", "kv_cache_dtype"),
    *("kv_offloading_size", "kv_offloading_backend", "enable_return_routed_experts"),
    *("data_parallel_rank", "allow_deprecated_quantization", "sleep_mode_offload_cudagraph"),
}
_GATHERING = ("", "auto", "allgather_reducescatter", "naive")


def read_flags(flags: Flags, variables: Mapping[str, str]) -> ServerFlags:
    tp = flags.number("--tensor-parallel-size")
    dp = flags.number("--data-parallel-size")
    over_experts = flags.is_on("--enable-expert-parallel")
    exchange, graphs = flags.text("--all2all-backend"), flags.json("--compilation-config")
    has_eplb, notes = flags.is_on("--enable-eplb"), []
    reasons = {
        f"ranks exchange tokens inside the layer, by {exchange}": (
            over_experts and dp > 1 and exchange not in _GATHERING
        ),
        "EPLB with redundant experts is not supported": (
            flags.json("--eplb-config").get("num_redundant_experts") and has_eplb
        ),
        "LoRA gives the MoE configs another meaning": flags.is_on("--enable-lora"),
        "elastic EP is not supported": flags.is_on("--enable-elastic-ep"),
        "prefill context parallelism is not supported": (
            flags.number("--prefill-context-parallel-size") > 1
        ),
        "VLLM_BATCH_INVARIANT needs one config for all token counts": (
            variables.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0")
        ),
        "the experts' weights are offloaded to host memory": (
            flags.option("cpu_offload_gb") or flags.option("offload_group_size")
        )
        and not {"--cpu-offload-params", "--offload-params"} & {*flags.passed_over},
    }
    if has_eplb and not over_experts:
        raise InputError("vLLM's --enable-eplb needs --enable-expert-parallel")
    if over_experts and dp > 1 and exchange in ("", "auto"):
        notes.append(
            "on a B200, vLLM may choose an all-to-all exchange, behind which the plugin does "
            "nothing; `--all2all-backend allgather_reducescatter` can be tuned"
        )
    if has_eplb:
        notes.append("under EPLB no backend is chosen, and redundant experts stop all tuning")
    if draft := flags.json("--speculative-config"):
        notes.append("a draft model's MoE layers, if they differ, are tuned when the server starts")
    ours = flags.json("--additional-config").get(NAME)
    settings = ours if isinstance(ours, dict) else {}
    sizes = flags.numbers("--cudagraph-capture-sizes") or graphs.get("cudagraph_capture_sizes")
    largest = flags.number("--max-cudagraph-capture-size", default=0)
    requests = flags.number("--max-num-seqs", default=0)
    drafted = draft.get("num_speculative_tokens")
    if not (largest or sizes):
        largest = graphs.get("max_cudagraph_capture_size") or 2 * requests * (1 + (drafted or 0))
    named = flags.text("--quantization")
    overridden = flags.json("--quantization-config").get("moe")
    if overridden and not isinstance(overridden, str):
        notes.append(
            "--quantization-config gives the experts a scheme of its own, so this may not hold"
        )
    said = [is_true(variables, name) for name in _DEEP_GEMM if name in variables]
    token = flags.text("--hf-token")
    model, kernels = flags.text("--model"), flags.json("--kernel-config")
    backend = flags.text("--moe-backend") or kernels.get("moe_backend", "auto")
    batch = flags.number("--max-num-batched-tokens", default=0)
    known = kernels | {
        "moe_backend": backend.lower().replace("-", "_"),
        "data_parallel_size": dp,
        "max_num_batched_tokens": batch,
        "max_num_seqs": requests,
    }
    deployment = deployment_of(lambda n: known[n] if n in known else flags.option(n), variables)
    return ServerFlags(
        tp=1 if over_experts else tp * dp,
        ep=tp * dp if over_experts else 1,
        attention_ranks=tp,
        gathered=dp,
        batch=batch,
        graph_sizes=sorted(sizes or ()),
        largest_graph=-1 if flags.is_on("--enforce-eager") else largest,
        dtype=flags.dtype(),
        quantization=overridden if isinstance(overridden, str) else named,
        deployment=deployment,
        overrides=flags.json("--hf-overrides"),
        left_alone=next((reason for reason, holds in reasons.items() if holds), ""),
        settings={key.lower(): value for key, value in settings.items()},
        trust_remote_code=flags.is_on("--trust-remote-code"),
        api_key=flags.text("--api-key") or variables.get("VLLM_API_KEY", ""),
        model=next(iter(flags.positional), model),
        hub=Hub.of(variables, flags.text("--revision"), "" if token == "True" else token),
        backend_by_variables={"fp8_block": "deep_gemm"} if said and all(said) else {},
        refuses_split_blocks=dp == 1,
        notes=[*notes, *flags.doubts(variables, _UNDERSTOOD)],
        passed_over=flags.passed_over,
    )
