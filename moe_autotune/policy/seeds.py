"""The candidates that a race tries before all others: imported ones, and earlier winners."""

from collections import defaultdict

from moe_autotune.devices import device_distance
from moe_autotune.families.base import KernelFamily
from moe_autotune.policy.buckets import distance
from moe_autotune.records import Candidate, Decision, Environment, ImportedConfig, LayerShape
from moe_autotune.store.cache import Cache

_MOST_SEEDS = 3


class Imports:
    """The entries of imported config files that are for this shape and generation of device."""

    def __init__(self, cache: Cache, environment: Environment, shape: LayerShape) -> None:
        experts = shape.local_experts, shape.local_experts + shape.fused_shared
        # SGLang names an int4 file by the packed width, and vLLM by the whole.
        packed = shape.sharded_intermediate // (2 if shape.quantization == "int4_wo" else 1)
        self.entries = [
            entry
            for entry in cache.read(ImportedConfig)
            if not environment.is_ours
            and entry.local_experts in experts
            and entry.sharded_intermediate in (shape.sharded_intermediate, packed)
            and entry.quantization == shape.quantization
            and (not entry.device or device_distance(entry.device, environment.device) < 1)
        ]

    @property
    def latest(self) -> dict[Candidate, float]:
        """Returns when each candidate was imported. Decisions from before that are raced again."""
        return {e.candidate: e.at for e in sorted(self.entries, key=lambda entry: entry.at)}

    def seeds(self, family: KernelFamily, tokens: int) -> list[Candidate]:
        """Returns what the latest imported files would have the engine launch at this count."""
        files: dict[tuple[float, str], list[ImportedConfig]] = defaultdict(list)
        for entry in self.entries:
            files[entry.at, entry.device].append(entry)
        seeds = []
        for file in sorted(files, reverse=True)[:_MOST_SEEDS]:
            nearest = min(files[file], key=lambda entry: abs(entry.tokens - tokens)).candidate
            up, down = family.adapt(nearest.up), family.adapt(nearest.down)
            if up and down:
                seeds.append(Candidate(nearest.family, up, down))
        return seeds


class Inherited:
    """The decisions for this shape, engine and GPU that were made in another environment.

    They are never served as they are, because a new kernel or compiler may be slower or wrong.
    """

    def __init__(self, cache: Cache, environment: Environment, shape: LayerShape) -> None:
        self.decisions = [
            d
            for d in cache.read(Decision, shape=shape)
            if d.environment != environment
            and d.environment.is_ours == environment.is_ours
            and (d.environment.engine, d.environment.device)
            == (environment.engine, environment.device)
        ]

    def seeds(
        self, family: KernelFamily, tokens: int, workload: str
    ) -> dict[Candidate, Environment]:
        """Returns the last winner at this count, with the environment in which it won.

        If its search was cut short, the last winner of a finished search comes with it. Where stock
        won, it counts as the winner, since today's stock may be another.
        """
        covering: dict[Environment, list[Decision]] = defaultdict(list)
        for decision in self.decisions:
            if decision.tokens > 0 and decision.low <= tokens <= decision.high:
                covering[decision.environment].append(decision)
        served = (
            min(each, key=lambda d: (distance(tokens, d.tokens), d.workload != workload, -d.at))
            for each in covering.values()
        )
        latest_first = sorted(served, key=lambda decision: -decision.at)
        seeds: dict[Candidate, Environment] = {}
        for decision in latest_first[:1] + [d for d in latest_first if d.final][:1]:
            up, down = family.adapt(decision.winner.up), family.adapt(decision.winner.down)
            if up and down:
                seeds.setdefault(Candidate(decision.winner.family, up, down), decision.environment)
        return seeds


def origin_of(then: Environment, now: Environment) -> str:
    """Returns the words by which the log tells another environment from this one."""
    versions = f"{then.engine} {then.engine_version} with Triton {then.triton_version}"
    same = (then.engine_version, then.triton_version) == (now.engine_version, now.triton_version)
    return f"{versions} and kernel {then.kernel_hash}" if same else versions
