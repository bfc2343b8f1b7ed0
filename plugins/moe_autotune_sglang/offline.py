"""SGLang's own model as its first rank builds it, with weights in a few MoE layers only."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from moe_autotune.engine.group import group_layers
from moe_autotune.errors import UnsupportedError
from moe_autotune.offline.first_rank import Built, as_first_rank, without_weights
from moe_autotune.offline.plugin import Target
from moe_autotune.offline.random_weights import load_some
from moe_autotune_sglang import emulation, symbols
from moe_autotune_sglang.contestant import contestant, layout_of
from moe_autotune_sglang.discovery import find_layers
from moe_autotune_sglang.launch import hook_triton
from moe_autotune_sglang.resolution import checkpoint_when_resolved


@contextlib.contextmanager
def build(target: Target, device: torch.device, max_tokens: int) -> Iterator[Built]:
    if symbols.resolved_options is None:
        raise UnsupportedError(
            f"building a model by itself needs SGLang 1.0, and this is {symbols.version}; "
            "upgrade it, or start the server once with --moe-autotune"
        )
    symbols.verify(symbols.SERVER | symbols.OFFLINE)
    checkpoint = checkpoint_when_resolved()
    arguments = symbols.ServerArgs(
        model_path=target.model,
        quantization=target.quantization or None,
        moe_runner_backend=target.moe_backend,
        trust_remote_code=target.trust_remote_code,
        tp_size=target.ranks,
        ep_size=target.ep,
        disable_shared_experts_fusion=not target.fuse_shared,
        skip_tokenizer_init=True,
        **emulation.OPTIONS if device.type == "cpu" else {},
    )
    become_first_rank(arguments, target.ranks, device)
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
    decode = symbols.option(None, "cuda_graph_config").decode
    captured = () if device.type == "cpu" else decode.bs or ()
    groups = group_layers("sglang", symbols.version, layers, max_tokens)
    yield Built(groups, captured, False, lambda: contestant(checkpoint(), model, blocks, groups[0]))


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
