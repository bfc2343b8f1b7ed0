"""Sets up the search that suits a layer group's kernels, its device and the time at hand."""

import itertools
from collections.abc import Mapping, Sequence

from moe_autotune.families.base import Space
from moe_autotune.families.split import OwnFamilies
from moe_autotune.policy.served import Rules
from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import Bench
from moe_autotune.search.examples import gather_examples
from moe_autotune.search.learned import advice_of, shipped_ranker
from moe_autotune.search.prior import Prior
from moe_autotune.search.schedule import Search
from moe_autotune.search.shortlist import Shortlist
from moe_autotune.warmup.tuning import Tuning

_EFFORT_AHEAD = 2
"""`tune`, for which no server is waiting, may compile this many times a start's configs."""
_INTERPRETED_RIVALS = 4


def search_for(tuning: Tuning, bench: Bench, seeds: Mapping[Bucket, Sequence[Candidate]]) -> Search:
    """Under the interpreter, where a timing is slow and meaningless, only seeds are raced."""
    group, server, runner = tuning.group, tuning.context.server, tuning.runner
    family, shape, environment = group.family, group.shape, group.environment
    stocks = {bucket: group.stock(bucket.tokens) for bucket in tuning.to_race}
    spaces: Sequence[Space]
    if isinstance(family, OwnFamilies):
        spaces = family.members
    else:
        examples = gather_examples(environment, tuning.cache, server.config_folders)
        advice = advice_of(shipped_ranker(), family, shape, group.limits)
        prior = Prior(family, shape, environment.device, examples, advice)
        spaces = [shortlist := Shortlist(family, prior, len(stocks))]
        if environment.interpreted:
            seeds = {b: _filled(seeds[b], b.tokens, shortlist, runner.rules) for b in stocks}
    effort = 0 if environment.interpreted else _EFFORT_AHEAD if server.ahead else 1
    return Search(bench, spaces, shape, stocks, seeds, effort, runner.pool.workers, group.fits)


def _filled(
    seeds: Sequence[Candidate], tokens: int, shortlist: Shortlist, rules: Rules
) -> list[Candidate]:
    """Returns the seeds, and after them as many of the prior's best as make up the rivals."""
    offered = dict.fromkeys([*seeds, *shortlist.likeliest(tokens)])
    rivals = (c for c in offered if c != rules.stock(tokens) and rules.may_run(c, tokens))
    return [*seeds, *itertools.islice(rivals, _INTERPRETED_RIVALS)]
