"""In an SGLang scheduler: tune before graphs are captured, then count the steps that it serves."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from moe_autotune import log
from moe_autotune.engine.boundary import falling_back_to_stock
from moe_autotune.engine.device import require_accelerator
from moe_autotune.engine.group import LayerGroup, group_layers
from moe_autotune.errors import UnsupportedError
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.tuner import LoadedModel, Tuner
from moe_autotune.warmup.ranks import server_ranks
from moe_autotune_sglang import symbols
from moe_autotune_sglang.counting import count_steps, masks_padding
from moe_autotune_sglang.deployment import deployment_of
from moe_autotune_sglang.description import DESCRIPTION
from moe_autotune_sglang.discovery import find_layers
from moe_autotune_sglang.front import leave_to_backends
from moe_autotune_sglang.launch import hook_triton

_WARMED = "_moe_autotune_warmed"
_SHARE_BEFORE_DRAFT = 0.75


def attach(runner: Any, settings: Settings) -> "Scheduler | None":
    """Returns None for a runner that is capturing again, whose winners stay as they are."""
    if vars(runner).get(_WARMED):
        return None
    setattr(runner, _WARMED, True)
    option = functools.partial(symbols.option, runner)
    require_accelerator(torch.device(runner.device))
    if option("enable_deterministic_inference") or symbols.is_batch_invariant():
        raise UnsupportedError("deterministic inference needs one config for all token counts")
    if option("enable_lora"):
        raise UnsupportedError("LoRA gives the MoE configs another meaning")
    if option("elastic_ep_backend"):
        raise UnsupportedError("elastic EP is not supported")
    if option("startup_weight_load_mode") == "overlap":
        raise UnsupportedError("--startup-weight-load-mode overlap loads the weights after tuning")
    if getattr(runner.server_args, "cuda_graph_persistence", None):
        raise UnsupportedError("--cuda-graph-persistence restores graphs that hold other configs")
    hook_triton()
    return _scheduler(settings)


class Scheduler:
    """The plugin's state in one scheduler, which has a model's runner and perhaps a draft's."""

    def __init__(self, settings: Settings) -> None:
        self._tuner = Tuner(settings)
        self._counted_runner: Any = None

    @contextlib.contextmanager
    def around_capture(self, runner: Any) -> Iterator[None]:
        model = None
        with self._tuner.watching():
            with falling_back_to_stock():
                model = _loaded_model(runner)
                self._tuner.before_capture(model)
                leave_to_backends(runner.model, math.inf)
            yield
        with falling_back_to_stock():
            leave_to_backends(runner.model, 0)
            # A draft model's graphs bypass its runner, so its layers take the model's counts.
            self._counted_runner = self._counted_runner or runner
            if model and (counter := self._tuner.after_capture(model)):
                count_steps(self._counted_runner, counter)
            leave_to_backends(runner.model, 1)  # This is for the server's own warmup request.


def _loaded_model(runner: Any) -> LoadedModel:
    is_draft, option = runner.is_draft_worker, functools.partial(symbols.option, runner)
    server = Server(
        model=runner.model_config.model_path,
        capture_sizes=() if runner.device == "cpu" else capture_sizes(runner, is_draft=is_draft),
        config_folders=DESCRIPTION.config_folders(),
        inference_mode=False,
        # These are the options as the operator gave them, before SGLang resolved any.
        deployment=deployment_of(
            lambda n: getattr(runner.server_args, n, None), largest_batch(runner)
        ),
    )
    # Not every pipeline stage has the draft model.
    members = symbols.get_parallel().tp_group.ranks if is_draft else None
    on_host = max(1, dist.get_world_size() // option("nnodes"))
    return LoadedModel(
        functools.cache(functools.partial(_find_groups, runner)),
        server,
        functools.partial(server_ranks, on_host, members),
        runner.model_context if symbols.model_context else contextlib.nullcontext,
        is_draft,
        _SHARE_BEFORE_DRAFT if option("speculative_algorithm") and not is_draft else 1,
        flashinfer_tokens=0 if option("disable_flashinfer_autotune") else _largest_decode(runner),
    )


_scheduler = functools.cache(Scheduler)


def _largest_decode(runner: Any) -> int:
    verified = symbols.option(runner, "speculative_num_draft_tokens") or 1
    requests = getattr(runner, "max_running_requests", None) or largest_batch(runner)
    return int(requests * verified * symbols.get_parallel().attn_dp_size)


def _device_of(runner: Any) -> torch.device:
    return torch.device("cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}")


def _find_groups(runner: Any) -> list[LayerGroup]:
    option, layout = functools.partial(symbols.option, runner), symbols.get_parallel()
    redundant = 0 if runner.is_draft_worker else option("ep_num_redundant_experts")
    with torch.no_grad():
        layers = list(find_layers(runner.model, _device_of(runner), redundant))
    if layers and masks_padding(runner):
        for layer in layers:
            layer.skips_padding = layer.backend.kernel is not None
    if not layers and not runner.is_draft_worker and layout.pp_size == 1 and not dist.get_rank():
        log.warn_once("not tuned: the model has no MoE layer")
    return group_layers("sglang", symbols.version, layers, largest_batch(runner))


def largest_batch(runner: Any) -> int:
    """Returns the most tokens that a MoE layer gets. `runner` is as in `symbols.option`."""
    chunk = symbols.option(runner, "chunked_prefill_size") or -1
    per_rank = chunk if chunk > 0 else symbols.option(runner, "max_prefill_tokens")
    return int(per_rank * symbols.get_parallel().attn_dp_size)


def capture_sizes(runner: Any, *, is_draft: bool) -> Sequence[int]:
    """Returns the token counts of the decode graphs, which run far more steps than prefill's."""
    decode = symbols.option(runner, "cuda_graph_config").decode
    if decode.backend == "disabled":
        return ()
    verified = None if is_draft else symbols.option(runner, "speculative_num_draft_tokens")
    width = (verified or 1) * symbols.get_parallel().attn_dp_size
    return [size * width for size in decode.bs or ()]
