"""What SGLang's options mean for the advice on a backend. This module does not import it."""

from pathlib import Path

from moe_autotune.backends.swaps import OTHER_RANKS, UPDATES, why_fixed_by
from moe_autotune.server import Deployment, Option

_HAS_PEERS = "the peers that copy this server's weights expect the engine's backend"
_OFFLOADS = "the experts' weights are not all on the GPU"
_FIXED_BY = {
    "enable_eplb": "not every backend supports EPLB",
    "ep_num_redundant_experts": "not every backend supports EPLB",
    "rl_on_policy_target": "not every backend is deterministic",
    "cuda_graph_persistence": "the saved graphs hold the kernels of the engine's backend",
    "enforce_shared_experts_fusion": "not every backend can fuse the shared experts",
    "kt_weight_path": _OFFLOADS,
    "remote_instance_weight_loader_start_seed_via_transfer_engine": _HAS_PEERS,
    "modelexpress_config": _HAS_PEERS,
    "checkpoint_engine_wait_weights_before_ready": UPDATES,
    "enable_memory_saver": UPDATES,
    "custom_weight_loader": UPDATES,
    "enable_dp_attention": OTHER_RANKS,
}
"""The options under which no other backend is advised, each with the reason.

Those under which the plugin leaves the whole server alone, such as LoRA, are not repeated here.
"""


def deployment_of(option: Option, largest_batch: int) -> Deployment:
    path = str(option("model_path"))
    reasons = {
        "ranks exchange tokens inside the layer": option("moe_a2a_backend") not in (None, "none"),
        OTHER_RANKS: any(
            (option(name) or 1) > 1 for name in ("attn_dp_size", "attn_cp_size", "moe_dp_size")
        ),
        _OFFLOADS: option("dwdp_size") not in (None, 0, 1),
        "--flashinfer-mxfp4-moe-precision gives one backend other arithmetic": (
            option("flashinfer_mxfp4_moe_precision") not in (None, "default")
        ),
        "the model's path selects a loader that may hold another backend's layout": (
            "://" in path or Path(path).suffix == ".gguf"
        ),
        "the weight cache holds the layout of the engine's backend": (
            option("weight_cache_mode") not in (None, "off")
        ),
    }
    only_prefills = option("disaggregation_mode") == "prefill"
    return Deployment(
        backend=option("moe_runner_backend") or Deployment.backend,
        largest_batch=largest_batch,
        requests=0 if only_prefills else option("max_running_requests") or 0,
        has_draft=bool(
            option("speculative_algorithm") and not option("speculative_moe_runner_backend")
        ),
        why_fixed=why_fixed_by(reasons, _FIXED_BY, option),
    )
