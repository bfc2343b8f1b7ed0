"""The candidates that a race tries before all others: imported ones, and earlier winners."""

from collections import defaultdict
from collections.abc import Iterable

from moe_autotune.families.base import KernelFamily
from moe_autotune.policy.buckets import distance
from moe_autotune.records import Candidate, Decision, Environment, ImportedConfig

_MOST_SEEDS = 3


def imported_seeds(
    entries: Iterable[ImportedConfig], family: KernelFamily, tokens: int
) -> list[Candidate]:
    """Returns what the latest imported files would have the engine launch at this count."""
    files: dict[tuple[float, str], list[ImportedConfig]] = defaultdict(list)
    for entry in entries:
        files[entry.at, entry.device].append(entry)
    latest = (files[file] for file in sorted(files, reverse=True)[:_MOST_SEEDS])
    nearest = (min(file, key=lambda entry: abs(entry.tokens - tokens)) for file in latest)
    return [seed for entry in nearest if (seed := _adapted(entry.candidate, family))]


def _adapted(candidate: Candidate, family: KernelFamily) -> Candidate | None:
    up, down = family.adapt(candidate.up), family.adapt(candidate.down)
    return Candidate(candidate.family, up, down) if up and down else None


def inherited_seeds(
    decisions: Iterable[Decision], family: KernelFamily, tokens: int, workload: str
) -> dict[Candidate, Environment]:
    """Returns the last winner at this count, with the environment in which it won.

    If its search was cut short, the last winner of a finished search comes with it. Where stock
    won, it counts as the winner, since today's stock may be another.
    """
    covering: dict[Environment, list[Decision]] = defaultdict(list)
    for decision in decisions:
        if decision.tokens > 0 and decision.low <= tokens <= decision.high:
            covering[decision.environment].append(decision)
    served = (
        min(each, key=lambda d: (distance(tokens, d.tokens), d.workload != workload, -d.at))
        for each in covering.values()
    )
    latest_first = sorted(served, key=lambda decision: -decision.at)
    seeds: dict[Candidate, Environment] = {}
    for decision in latest_first[:1] + [d for d in latest_first if d.final][:1]:
        if seed := _adapted(decision.winner, family):
            seeds.setdefault(seed, decision.environment)
    return seeds


def origin_of(then: Environment, now: Environment) -> str:
    """Returns the words by which the log tells another environment from this one."""
    versions = f"{then.engine} {then.engine_version} with Triton {then.triton_version}"
    same = (then.engine_version, then.triton_version) == (now.engine_version, now.triton_version)
    return f"{versions} and kernel {then.kernel_hash}" if same else versions
