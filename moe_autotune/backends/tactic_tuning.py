"""Has FlashInfer tune a layer at every token count, including those that an engine leaves out."""

import bisect
import functools
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from moe_autotune import log
from moe_autotune.backends import flashinfer, tactics
from moe_autotune.deadline import Deadline
from moe_autotune.engine.group import LayerGroup
from moe_autotune.formats.tuned_tactics import as_file
from moe_autotune.policy.traffic import Load, step_cost, traffic_of
from moe_autotune.records import LayerShape
from moe_autotune.server import Progress
from moe_autotune.settings import Settings
from moe_autotune.store.file import read_cache
from moe_autotune.store.writer import CacheWriter


def tune_tactics(
    group: LayerGroup,
    settings: Settings,
    writer: CacheWriter,
    tokens: Sequence[int],
    progress: Progress,
) -> int | None:
    """Tune the buckets of `tokens`, or else all. Returns how many the budget did not reach.

    It returns None for a layer that does not use FlashInfer's tuner.
    """
    if not (group.runs_alone and flashinfer.is_backend(group.kernel_source)):
        return None
    # The first call builds the kernels, which a server would do too.
    flashinfer.warn_of_long_build()
    tactics.run_layer(group, 1)
    if not flashinfer.is_in_use():
        return None
    cache, place = read_cache(settings.cache), group.environment
    # What the cache holds is not tuned again, so a stopped run resumes.
    if known := tactics.usable(cache, place.engine, place.device):
        flashinfer.load(as_file(known))
    traffic = traffic_of(cache, group.shape, settings.workload, time.time())
    buckets = by_urgency(flashinfer.buckets_up_to(group.max_tokens), group.shape, traffic, tokens)
    deadline = Deadline.after(settings.budget_s)
    for done, bucket in enumerate(buckets):
        if deadline.passed:
            return len(buckets) - done
        flashinfer.tune_bucket(bucket, functools.partial(tactics.run_layer, group, bucket))
        new = tactics.new_tactics(known, place, group.shape)
        if not (known := known + new):
            return None
        writer.add(new)
        progress("tuning FlashInfer", done + 1, len(buckets))
    log.info(f"FlashInfer has tactics for {len(buckets)} token counts [{group.shape}]")
    return 0


def by_urgency(
    buckets: Sequence[int], shape: LayerShape, traffic: Mapping[int, Load], only: Sequence[int] = ()
) -> list[int]:
    """The buckets with the most traffic are first. The largest follow, as engines skip those."""

    def bucket_of(tokens: int) -> int:
        return buckets[min(bisect.bisect_left(buckets, tokens), len(buckets) - 1)]

    cost = Counter[int]()
    for tokens, load in traffic.items():
        cost[bucket_of(tokens)] += round(load.steps * step_cost(shape, tokens))
    wanted = {bucket_of(tokens) for tokens in only} or buckets
    return sorted(wanted, key=lambda bucket: (-cost[bucket], -bucket))
