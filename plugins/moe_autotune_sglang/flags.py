"""What SGLang's flags mean for the MoE layers. This module does not import it."""

from collections.abc import Mapping

from moe_autotune.errors import InputError
from moe_autotune.formats.model_config import Hub
from moe_autotune.offline.flags import Flags, ServerFlags, is_true
from moe_autotune.offline.options import read_options
from moe_autotune.settings import NAMES
from moe_autotune_sglang import FLAG
from moe_autotune_sglang.deployment import deployment_of

OPTIONS = read_options(__package__)
_UNDERSTOOD = {
    # These change no layer's shape or backend.
    *("SGLANG_CACHE_DIR", "context_length", "mem_fraction_static", "max_total_tokens", "page_size"),
    *("nnodes", "mamba_full_memory_ratio", "max_mamba_cache_size", "weight_loader_disable_mmap"),
    *("mm_feature_transport", "enable_return_routed_experts", "moe_dense_tp_size"),
}


def read_flags(flags: Flags, variables: Mapping[str, str]) -> ServerFlags:
    """SGLang's TP size counts all ranks, and its other sizes divide those."""
    is_bare = flags.positional and not flags.passed_over
    ranks = flags.number("--tp-size")
    ep = flags.number("--ep-size")
    copies = flags.number("--moe-dp-size")
    replicas = flags.number("--dp-size")
    dp = flags.number("--attn-dp-size")
    dp = max(dp, replicas) if flags.is_on("--enable-dp-attention") else dp
    cp = flags.number("--attn-cp-size")
    if (exchange := flags.text("--moe-a2a-backend")) not in ("", "none"):
        ep = ranks
    for name, size in (("expert", ep * copies), ("data", dp * cp)):
        if ranks % size:
            raise InputError(
                f"SGLang's --tp {ranks} counts all of a server's GPUs, "
                f"so the {name}-parallel size, {size}, must divide it"
            )
    if min(ep, copies) > 1 and ep * copies != ranks:
        raise InputError("SGLang needs --ep times --moe-dp-size to equal --tp")
    is_deterministic = is_true(variables, "SGLANG_ENABLE_DETERMINISTIC_INFERENCE")
    reasons = {
        f"ranks exchange tokens inside the layer, by {exchange}": exchange not in ("", "none"),
        "EPLB with redundant experts is not supported": flags.number(
            "--ep-num-redundant-experts", default=0, least=0
        ),
        "LoRA gives the MoE configs another meaning": (
            flags.is_on("--enable-lora") or flags.values("--lora-paths")
        ),
        "deterministic inference needs one config for all token counts": (
            flags.is_on("--enable-deterministic-inference") or is_deterministic
        ),
        "the experts' weights are not all on the GPU": flags.option("cpu_offload_gb"),
        "elastic EP is not supported": flags.text("--elastic-ep-backend") not in ("", "none"),
        "restored graphs hold other configs": flags.text("--cuda-graph-persistence"),
        "SGLang loads no plugins in the schedulers that it runs on Ray": flags.is_on("--use-ray"),
        "--startup-weight-load-mode overlap loads the weights after tuning": (
            flags.text("--startup-weight-load-mode") == "overlap"
        ),
    }
    notes = ["given only a model, SGLang may take its flags from its Cookbook"] if is_bare else []
    if flags.is_on("--enable-dp-attention"):
        notes.append("SGLang 1.0 refuses --enable-dp-attention, and has --attn-dp-size for it")
    if flags.is_on("--enable-eplb"):
        notes.append("under EPLB no backend is chosen, and redundant experts stop all tuning")
    if flags.text("--speculative-algorithm"):
        notes.append("a draft model's MoE layers, if they differ, are tuned when the server starts")
    chunk = flags.number("--chunked-prefill-size", default=0, least=-1)
    unchunked = flags.number("--max-prefill-tokens", default=16384) * dp
    largest = flags.number("--cuda-graph-max-bs-decode", default=0)
    settings = {name: flags.values(f"{FLAG}-{name}") for name in NAMES}
    model, batch = flags.text("--model-path"), unchunked if chunk < 0 else chunk
    known = {
        "model_path": next(iter(flags.positional), model),
        "moe_runner_backend": flags.text("--moe-runner-backend"),
        "max_running_requests": flags.number("--max-running-requests", default=0),
        **{"attn_dp_size": dp, "attn_cp_size": cp, "moe_dp_size": copies},
    }
    deployment = deployment_of(lambda n: known[n] if n in known else flags.option(n), batch)
    return ServerFlags(
        tp=ranks // ep // copies,
        ep=ep,
        attention_ranks=ranks // dp // cp,
        gathered=dp,
        batch=batch // dp,
        graph_sizes=sorted(flags.numbers("--cuda-graph-bs-decode")),
        largest_graph=-1
        if flags.is_on("--disable-decode-cuda-graph", "--disable-cuda-graph")
        else largest,
        dtype=flags.dtype(),
        quantization=flags.text("--quantization"),
        deployment=deployment,
        overrides=flags.json("--json-model-override-args"),
        left_alone=next((reason for reason, holds in reasons.items() if holds), ""),
        settings={name: values[0] for name, values in settings.items() if values},
        trust_remote_code=flags.is_on("--trust-remote-code"),
        api_key=flags.text("--api-key"),
        model=next(iter(flags.positional), model),
        hub=Hub.of(variables, flags.text("--revision")),
        notes=[*notes, *flags.doubts(variables, _UNDERSTOOD)],
        passed_over=[name for name in flags.passed_over if name != FLAG],
        shares_usual_batch=True,
    )
