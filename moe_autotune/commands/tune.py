"""The `tune` command: makes a server's start ahead of the server."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from moe_autotune import log
from moe_autotune.commands.demo.model import MAX_TOKENS
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import AutotuneError, InputError, UnsupportedError
from moe_autotune.formats.model_config import read_model
from moe_autotune.offline import installed
from moe_autotune.policy.buckets import MOST_TOKENS, TOKEN_GRID
from moe_autotune.records import LayerShape
from moe_autotune.settings import MAX_BUDGET_S, Settings
from moe_autotune.store.file import verify_usable
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.server import Progress, Server

_SAVE_TIMEOUT_S = 60


@dataclass(frozen=True)
class Tuned:
    """The outcome of tuning one layer group of the model."""

    shape: LayerShape
    device: str
    unfinished: int
    """The number of buckets and latency rows that are left. Tuning again goes on with them."""


def tune(
    asked: str,
    target: installed.Target,
    settings: Settings,
    tokens: Sequence[int],
    max_tokens: int | None,
    progress: Progress,
) -> list[Tuned]:
    """Returns the groups that this process led. Under torchrun on equal GPUs, rank 0 leads all."""
    found = read_model(target.model)
    shape, engine = found.sharded(target.tp, target.ep), installed.choose_engine(asked)
    _check_limits(settings.budget_s, tokens, max_tokens)
    verify_usable(settings.cache)
    device = installed.find_device()
    if not installed.can_run(shape, device):
        raise UnsupportedError("torch finds no GPU here; tune on the kind that will serve")
    if emulated := device.type == "cpu":
        log.warn_once("there is no GPU, so this runs on Triton's interpreter, and serves no GPU")
    installed.prepare(engine, device)

    from moe_autotune.warmup.ranks import torchrun_ranks
    from moe_autotune.warmup.start import warm_up

    largest = max_tokens or max([MAX_TOKENS if emulated else TOKEN_GRID[-1], *tokens])
    writer = CacheWriter(settings.cache)
    with installed.building(engine, found, target, device, largest) as built:
        # Other backends tune themselves in a server, so a latency from here would be too high.
        groups = [group for group in built.groups if not group.why_untuned]
        if not groups:
            why = _advice(engine, built.groups[0].why_untuned)
            raise UnsupportedError(f"nothing was tuned: {why}")
        for group in built.groups:
            if group.why_untuned:
                log.warn_once(f"not tuned [{group.shape}]: {_advice(engine, group.why_untuned)}")
        server = Server(
            target.model,
            built.capture_sizes,
            engine.config_folders(),
            sorted(set(tokens)),
            built.inference_mode,
            ahead=True,
            progress=progress,
        )
        summaries = warm_up(lambda: groups, server, settings, torchrun_ranks(), writer)
    if not writer.flush(_SAVE_TIMEOUT_S):
        raise AutotuneError(f"the results could not be saved to {settings.cache}; see above")
    if failure := next((summary.failure for summary in summaries if summary.failure), ""):
        raise UnsupportedError(f"not everything was tuned: {failure}")
    return [Tuned(s.shape, s.environment.device, s.unfinished) for s in summaries]


def _advice(engine: EngineDescription, why_untuned: str) -> str:
    """Returns the reason that a server would log, with our name for the engine's flag."""
    flag = engine.backend_flag
    aside = "" if flag == "--moe-backend" else f" (its `{flag}`)"
    return re.sub(rf"`{flag} (\w+)`", rf"`--moe-backend \1`{aside}", why_untuned)


def _check_limits(budget_s: float, tokens: Sequence[int], max_tokens: int | None) -> None:
    if not 0 < budget_s <= MAX_BUDGET_S:
        raise InputError(f"--budget must be above 0 and up to {MAX_BUDGET_S} seconds")
    if not all(count is None or 0 < count <= MOST_TOKENS for count in (*tokens, max_tokens)):
        raise InputError(f"--tokens and --max-tokens must be from 1 to {MOST_TOKENS}")
    if max(tokens, default=0) > (max_tokens or math.inf):
        raise InputError(f"--tokens {max(tokens)} is above --max-tokens {max_tokens}; raise that")
