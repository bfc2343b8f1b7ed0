"""What vLLM's options mean for the advice on a backend. This module does not import it."""

from collections.abc import Mapping

from moe_autotune.backends.swaps import OTHER_RANKS, UPDATES, why_fixed_by
from moe_autotune.server import Deployment, Option

_HUMMING = ("INPUT_QUANT_CONFIG", "ONLINE_QUANT_CONFIG", "USE_F16_ACCUM")
_MONOKERNEL = "--monokernel reads the weights in the layout of the engine's backend"
_FIXED_BY = {
    "enable_eplb": "not every backend supports EPLB",
    "model_share_config": "the peers that copy this server's weights expect the engine's backend",
    "monokernel": _MONOKERNEL,
    "weight_transfer_config": UPDATES,
    "worker_extension_cls": UPDATES,
}
"""The options under which no other backend is advised, each with the reason."""


def deployment_of(option: Option, variables: Mapping[str, str]) -> Deployment:
    overrides = option("quantization_config")
    reasons = {
        OTHER_RANKS: (option("data_parallel_size") or 1) > 1,
        # An object of vLLM's says whether it reaches the MoE layers. A flag is taken to do so.
        "the server's quantization config sets arithmetic that a race does not see": (
            getattr(overrides, "moe", overrides) or getattr(overrides, "targets", None)
        ),
        "a VLLM_HUMMING variable gives one backend other arithmetic": any(
            variables.get(f"VLLM_HUMMING_{name}", "0") not in ("", "0") for name in _HUMMING
        ),
        _MONOKERNEL: "latency_specialized" in str(option("additional_config")),
    }
    only_prefills = "kv_producer" in str(option("kv_transfer_config"))
    return Deployment(
        backend=option("moe_backend") or Deployment.backend,
        largest_batch=option("max_num_batched_tokens") or 0,
        requests=0 if only_prefills else option("max_num_seqs") or 0,
        why_fixed=why_fixed_by(reasons, _FIXED_BY, option),
    )
