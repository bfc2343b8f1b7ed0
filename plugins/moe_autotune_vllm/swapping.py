"""Builds a server's MoE layers on the backend that the cache has chosen.

The choice is made on each layer's own config. vLLM's flag is left alone, because it reaches every
layer of every model, and other defaults depend on it.
"""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterator
from typing import Any

from moe_autotune import log
from moe_autotune.backends.checkpoint import Checkpoint, checkpoint_of
from moe_autotune.backends.loading import Deployment, Swap
from moe_autotune.engine.boundary import KEEPING, keeping_the_backend
from moe_autotune.errors import UnsupportedError, describe
from moe_autotune.measure.device import device_name
from moe_autotune.records import DEFAULT_BACKEND
from moe_autotune_vllm import symbols
from moe_autotune_vllm.own_steps import modules_being_built, why_unraced

COMPILE_KEY = "moe_autotune_backend"
"""Our key in `additional_config`, which is part of the hash of vLLM's compile cache."""
PLAIN_LOADERS = (
    *("auto", "hf", "safetensors", "pt", "npcache", "mistral"),
    *("fastsafetensors", "instanttensor", "runai_streamer", "dummy"),
)
"""The load formats that fill a layer as a checkpoint has it, for its backend to lay out."""


def deployment_of(worker: Any) -> Deployment:
    config, layout = worker.vllm_config, worker.parallel_config
    over_experts = layout.enable_expert_parallel
    return Deployment(
        engine="vllm",
        version=symbols.version,
        device=device_name(worker.device),
        checkpoint=checkpoint(config),
        model=config.model_config.model,
        tp=1 if over_experts else layout.tensor_parallel_size,
        ep=layout.tensor_parallel_size if over_experts else 1,
        quantization=_quantization_flag(config.model_config),
        trust_remote_code=config.model_config.trust_remote_code,
        why_fixed=why_fixed(config),
        largest_batch=config.scheduler_config.max_num_batched_tokens,
    )


def checkpoint(config: Any) -> Checkpoint | None:
    model, layout = config.model_config, config.parallel_config
    ranks = layout.tensor_parallel_size
    options = model.quantization, model.dtype, ranks, ranks > 1 and layout.enable_expert_parallel
    return checkpoint_of(model.hf_config, model.hf_text_config, *options)


