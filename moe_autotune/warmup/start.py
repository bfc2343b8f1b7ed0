"""One start: plan, race, install and profile.

It runs after the engine has loaded its weights, and before the engine captures its graphs.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence

from moe_autotune import log
from moe_autotune.engine.device import without_gradients
from moe_autotune.engine.group import LayerGroup
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.resources import compiler_count
from moe_autotune.monitor.summary import Summary
from moe_autotune.monitor.verdict import log_verdict
from moe_autotune.server import Server
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.file import open_in_time
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.audit import runs_on_default
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.install import install, stock_on_failure
from moe_autotune.warmup.plan import plan
from moe_autotune.warmup.profile import profile
from moe_autotune.warmup.race import race
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.rescue import rescue
from moe_autotune.warmup.team import Team
from moe_autotune.warmup.tuning import Context, Tuning, link

FindGroups = Callable[[], Sequence[LayerGroup]]


def warm_up(
    find: FindGroups,
    server: Server,
    settings: Settings,
    ranks: Ranks,
    writer: CacheWriter | None = None,
    budget: Budget | None = None,
) -> list[Summary]:
    """Tune the layer groups that `find` returns. Every rank of the server must call this.

    It returns a summary of each group that this rank leads, which are also the groups whose
    traffic this rank must count. If it raises, every layer is left on stock or on winners that
    passed all checks.
    """
    writer, budget = writer or CacheWriter(settings.cache), budget or Budget(settings.budget_s)
    context = Context(server, settings, writer, budget)
    with _prepared(find, context, ranks) as team:
        with stock_on_failure(team):
            with plan(team, context):
                race(team, context)
            install(team, context)
        profile(team, context)
        summaries = _summarize(team, context)
    if ranks.have_all_finished:
        for tuning in team.tunings:
            tuning.record_success()
    return summaries


@contextlib.contextmanager
def _prepared(find: FindGroups, context: Context, ranks: Ranks) -> Iterator[Team]:
    """Find the groups, let the engine build what they need, and meet the other ranks.

    When the block ends, the compiler processes and all scratch memory are released.
    """
    budget, settings = context.budget, context.settings
    team, tunings = Team(ranks, budget), []
    with ranks.together(lambda: budget.end_of_grace) as folder, contextlib.ExitStack() as cleanup:
        cleanup.callback(team.leave)
        with budget.engine_may_build():
            groups = find()
        if groups:
            cleanup.enter_context(without_gradients(inference_mode=context.server.inference_mode))
            may_begin_anew = settings.mode is not Mode.USE
            cache = open_in_time(settings.cache, settings.budget_s, may_begin_anew=may_begin_anew)
            cleanup.callback(context.writer.flush)
            pool = CompilerPool(compiler_count(ranks.on_host), folder)
            tunings = [Tuning(group, context, cache, pool) for group in groups]
            link(tunings)
            for tuning in tunings:
                cleanup.push(functools.partial(tuning.close, tunings))
            cleanup.callback(gc.collect)
            cleanup.callback(pool.close)
        # The backends' groups come last, and their stock must be settled before ours races it.
        for tuning in reversed(tunings):
            tuning.make_first_use_builds(budget)
            rescue(tuning, budget.end_of_race)
        team.meet(tunings)
        # This runs first when the block ends, so that no other rank waits for the cleanups above.
        cleanup.callback(team.leave)
        if tunings and budget.engine_builds_s:
            log.info(
                f"the engine took {budget.engine_builds_s:.1f} s to build and load the kernels "
                "that it needs on first use, as it would without tuning; the budget starts now"
            )
        yield team


def _summarize(team: Team, context: Context) -> list[Summary]:
    team.compare_tables()
    for tuning in team.tunings:
        tuning.summary.seconds = context.budget.spent_s
        tuning.summary.failure = tuning.runner.failure
        tuning.summary.barred = set(tuning.runner.rules.barred)
        if tuning.leads and tuning.summary.winners:
            tuning.summary.replaces_default = runs_on_default(tuning.group, context.server)
        log_verdict(tuning.summary, leads=tuning.leads)
        if tuning.leads and tuning.group.declined:
            log.info(tuning.group.declined)
    return [tuning.summary for tuning in team.led]
