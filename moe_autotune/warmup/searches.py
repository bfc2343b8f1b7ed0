"""Sets up the search that suits a layer group's kernels, its device and the time at hand."""

from collections.abc import Mapping, Sequence

from moe_autotune.families.split import OwnFamilies
from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import Bench
from moe_autotune.search.examples import gather_examples
from moe_autotune.search.learned import advice_of, shipped_ranker
from moe_autotune.search.prior import Prior
from moe_autotune.search.schedule import FULL_SEARCH, LONG_SEARCH, QUICK_SEARCH, Search
from moe_autotune.search.split import SplitSearch
from moe_autotune.warmup.group import GroupState

_EFFORT_AHEAD = 2
"""`tune`, for which no server is waiting, may compile this many times a start's configs of ours."""


def search_for(
    group: GroupState, bench: Bench, seeds: Mapping[Bucket, Sequence[Candidate]]
) -> Search | SplitSearch:
    adapter, server, compilers = group.adapter, group.context.server, group.runner.pool.workers
    family, shape, environment = adapter.family, adapter.shape, adapter.environment
    stocks = {bucket: adapter.stock(bucket.tokens) for bucket in group.to_race}
    if isinstance(family, OwnFamilies):
        factor = 0 if environment.interpreted else _EFFORT_AHEAD if server.ahead else 1
        return SplitSearch(
            bench, family.members, shape, stocks, seeds, factor, compilers, adapter.fits
        )
    examples = gather_examples(environment, group.cache, server.config_folders)
    advice = advice_of(shipped_ranker(), family, shape, adapter.limits)
    prior = Prior(family, shape, environment.device, examples, advice)
    effort = LONG_SEARCH if server.ahead else FULL_SEARCH
    effort = QUICK_SEARCH if environment.interpreted else effort
    return Search(bench, family, prior, stocks, seeds, effort, compilers)
