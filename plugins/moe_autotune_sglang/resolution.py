"""Gives a server the backend that the cache has chosen, while the launcher resolves its options.

The choice is for the whole model, because SGLang reads its backend in many places.
"""

import base64
import functools
import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_autotune import log
from moe_autotune.engine.boundary import KEEPING, keeping_the_backend
from moe_autotune.errors import UnsupportedError
from moe_autotune.records import DEFAULT_BACKEND
from moe_autotune.settings import BackendPolicy, Settings
from moe_autotune_sglang import NAME, symbols

if TYPE_CHECKING:
    from moe_autotune.backends.checkpoint import Checkpoint
    from moe_autotune.backends.loading import Deployment, Swap
    from moe_autotune.engine.group import LayerGroup

_STEP = "handle_model_specific_adjustments"
"""The step of resolution that first gives `auto` a meaning. Safety checks come after it."""
_OUTCOME = "_MOE_AUTOTUNE_BACKEND"
"""The variable in which the schedulers inherit what the launcher has chosen."""
PLAIN_LOADERS = (
    *("auto", "safetensors", "pt", "npcache", "mistral"),
    *("fastsafetensors", "instanttensor", "runai_streamer", "dummy"),
)
"""The load formats that fill a layer as a checkpoint has it, for its backend to lay out."""
_HAS_PEERS = "the peers that copy this server's weights expect the engine's backend"
_MAX_PREFILL_TOKENS = 16384
"""SGLang's default for that option, which it applies only after this step."""
_FIXED_BY = {
    "enable_lora": "LoRA has backends of its own",
    "lora_paths": "LoRA has backends of its own",
    "enable_eplb": "not every backend supports EPLB",
    "ep_num_redundant_experts": "not every backend supports EPLB",
    "elastic_ep_backend": "not every backend supports elastic EP",
    "enable_deterministic_inference": "not every backend is deterministic",
    "rl_on_policy_target": "not every backend is deterministic",
    "cuda_graph_persistence": "the saved graphs hold the kernels of the engine's backend",
    "enforce_shared_experts_fusion": "not every backend can fuse the shared experts",
    "kt_weight_path": "the experts' weights are not all on the GPU",
    "remote_instance_weight_loader_start_seed_via_transfer_engine": _HAS_PEERS,
    "modelexpress_config": _HAS_PEERS,
    "checkpoint_engine_wait_weights_before_ready": "the weights are loaded after the warmup",
    "use_ray": "SGLang loads no plugins in the schedulers that it runs on Ray",
    "enable_dp_attention": "the backend decides how data-parallel ranks exchange tokens",
}
"""The options under which the backend is never chosen, each with the reason."""

_settings: list[Settings] = []


def hook_resolution(settings: Settings) -> None:
    """A later call replaces the settings, as our flags are parsed after the plugin is loaded."""
    if not _settings and not _why_no_hook():
        with keeping_the_backend():
            symbols.register_resolution_hook(_STEP)(_resolve)
    _settings[:] = [settings]


def launchers_swap() -> "Swap | None":
    """In a scheduler: returns what the launcher has chosen. The first rank ends its probation."""
    import torch.distributed as dist

    packed = os.environ.get(_OUTCOME)
    swap: Swap | None = pickle.loads(base64.b64decode(packed)) if packed else None
    if swap and dist.is_initialized() and dist.get_rank():
        swap.probation.entry = ""
    return swap


def check_backend(
    settings: Settings, swap: "Swap | None", find: Callable[[], Sequence["LayerGroup"]]
) -> None:
    """In the first scheduler, after graph capture: check that the chosen backend really runs."""
    if _OUTCOME not in os.environ and settings.backend is BackendPolicy.BEST and find():
        why = _why_no_hook() or "the options were resolved before the plugin was loaded"
        log.warn_once(f"{KEEPING}, because {why}")
    # SGLang may take a name and silently run another kernel.
    if (
        swap
        and find()
        and swap.chosen.kernel not in (g.kernel_source for g in find() if g.runs_alone)
    ):
        swap.probation.fail()
        log.warn_once(
            f"the chosen backend does not run on {swap.chosen.kernel} here, as it did in its "
            "race; later starts keep the engine's backend"
        )


class Resolution:
    """Notes what a server's launcher would know when it chooses the backend."""

    def __init__(self) -> None:
        self.checkpoint: Checkpoint | None = None
        self.why_fixed = _why_no_hook()
        if not self.why_fixed:
            symbols.register_resolution_hook(_STEP)(self._note)

    def _note(self, arguments: Any, previous: Callable[[Any], None]) -> None:
        self.checkpoint = _checkpoint(arguments)
        self.why_fixed = why_fixed(symbols.resolving_view(arguments))
        previous(arguments)


