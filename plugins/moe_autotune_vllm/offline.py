"""vLLM's own model as its first rank builds it, with weights in a few MoE layers only."""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import torch

from moe_autotune.errors import InputError
from moe_autotune.offline.first_rank import Built, as_first_rank, without_weights
from moe_autotune.offline.plugin import Target
from moe_autotune.offline.random_weights import load_some
from moe_autotune_vllm import symbols
from moe_autotune_vllm.contestant import contestant, layout_of
from moe_autotune_vllm.discovery import describe_groups
from moe_autotune_vllm.launch import hook_triton
from moe_autotune_vllm.swapping import checkpoint

_LEAST_BATCH = 2048
"""vLLM refuses a batch that is smaller than its number of sequences."""


@contextlib.contextmanager
def build(target: Target, device: torch.device, max_tokens: int) -> Iterator[Built]:
    if min(target.tp, target.ep) > 1:
        raise InputError(
            "vLLM splits either each expert or the set of them; "
            f"use --tp {target.ranks}, or --ep {target.ranks} alone"
        )
    symbols.verify(symbols.SERVER | symbols.OFFLINE)
    config = symbols.EngineArgs(
        model=target.model,
        quantization=target.quantization or None,
        moe_backend=target.moe_backend,
        trust_remote_code=target.trust_remote_code,
        tensor_parallel_size=target.ranks,
        enable_expert_parallel=target.ep > 1,
        max_num_batched_tokens=max(max_tokens, _LEAST_BATCH),
        # Without this, vLLM would count this host's GPUs.
        distributed_executor_backend="mp",
        skip_tokenizer_init=True,
        language_model_only=True,
    ).create_engine_config(symbols.UsageContext.OPENAI_API_SERVER)
    # A server takes the digest at this point too, as some models later change their config.
    digest, state = checkpoint(config), symbols.parallel_state
    hook_triton()
    with symbols.set_current_config(config):
        with (
            as_first_rank(target.ranks, state.GroupCoordinator),
            mock.patch.object(state, symbols.node_count.__name__, return_value=1),
        ):
            state.init_distributed_environment(target.ranks, 0, "", device.index or 0, "fake")
            state.initialize_model_parallel(target.ranks)
        symbols.init_workspace(device)
        with without_weights(symbols.RoutedExperts, config.model_config.dtype, device):
            model = symbols.initialize_model(config)
        modules = (m for m in model.modules() if isinstance(m, symbols.RoutedExperts))
        layers = load_some(modules, layout_of, device)
        with symbols.override_forward_context(symbols.create_forward_context(None, config)):
            groups = describe_groups(layers, device, max_tokens)
            captured = config.compilation_config.cudagraph_capture_sizes or ()
            yield Built(
                groups, captured, True, functools.partial(contestant, digest, model, layers)
            )
