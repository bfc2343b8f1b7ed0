"""A server's warmup, ahead of the server."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from moe_autotune import log
from moe_autotune.demo.model import MAX_TOKENS
from moe_autotune.errors import AutotuneError, InputError, UnsupportedError
from moe_autotune.formats.bundled import config_folders
from moe_autotune.formats.model_config import read_model
from moe_autotune.records import LayerShape
from moe_autotune.settings import MAX_BUDGET_S, Settings
from moe_autotune.store.upkeep import verify_usable
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.server import Progress, Server
from moe_autotune.workbench import engine as engines
from moe_autotune.workload.plan import TOKEN_GRID

if TYPE_CHECKING:
    from moe_autotune.warmup.ranks import Ranks

_SAVE_TIMEOUT_S = 60


@dataclass(frozen=True)
class Tuned:
    """One kind of layer of the model."""

    shape: LayerShape
    device: str
    unfinished: int
    """Token counts and latency rows that are left. Tuning again goes on with them."""


def tune(
    engine: str,
    target: engines.Target,
    settings: Settings,
    tokens: Sequence[int],
    max_tokens: int | None,
    progress: Progress,
) -> list[Tuned]:
    """Under torchrun, a process returns the layers that it led: rank 0 all, on equal GPUs."""
    found = read_model(target.model)
    shape, engine = found.sharded(target.tp, target.ep), engines.choose_engine(engine)
    _check_limits(settings.budget_s, tokens, max_tokens)
    verify_usable(settings.cache)
    device = engines.find_device()
    if not engines.can_run(shape, device):
        raise UnsupportedError("torch finds no GPU here; tune on the kind that will serve")
    if emulated := device.type == "cpu":
        log.warn_once("there is no GPU, so this runs on Triton's interpreter, and serves no GPU")
    engines.prepare(engine, device)

    from moe_autotune.warmup.steps import warm_up

    largest = max_tokens or max([MAX_TOKENS if emulated else TOKEN_GRID[-1], *tokens])
    writer = CacheWriter(settings.cache)
    with engines.building(engine, found, target, device, largest) as built:
        # Other backends tune themselves in a server, so a latency from here would be too high.
        groups = [group for group in built.groups if not group.why_untuned]
        if not groups:
            raise UnsupportedError(f"nothing was tuned: {_advice(built.groups[0].why_untuned)}")
        for group in built.groups:
            if group.why_untuned:
                log.warn_once(f"not tuned [{group.shape}]: {_advice(group.why_untuned)}")
        server = Server(
            target.model,
            built.capture_sizes,
            config_folders(engine),
            sorted(set(tokens)),
            built.inference_mode,
            ahead=True,
            progress=progress,
        )
        led = warm_up(lambda: groups, server, settings, _torchrun_ranks(), writer)
    if not writer.flush(_SAVE_TIMEOUT_S):
        raise AutotuneError(f"the results could not be saved to {settings.cache}; see above")
    return [Tuned(s.adapter.shape, s.adapter.environment.device, s.unfinished) for s in led]


def _advice(why_untuned: str) -> str:
    """A server's reason, with this command's name for SGLang's flag."""
    return why_untuned.replace(
        "`--moe-runner-backend triton`", "`--moe-backend triton` (its `--moe-runner-backend`)"
    )


def _check_limits(budget_s: float, tokens: Sequence[int], max_tokens: int | None) -> None:
    if not 0 < budget_s <= MAX_BUDGET_S:
        raise InputError(f"--budget must be above 0 and up to {MAX_BUDGET_S} seconds")
    if not all(
        0 < count <= 1 << 20 for count in (*tokens, 1 if max_tokens is None else max_tokens)
    ):
        raise InputError(f"--tokens and --max-tokens must be from 1 to {1 << 20}")
    if max(tokens, default=0) > (max_tokens or math.inf):
        raise InputError(f"--tokens {max(tokens)} is above --max-tokens {max_tokens}; raise that")


def _torchrun_ranks() -> "Ranks":
    """Each process is the deployment's first rank. They meet only to divide the token counts."""
    import torch

    from moe_autotune.warmup.ranks import Ranks

    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Ranks()
    dist: Any = torch.distributed
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = f"moe_autotune/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    return Ranks(dist.PrefixStore(attempt, store), rank, size, int(os.environ["LOCAL_WORLD_SIZE"]))
