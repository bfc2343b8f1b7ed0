"""vLLM's own model as its first rank builds it, with weights in a few MoE layers only."""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from moe_autotune.errors import InputError
from moe_autotune.offline.first_rank import Built, as_first_rank, without_weights
from moe_autotune.offline.plugin import Target
from moe_autotune.offline.random_weights import load_some
from moe_autotune.records import DEFAULT_BACKEND
from moe_autotune_vllm import symbols
from moe_autotune_vllm.contestant import contestant, layout_of
from moe_autotune_vllm.counting import gathered
from moe_autotune_vllm.discovery import describe_groups
from moe_autotune_vllm.launch import hook_triton

_LEAST_BATCH = 2048
"""vLLM refuses a batch that is smaller than its number of sequences."""
_ON_ONE_GPU = {
    # Without this, vLLM would count this host's GPUs.
    **{"distributed_executor_backend": "mp", "data_parallel_backend": "mp"},
    **{"skip_tokenizer_init": True, "language_model_only": True},
    **{"nnodes": 1, "node_rank": 0, "pipeline_parallel_size": 1, "decode_context_parallel_size": 1},
    **dict.fromkeys(("data_parallel_size_local", "data_parallel_rank", "data_parallel_address")),
    **{"data_parallel_start_rank": None, "data_parallel_hybrid_lb": False},
    **{"data_parallel_external_lb": False},
}
"""The options that one process needs in place of a server's. None changes a MoE layer."""


@contextlib.contextmanager
def build(target: Target, device: torch.device, max_tokens: int) -> Iterator[Built]:
    if min(target.tp, target.ep) > 1:
        raise InputError(
            "vLLM splits either each expert or the set of them; "
            f"use --tp {target.ranks}, or --ep {target.ranks} alone"
        )
    symbols.verify(symbols.SERVER | symbols.OFFLINE)
    arguments = _parsed(target) if target.arguments else _arguments_of(target, max_tokens)
    for name in vars(arguments).keys() & _ON_ONE_GPU:
        setattr(arguments, name, _ON_ONE_GPU[name])
    config = arguments.create_engine_config(symbols.UsageContext.OPENAI_API_SERVER)
    tp, dp = config.parallel_config.tensor_parallel_size, config.parallel_config.data_parallel_size
    max_tokens = max_tokens or config.scheduler_config.max_num_batched_tokens * dp
    state = symbols.parallel_state
    hook_triton()
    with symbols.set_current_config(config):
        with (
            as_first_rank(tp * dp, state.GroupCoordinator),
            mock.patch.object(state, symbols.node_count.__name__, return_value=1),
        ):
            state.init_distributed_environment(tp, 0, "", device.index or 0, "fake")
            state.initialize_model_parallel(tp)
        if dp > 1:
            # The layers only ask this for the number of ranks, since a race exchanges no tokens.
            manager = SimpleNamespace(world_size=tp * dp, rank=0)
            state.get_ep_group().device_communicator = SimpleNamespace(all2all_manager=manager)
        symbols.init_workspace(device)
        with without_weights(symbols.RoutedExperts, config.model_config.dtype, device):
            model = symbols.initialize_model(config)
        modules = (m for m in model.modules() if isinstance(m, symbols.RoutedExperts))
        layers = load_some(modules, layout_of, device)
        with symbols.override_forward_context(symbols.create_forward_context(None, config)):
            groups = describe_groups(layers, device, max_tokens)
            captured = config.compilation_config.cudagraph_capture_sizes or ()
            sizes = [gathered([size] * dp, config.parallel_config) for size in captured]
            yield Built(groups, sizes, True, functools.partial(contestant, model, layers))


def _parsed(target: Target) -> Any:
    parser = symbols.Parser()
    symbols.ServeSubcommand().subparser_init(parser.add_subparsers())
    options = parser.parse_args(["serve", *target.arguments])
    options.model = options.model_tag or options.model
    if target.moe_backend != DEFAULT_BACKEND:
        options.moe_backend = target.moe_backend
    return symbols.EngineArgs.from_cli_args(options)


def _arguments_of(target: Target, max_tokens: int) -> Any:
    return symbols.EngineArgs(
        model=target.model,
        quantization=target.quantization or None,
        moe_backend=target.moe_backend,
        trust_remote_code=target.trust_remote_code,
        tensor_parallel_size=target.ranks,
        enable_expert_parallel=target.ep > 1,
        max_num_batched_tokens=max(max_tokens, _LEAST_BATCH),
    )