def why_fixed(config: Any) -> str:
    """Returns why this server's backend must not be chosen for it, or "" if it may be."""
    try:
        symbols.verify(symbols.CHOICE)
    except UnsupportedError as error:
        return str(error)
    layout, flag = config.parallel_config, config.kernel_config.moe_backend
    overrides = getattr(config.model_config, "quantization_config", None)
    loader = config.load_config.load_format
    humming = ("INPUT_QUANT_CONFIG", "ONLINE_QUANT_CONFIG", "USE_F16_ACCUM")
    reasons = {
        f"--moe-backend names {flag}": flag != DEFAULT_BACKEND,
        "the backend decides how data-parallel ranks exchange tokens": layout.data_parallel_size
        > 1,
        "the server's quantization config sets arithmetic that a race does not see": (
            getattr(overrides, "moe", None) or getattr(overrides, "targets", None)
        ),
        "a VLLM_HUMMING variable gives one backend other arithmetic": any(
            getattr(symbols.envs, f"VLLM_HUMMING_{name}", None) for name in humming
        ),
        "not every backend supports EPLB": layout.enable_eplb,
        f"the load format {loader} may hold weights that are laid out for another backend": (
            loader not in PLAIN_LOADERS
        ),
        "the peers that copy this server's weights expect the engine's backend": (
            getattr(config, "model_share_config", None)
        ),
        "--monokernel reads the weights in the layout of the engine's backend": (
            "latency_specialized" in str(config.additional_config)
        ),
        "not every backend is known to survive an update of the weights": (
            getattr(config, "weight_transfer_config", None)
        ),
        "the choice could not be added to the compile cache's key": (
            not isinstance(config.additional_config, dict)
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def implementation_of(method: Any) -> str:
    """Returns the classes of a quantization method and of the experts that it has selected."""
    experts = getattr(method, "experts_cls", None)
    return f"{type(method).__name__}/{getattr(experts, '__name__', '')}"


def ask(layer: Any, backend: str) -> str:
    """Returns the implementation that the layer would get on this backend, and changes nothing.

    It raises whatever vLLM raises for a backend that cannot run the layer.
    """
    own, trial = layer.moe_config, copy.copy(layer.moe_config)
    trial.moe_backend = backend
    trial.hidden_dim = own.hidden_dim_unpadded or own.hidden_dim
    trial.intermediate_size_per_partition = (
        own.intermediate_size_per_partition_unpadded or own.intermediate_size_per_partition
    )
    layer.moe_config = trial
    try:
        method = symbols.get_quant_method(layer, layer.layer_name, layer.quant_config, trial)
    finally:
        layer.moe_config = own
    return implementation_of(method)


def has_usual_selection(layer: Any) -> bool:
    """Some models select their experts by themselves, and a backend's name means less to them."""
    return type(layer)._get_quant_method is symbols.RoutedExperts._get_quant_method


class Swapping:
    """The hook that moves layers to the chosen backend, from its creation until `end`."""

    def __init__(self, swap: Swap, config: Any) -> None:
        self._swap, self._config = swap, config
        self._has_swapped = self._was_refused = False
        original = symbols.get_quant_method

        @functools.wraps(original)
        def hooked(layer: Any, *args: Any, **kwargs: Any) -> Any:
            with keeping_the_backend():
                self._swap_if_raced(layer)
            return original(layer, *args, **kwargs)

        symbols.RoutedExperts._get_quant_method = hooked

    def end(self) -> None:
        """Call this once the engine's start is over."""
        symbols.RoutedExperts._get_quant_method = symbols.get_quant_method
        if self._swap.probation.entry and not (self._has_swapped or self._was_refused):
            log.warn_once(
                f"{KEEPING}, because it differs from the default backend of the stored race"
            )
        if not self._has_swapped:
            self._swap.probation.withdraw()

    def _swap_if_raced(self, layer: Any) -> None:
        """A draft model's layers, or unquantized ones, may differ from the layer that was raced."""
        config, default, chosen = layer.moe_config, self._swap.default, self._swap.chosen
        sizes = config.num_logical_experts, config.experts_per_token, config.intermediate_size
        raced = default.shape.num_experts, default.shape.topk, default.shape.inter_size
        is_open = config.moe_backend == DEFAULT_BACKEND and has_usual_selection(layer)
        if self._was_refused or not is_open or sizes != raced:
            return
        with _quietly():
            if ask(layer, DEFAULT_BACKEND) != default.implementation:
                return
        if why := why_unraced(modules_being_built()) or self._refusal(layer):
            self._was_refused = True
            if not self._has_swapped:
                self._swap.probation.withdraw()
            log.warn_once(f"{KEEPING}, because {why}")
            return
        # The compiled graph holds the backend's padding, and vLLM hashes only its own flag.
        self._config.additional_config = {
            **self._config.additional_config,
            COMPILE_KEY: chosen.backend,
        }
        config.moe_backend = chosen.backend
        if not self._has_swapped:
            self._has_swapped = True
            log.info(self._swap.announcement)

    def _refusal(self, layer: Any) -> str:
        chosen = self._swap.chosen
        refuses = f"vLLM refuses {chosen.backend} here"
        try:
            given = ask(layer, chosen.backend)
        except Exception as error:  # noqa: BLE001 - a missing library can fail in any way
            return f"{refuses}: {describe(error)}"
        return "" if given == chosen.implementation else f"{refuses}: that name now selects {given}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep vLLM from announcing a backend that we only ask about."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        yield
    finally:
        logging.disable(before)


def _quantization_flag(model: Any) -> str:
    """Returns `--quantization`, if the operator has set it for a checkpoint that names none."""
    is_quantized = getattr(model.hf_config, "quantization_config", None)
    return "" if is_quantized else model.quantization or ""
