"""vLLM's own model as its first rank builds it, with weights in a few MoE layers only."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from moe_autotune.errors import InputError
from moe_autotune.offline.first_rank import Built, Deployment, as_first_rank, without_weights
from moe_autotune.offline.random_weights import load_some
from moe_autotune_vllm import symbols
from moe_autotune_vllm.discovery import describe_groups
from moe_autotune_vllm.launch import hook_triton

_LEAST_BATCH = 2048
"""vLLM refuses a batch that is smaller than its number of sequences."""


@contextlib.contextmanager
def build(deployment: Deployment) -> Iterator[Built]:
    if min(deployment.tp, deployment.ep) > 1:
        raise InputError(
            "vLLM splits either each expert or the set of them; "
            f"use --tp {deployment.ranks}, or --ep {deployment.ranks} alone"
        )
    symbols.verify(symbols.SERVER | symbols.OFFLINE)
    config = symbols.EngineArgs(
        model=deployment.model,
        quantization=deployment.quantization,
        moe_backend=deployment.moe_backend,
        trust_remote_code=deployment.trust_remote_code,
        tensor_parallel_size=deployment.ranks,
        enable_expert_parallel=deployment.ep > 1,
        max_num_batched_tokens=max(deployment.max_tokens, _LEAST_BATCH),
        # Without this, vLLM would count this host's GPUs.
        distributed_executor_backend="mp",
        skip_tokenizer_init=True,
        language_model_only=True,
    ).create_engine_config(symbols.UsageContext.OPENAI_API_SERVER)
    state, device = symbols.parallel_state, deployment.device
    hook_triton()
    with symbols.set_current_config(config):
        with (
            as_first_rank(deployment.ranks, state.GroupCoordinator),
            mock.patch.object(state, symbols.node_count.__name__, return_value=1),
        ):
            state.init_distributed_environment(deployment.ranks, 0, "", device.index or 0, "fake")
            state.initialize_model_parallel(deployment.ranks)
        symbols.init_workspace(device)
        with without_weights(symbols.RoutedExperts, config.model_config.dtype, device):
            model = symbols.initialize_model(config)
        modules = (m for m in model.modules() if isinstance(m, symbols.RoutedExperts))
        layers = load_some(modules, config.model_config.get_hidden_size(), device)
        with symbols.override_forward_context(symbols.create_forward_context(None, config)):
            groups = describe_groups(layers, device, deployment.max_tokens)
            yield Built(groups, config.compilation_config.cudagraph_capture_sizes or (), True)
