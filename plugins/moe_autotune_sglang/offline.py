"""SGLang's own model as its first rank builds it, with weights in a few MoE layers only."""

import argparse
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from moe_autotune.engine.group import group_layers
from moe_autotune.errors import UnsupportedError
from moe_autotune.offline.first_rank import Built, as_first_rank, without_weights
from moe_autotune.offline.plugin import Target
from moe_autotune.offline.random_weights import load_some
from moe_autotune.records import DEFAULT_BACKEND
from moe_autotune_sglang import emulation, symbols
from moe_autotune_sglang.contestant import contestant, layout_of
from moe_autotune_sglang.discovery import find_layers
from moe_autotune_sglang.launch import hook_triton
from moe_autotune_sglang.plugin import add_our_flags
from moe_autotune_sglang.scheduler import capture_sizes, largest_batch

_ON_ONE_GPU = {"nnodes": 1, "node_rank": 0, "pp_size": 1, "dist_init_addr": None}


@contextlib.contextmanager
def build(target: Target, device: torch.device, max_tokens: int) -> Iterator[Built]:
    if symbols.resolved_options is None:
        raise UnsupportedError(
            f"building a model by itself needs SGLang 0.5.23, and this is {symbols.version}; "
            "upgrade it, or start the server once with --moe-autotune"
        )
    symbols.verify(symbols.SERVER | symbols.OFFLINE)
    options: dict[str, object] = {"skip_tokenizer_init": True, **_ON_ONE_GPU}
    options |= emulation.OPTIONS if device.type == "cpu" else {}
    if target.moe_backend != DEFAULT_BACKEND:
        options["moe_runner_backend"] = target.moe_backend
    if not target.fuse_shared:
        options["disable_shared_experts_fusion"] = True
    parsed = _parsed(target.arguments or _arguments_of(target))
    vars(parsed).update(options)
    arguments = symbols.ServerArgs.from_cli_args(parsed)
    become_first_rank(arguments, parsed.tp_size, device)
    symbols.initialize_dp_attention(server_args=arguments)
    symbols.initialize_moe_config()
    hook_triton()

    config = symbols.ModelConfig.from_server_args(arguments)
    model = _hollow_model(config, device)
    modules = (m for m in model.modules() if isinstance(m, symbols.FusedMoE))
    # Some models, such as DeepSeek-VL2, do not keep their config.
    model_config: Any = getattr(model, "config", None)
    loaded = load_some(modules, functools.partial(layout_of, model_config), device)
    # The layers are searched within their parent blocks, which hold their routers.
    blocks = torch.nn.ModuleList(b for b in model.modules() if {*b.children()} & {*loaded})
    blocks.config = model_config
    with torch.no_grad():
        layers = list(find_layers(blocks, device))
    groups = group_layers("sglang", symbols.version, layers, max_tokens or largest_batch(None))
    sizes = () if device.type == "cpu" else capture_sizes(None, is_draft=False)
    yield Built(groups, sizes, False, lambda: contestant(model, blocks, groups[0]))


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser, words = argparse.ArgumentParser("sglang serve", argparse.SUPPRESS), list(arguments)
    symbols.ServerArgs.add_cli_args(parser)
    add_our_flags(parser)
    words = words if words[0].startswith("-") else ["--model-path", *words]
    if "--config" in words:
        words = symbols.ConfigMerger(parser).merge_config_with_args(words)
    return parser.parse_args(words)


def _arguments_of(target: Target) -> list[str]:
    words = ["--model-path", target.model, f"--tp-size={target.ranks}", f"--ep-size={target.ep}"]
    if target.quantization:
        words.append(f"--quantization={target.quantization}")
    return [*words, "--trust-remote-code"] if target.trust_remote_code else words


def become_first_rank(arguments: Any, ranks: int, device: torch.device) -> None:
    """Set SGLang's global options and process groups as the first of `ranks` schedulers would."""
    state, index = symbols.parallel_state, device.index or 0
    symbols.publish(arguments, role="scheduler", ranks=symbols.SpawnRanks(0, gpu_id=index))
    with as_first_rank(ranks, state.GroupCoordinator):
        state.init_distributed_environment(ranks, 0, "", index, "fake")
        state.initialize_model_parallel()


def _hollow_model(config: Any, device: torch.device) -> Any:
    class Loader(symbols.DummyModelLoader):  # type: ignore[misc]
        """A model loader that builds the model without memory for its weights."""

        def __init__(self, load_config: Any) -> None:
            self.load_config = load_config

        def load_model(self, **_: Any) -> Any:
            quantization = symbols.quantization_config(config, self.load_config)
            with without_weights(symbols.FusedMoE, config.dtype, device):
                return symbols.initialize_model(config, self.load_config, quantization)

    return symbols.get_model(
        model_config=config,
        load_config=symbols.LoadConfig(load_format=Loader),
        device_config=symbols.DeviceConfig(device.type, device.index or 0),
    )
