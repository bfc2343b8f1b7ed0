"""What vLLM's flags mean for the MoE layers. This module does not import it."""

from collections.abc import Mapping

from moe_autotune.errors import InputError
from moe_autotune.offline.flags import Flags, ServerFlags
from moe_autotune_vllm import NAME
from moe_autotune_vllm.deployment import deployment_of

_GATHERING = ("", "auto", "allgather_reducescatter", "naive")


def read_flags(flags: Flags, variables: Mapping[str, str]) -> ServerFlags:
    tp = flags.number("--tensor-parallel-size", "-tp")
    dp = flags.number("--data-parallel-size", "-dp")
    over_experts = flags.is_on("--enable-expert-parallel", "-ep")
    exchange, graphs = flags.text("--all2all-backend"), flags.json("--compilation-config", "-cc")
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
            flags.number("--prefill-context-parallel-size", "-pcp") > 1
        ),
        "VLLM_BATCH_INVARIANT needs one config for all token counts": (
            variables.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0")
        ),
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
    if flags.json("--speculative-config", "-sc"):
        notes.append("a draft model's MoE layers, if they differ, are tuned when the server starts")
    ours = flags.json("--additional-config").get(NAME)
    settings = ours if isinstance(ours, dict) else {}
    sizes = flags.numbers("--cudagraph-capture-sizes") or graphs.get("cudagraph_capture_sizes")
    largest = flags.number("--max-cudagraph-capture-size", default=0)
    model, kernels = flags.text("--model"), flags.json("--kernel-config")
    backend = flags.text("--moe-backend") or kernels.get("moe_backend", "auto")
    batch = flags.number("--max-num-batched-tokens", default=0)
    known = kernels | {
        "moe_backend": backend.lower().replace("-", "_"),
        "data_parallel_size": dp,
        "max_num_batched_tokens": batch,
        "max_num_seqs": flags.number("--max-num-seqs", default=0),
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
        quantization=flags.text("--quantization", "-q"),
        deployment=deployment,
        overrides=flags.json("--hf-overrides"),
        left_alone=next((reason for reason, holds in reasons.items() if holds), ""),
        notes=notes,
        settings={key.lower(): value for key, value in settings.items()},
        trust_remote_code=flags.is_on("--trust-remote-code"),
        tokenizer=flags.text("--tokenizer"),
        api_key=flags.text("--api-key") or variables.get("VLLM_API_KEY", ""),
        model=next(iter(flags.positional), model),
        passed_over=flags.passed_over,
    )
