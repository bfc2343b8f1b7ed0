"""SGLang's own model as its first rank builds it, with weights in a few MoE layers only."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from moe_autotune.engine.group import group_layers
from moe_autotune.errors import UnsupportedError
from moe_autotune.offline.first_rank import Built, Deployment, as_first_rank, without_weights
from moe_autotune.offline.random_weights import load_some
from moe_autotune_sglang import emulation, symbols
from moe_autotune_sglang.discovery import find_layers
from moe_autotune_sglang.launch import hook_triton


@contextlib.contextmanager
def build(deployment: Deployment) -> Iterator[Built]:
    if symbols.resolved_options is None:
        raise UnsupportedError(
            f"building a model by itself needs SGLang 1.0, and this is {symbols.version}; "
            "upgrade it, or start the server once with --moe-autotune"
        )
    symbols.verify(symbols.SERVER | symbols.OFFLINE)
    state, device = symbols.parallel_state, deployment.device
    arguments = symbols.ServerArgs(
        model_path=deployment.model,
        quantization=deployment.quantization,
        moe_runner_backend=deployment.moe_backend,
        trust_remote_code=deployment.trust_remote_code,
        tp_size=deployment.ranks,
        ep_size=deployment.ep,
        skip_tokenizer_init=True,
        **emulation.OPTIONS if device.type == "cpu" else {},
    )
    place = symbols.SpawnRanks(0, gpu_id=device.index or 0)
    symbols.publish(arguments, role="scheduler", ranks=place)
    with as_first_rank(deployment.ranks, state.GroupCoordinator):
        state.init_distributed_environment(deployment.ranks, 0, "", device.index or 0, "fake")
        state.initialize_model_parallel()
    symbols.initialize_dp_attention(server_args=arguments)
    symbols.initialize_moe_config()
    hook_triton()

    config = symbols.ModelConfig.from_server_args(arguments)
    model = _hollow_model(config, device)
    modules = (m for m in model.modules() if isinstance(m, symbols.FusedMoE))
    loaded = load_some(modules, config.hidden_size, device)
    # The layers are searched within their parent blocks, which hold their routers.
    blocks = torch.nn.ModuleList(b for b in model.modules() if {*b.children()} & {*loaded})
    blocks.config = model.config
    with torch.no_grad():
        layers = list(find_layers(blocks, device))
    decode = symbols.option(None, "cuda_graph_config").decode
    captured = () if device.type == "cpu" else decode.bs or ()
    yield Built(
        group_layers("sglang", symbols.version, layers, deployment.max_tokens), captured, False
    )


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
