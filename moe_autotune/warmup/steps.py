"""The warmup, in order. It runs after the weights load and before graphs are captured."""

import contextlib
import gc
from collections.abc import Callable, Sequence

import torch

from moe_autotune import log
from moe_autotune.deadline import Deadline, call_within
from moe_autotune.errors import CacheError, CaptureError, describe
from moe_autotune.measure.adapter import Adapter
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.resources import compiler_count
from moe_autotune.records import Decision, LayerShape
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import id_of
from moe_autotune.store.file import open_cache
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.layer import LayerWarmup, Server
from moe_autotune.warmup.ranks import Ranks

RACE_SHARE = 0.65
"""Of the budget. The rest is for installing, and a fifth of the whole for profiling."""
GRACE_S = 15.0
"""How long past the budget a rank waits for the others."""
_READ_TIMEOUT_S = 10.0
_FLUSH_TIMEOUT_S = 3.0


def warm_up(
    find: Callable[[], Sequence[Adapter]], server: Server, settings: Settings, ranks: Ranks
) -> list[LayerShape]:
    """Every rank must call this. Returns the shapes for which this one is to count steps.

    If it raises, this rank's layers are on stock or on winners that passed every check.
    """
    end = Deadline.after(settings.budget_s)
    with ranks.together(end.shifted(GRACE_S)) as exchange, contextlib.ExitStack() as cleanup:
        # 1. Find the layers. One rank tunes each group, and tells the others.
        adapters = find()
        if not adapters:
            return []
        leading = [adapter for adapter in adapters if ranks.claim(_topic(adapter))]
        for adapter in leading:  # if this rank fails, the others need not wait for its decisions
            cleanup.callback(ranks.publish, _topic(adapter), Cache().to_bytes())
        cleanup.enter_context(torch.inference_mode() if server.inference_mode else torch.no_grad())

        cache = _open_cache(settings)
        writer = CacheWriter(settings.cache)
        cleanup.callback(writer.flush, _FLUSH_TIMEOUT_S)
        # While a rank races, the others are idle, so it may use their cores too.
        pool = CompilerPool(compiler_count(len(adapters) if leading else ranks.on_host), exchange)
        layers = [LayerWarmup(a, server, settings, cache, writer, pool) for a in adapters]
        for layer in layers:
            cleanup.callback(layer.close)
        cleanup.callback(gc.collect)
        cleanup.callback(pool.close)
        led = [layer for layer in layers if layer.adapter in leading]

        try:
            # 2, 3. Plan the token counts, and look them up.
            for layer in led:
                layer.plan()
                layer.remember_model()

            # 4 to 8. Propose, compile, race, promote and persist. Groups share the time evenly.
            race_end = end.shifted(-(1 - RACE_SHARE) * settings.budget_s)
            racing = [layer for layer in led if layer.to_race]
            for done, layer in enumerate(racing):
                layer.race(Deadline.after(race_end.left_s / (len(racing) - done)))

            for layer in led:
                ranks.publish(_topic(layer.adapter), Cache(layer.decisions.values()).to_bytes())
            for layer in layers:
                if layer not in led:
                    layer.decisions = _receive_decisions(ranks, layer.adapter, end)

            # 9. Install.
            for layer in layers:
                layer.install(end)
        except BaseException:
            for layer in layers:
                layer.uninstall()
            raise

        # Only now is it known what will be served. The winners stand, whatever happens to the rows.
        try:
            for layer in led:
                layer.profile(end)
        except CaptureError as error:
            log.warn_once(f"measuring no more latency rows: {describe(error)}")

    for layer in layers:
        layer.report(leads=layer in led, seconds=end.shifted(-settings.budget_s).overdue_s)
    return [adapter.shape for adapter in leading]


def _topic(adapter: Adapter) -> str:
    return f"{id_of(adapter.environment)}/{id_of(adapter.shape)}"


def _open_cache(settings: Settings) -> Cache:
    try:
        return call_within(
            min(_READ_TIMEOUT_S, settings.budget_s), lambda: open_cache(settings.cache)
        )
    except TimeoutError as error:
        raise CacheError(f"cannot read the cache {settings.cache}: {describe(error)}") from error


def _receive_decisions(ranks: Ranks, adapter: Adapter, deadline: Deadline) -> dict[int, Decision]:
    data = ranks.receive(_topic(adapter), deadline)
    if data is None:
        log.warn_once(f"the rank that tunes [{adapter.shape}] sent nothing in time; using stock")
        return {}
    return {decision.tokens: decision for decision in Cache.from_bytes(data).read(Decision)}