def why_fixed(options: Any) -> str:
    """Returns why this server's backend must not be chosen for it, or "" if it may be."""
    option = functools.partial(getattr, options)
    # SGLang lets the model's path decide the load format, but only later in its resolution.
    loader = (symbols.load_format_of_path or _format_by_name)(options.model_path)
    loader = loader or options.load_format
    reasons = {
        f"--moe-runner-backend names {options.moe_runner_backend}": (
            options.moe_runner_backend != DEFAULT_BACKEND
        ),
        "ranks exchange tokens inside the layer": options.moe_a2a_backend not in (None, "none"),
        "the backend decides how data-parallel ranks exchange tokens": any(
            (option(name, 1) or 1) > 1 for name in ("attn_dp_size", "attn_cp_size", "moe_dp_size")
        ),
        "the experts' weights are not all on the GPU": (option("dwdp_size", 1) or 1) > 1,
        "--flashinfer-mxfp4-moe-precision gives one backend other arithmetic": (
            option("flashinfer_mxfp4_moe_precision", "default") != "default"
        ),
        "the weights are loaded after the warmup": (
            option("startup_weight_load_mode", None) == "overlap"
        ),
        f"the load format {loader} may hold weights that are laid out for another backend": (
            loader not in PLAIN_LOADERS
        ),
        "the weight cache holds the layout of the engine's backend": (
            option("weight_cache_mode", None) not in (None, "off")
        ),
    }
    holding = [reason for reason, holds in reasons.items() if holds]
    holding += [reason for name, reason in _FIXED_BY.items() if option(name, None)]
    return next(iter(holding), "")


def _format_by_name(path: str) -> str:
    """In releases before 1.0, which cannot be asked, any path that may have a format is refused."""
    return "remote" if "://" in path else "gguf" if Path(path).is_file() else ""


def _resolve(arguments: Any, previous: Callable[[Any], None]) -> None:
    os.environ[_OUTCOME] = ""
    with keeping_the_backend():
        _choose(arguments, _settings[0])
    previous(arguments)


def _choose(arguments: Any, settings: Settings) -> None:
    from moe_autotune.tuner import Tuner
    from moe_autotune.warmup.ranks import Ranks

    options = symbols.resolving_view(arguments)
    swap = Tuner(settings).before_loading(_deployment(arguments), Ranks())
    if swap is None:
        return
    name = swap.chosen.backend
    if options.nnodes > 1:
        swap.probation.withdraw()
        log.warn_once(
            f"{KEEPING}, because the nodes cannot agree on another before they load; "
            f"pass --moe-runner-backend {name} on every node to take the fastest"
        )
        return
    fields: dict[str, object] = {"moe_runner_backend": name}
    # A draft model would inherit the choice, although its layers were not raced.
    if options.speculative_moe_runner_backend is None:
        fields["speculative_moe_runner_backend"] = swap.default.implementation
    # The backend was raced with the default's treatment of shared experts.
    if not swap.default.shape.fused_shared:
        fields["disable_shared_experts_fusion"] = True
    symbols.declare_resolution(arguments, NAME, **fields)
    os.environ[_OUTCOME] = base64.b64encode(pickle.dumps(swap)).decode()
    log.info(swap.announcement)


def _deployment(arguments: Any) -> "Deployment":
    import torch

    from moe_autotune.backends.loading import Deployment
    from moe_autotune.measure.device import device_name

    options = symbols.resolving_view(arguments)
    device = "cpu" if options.device == "cpu" else f"{options.device}:{options.base_gpu_id}"
    chunk = options.chunked_prefill_size or -1
    return Deployment(
        engine="sglang",
        version=symbols.version,
        device=device_name(torch.device(device)),
        checkpoint=_checkpoint(arguments),
        model=options.model_path,
        tp=options.tp_size // options.ep_size,
        ep=options.ep_size,
        quantization=options.quantization or "",
        trust_remote_code=options.trust_remote_code,
        why_fixed=why_fixed(options),
        largest_batch=chunk if chunk > 0 else options.max_prefill_tokens or _MAX_PREFILL_TOKENS,
    )


def _checkpoint(arguments: Any) -> "Checkpoint | None":
    from moe_autotune.backends.checkpoint import checkpoint_of

    model, options = symbols.model_config_of(arguments), symbols.resolving_view(arguments)
    details = model.quantization, model.dtype, options.tp_size, options.ep_size
    return checkpoint_of(model.hf_config, model.hf_text_config, *details)


def _why_no_hook() -> str:
    try:
        symbols.verify(symbols.CHOICE)
    except UnsupportedError:
        return f"SGLang {symbols.version} has no hook for choosing one"
    return ""
