"""Runs the buckets' races in rounds, within budgets of configs, samples and time.

The opening round decides every bucket. The later ones go first to where they can save most. After
a fixed course of rounds, further ones go on for as long as they find something.
"""

import contextlib
import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from moe_autotune.families.base import KernelFamily
from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import Bench, State
from moe_autotune.search.field import Field, Heats
from moe_autotune.search.final import MAX_PAIRS
from moe_autotune.search.opening import Opening
from moe_autotune.search.prior import Prior
from moe_autotune.search.propose import Proposer
from moe_autotune.search.race import MIN_RIVALS, Race, Result

_BASE_CONFIGS, _CONFIGS_PER_BUCKET = 12, 4
"""Compiling costs far more than timing, and buckets share most of their configs."""
_CONFIGS_FOR_A_PACE = 3
"""A round with fewer new configs leaves cores idle, so it does not show how fast the host is."""
_LEAST_FURTHER_CONFIGS = 8
"""A further round has one new config for each bucket, and at least this many."""
_WORTH_GOING_ON = 0.001
"""The search has converged when its latest rounds together save less of the MoE time than this."""


@dataclass(frozen=True)
class _Round:
    """One round after the opening: how it proposes candidates, and what it may spend."""

    propose: Callable[[Proposer, Race, Sequence[Race]], Iterator[Candidate]]
    entrants: int
    samples: int
    """The timings for each bucket that has entrants, finals included. Unused ones carry over."""
    time: float
    """The share of the remaining time that its new configs may take to compile."""
    configs: float = 0
    """In the course, the share of the config budget that may be used up by this round's end."""


@dataclass(frozen=True)
class Effort:
    """How far a search goes: a bucket's entrants and samples in the opening, and what follows."""

    opening_entrants: int
    opening_samples: int
    seeded_samples: int = 0
    """The further samples in the opening for a bucket with seeds, one of which is likely to win."""
    course: Sequence[_Round] = ()
    """The rounds after which a bucket's search counts as finished."""
    patience: int = 0
    """Further rounds end once this many in a row have found next to nothing."""


_FURTHER_ROUNDS = (
    _Round(Proposer.from_timings, entrants=10, samples=100, time=0.4),
    _Round(Proposer.local_moves, entrants=8, samples=100, time=0.4),
    _Round(Proposer.from_timings, entrants=10, samples=100, time=0.4),
    _Round(Proposer.split_gemms, entrants=6, samples=70, time=0.4),
    _Round(Proposer.join_gemms, entrants=2, samples=40, time=0.4),
)
FULL_SEARCH = Effort(
    opening_entrants=MIN_RIVALS,
    opening_samples=10,
    seeded_samples=2 * MAX_PAIRS,
    course=(
        _Round(Proposer.from_prior, entrants=8, samples=21, configs=0.6, time=0.5),
        _Round(Proposer.local_moves, entrants=5, samples=18, configs=0.8, time=0.5),
        _Round(Proposer.local_moves, entrants=4, samples=17, configs=1.0, time=0.8),
        _Round(Proposer.split_gemms, entrants=6, samples=22, configs=1.2, time=0.8),
        _Round(Proposer.join_gemms, entrants=2, samples=12, configs=1.2, time=0.8),
    ),
    patience=len(_FURTHER_ROUNDS),
)
LONG_SEARCH = dataclasses.replace(FULL_SEARCH, patience=3 * FULL_SEARCH.patience)
"""The effort of `tune`, for which no server is waiting."""
QUICK_SEARCH = Effort(opening_entrants=4, opening_samples=14)
"""The effort under the interpreter, where a timing is a thousand times slower and meaningless."""


class Search:
    """The search over one layer group's buckets.

    `open`, `finish` and `go_on` are its stages. Each yields a bucket's result whenever it changes,
    and the last one for a bucket stands.
    """

    def __init__(
        self,
        bench: Bench,
        family: KernelFamily,
        prior: Prior,
        stocks: Mapping[Bucket, Candidate],
        seeds: Mapping[Bucket, Sequence[Candidate]],
        effort: Effort,
        compilers: int = 1,
    ) -> None:
        """`stocks` lists the buckets, most urgent first. `seeds` are entered before all else."""
        self._family, self._prior, self._seeds, self._effort = family, prior, seeds, effort
        self._field = Field(bench, prior.shape, stocks)
        self._proposer = Proposer(family, prior, self._field.compiled)
        self._unopened = list(self._field.races)
        self._finished: set[Bucket] = set()
        self._compilers, self._seconds_per_config = compilers, 0.0
        self._was_cramped = False
        """Whether a round was made smaller for lack of time, which leaves its races unfinished."""
        self.withdraw, self.close = self._field.withdraw, self._field.close

    def open(self, buckets: Collection[Bucket]) -> Iterator[Result]:
        """Run the opening round for these buckets."""
        field, races = self._field, [race for race in self._unopened if race.bucket in buckets]
        if races and field.has_time:
            self._unopened = [race for race in self._unopened if race not in races]
            field.renew_patience()
            field.granted_samples += self._effort.opening_samples * len(races)
            seeded = sum(bool(self._seeds.get(race.bucket)) for race in races)
            field.granted_samples += self._effort.seeded_samples * seeded
            with self._noting_pace():
                opening = Opening(field, self._family, self._prior, races, self._seeds)
                yield from opening.run(self._effort.opening_entrants)

    def finish(self) -> Iterator[Result]:
        """Run the opening for the buckets that have not had it, and then the course of rounds."""
        field = self._field
        yield from self.open([race.bucket for race in self._unopened])
        field.renew_patience()
        seeds = {c for each in self._seeds.values() for seed in each for c in (seed.up, seed.down)}
        config_budget = _BASE_CONFIGS + len(seeds)
        for races in self._by_urgency():
            config_budget += _CONFIGS_PER_BUCKET * len(races)
            yield from self._run_course(races, config_budget)
            if field.has_time and not self._was_cramped:
                for result in field.final_results(races):
                    self._finished.add(result.bucket)
                    yield result

    def go_on(self) -> Iterator[Result]:
        """Run further rounds, until the time is over or they have stopped finding anything."""
        self._field.renew_patience()
        for races in self._by_urgency() if self._effort.patience else ():
            for result in self._run_until_converged([r for r in races if r not in self._unopened]):
                yield dataclasses.replace(result, final=result.bucket in self._finished)

    def _by_urgency(self) -> Iterator[list[Race]]:
        """Yields the races with traffic, and then the others, which get the time that is left."""
        busy = [race for race in self._field.races if race.bucket.share > 0]
        return filter(None, (busy, [race for race in self._field.races if race not in busy]))

    def _run_course(self, races: Sequence[Race], config_budget: int) -> Iterator[Result]:
        """Run the course, and again for as long as time was left over after shrinking it."""
        field = self._field
        while True:
            self._was_cramped, compiled_before = False, len(field.compiled)
            for stage in self._effort.course:
                wanted = stage.configs * config_budget - len(field.compiled)
                # A slow host gets small rounds, since each learns from the one before it. The first
                # cuts no race short: the opening's few configs understate the pace, and later
                # rounds can catch up.
                if self._affordable(stage) < wanted and stage is not self._effort.course[0]:
                    self._was_cramped = True
                with self._noting_pace():
                    yield from self._run_heats(stage, self._enter(stage, races, wanted))
            has_advanced = len(field.compiled) > compiled_before
            if not (self._was_cramped and has_advanced and not field.is_impatient):
                return

    def _run_until_converged(self, races: Sequence[Race]) -> Iterator[Result]:
        """Each round's entrants compile while the round before it is timed."""
        field, wanted = self._field, max(len(races), _LEAST_FURTHER_CONFIGS)
        savings = deque([_saving(races)], maxlen=self._effort.patience + 1)
        stages = itertools.cycle(_FURTHER_ROUNDS)
        rounds = ((stage, self._enter(stage, races, wanted)) for stage in stages)
        upcoming = next(rounds)
        while field.has_time:
            with self._noting_pace():
                current, upcoming = upcoming, next(rounds)
                yield from self._run_heats(*current)
            savings.append(_saving(races))
            if len(savings) == savings.maxlen and savings[-1] - savings[0] < _WORTH_GOING_ON:
                return

    def _run_heats(self, stage: _Round, heats: Heats) -> Iterator[Result]:
        field = self._field
        entered = sum(max(1, len(entrants) / stage.entrants) for entrants in heats.values())
        field.granted_samples += int(stage.samples * entered)
        while heats and field.has_time:
            if ready := next((race for race in heats if self._can_start(race, heats[race])), None):
                yield from field.run_heat(ready, heats)
            else:
                field.bench.wait()

    def _affordable(self, stage: _Round) -> float:
        """Returns how many new configs this host can compile in the round's share of the time."""
        seconds = stage.time * self._field.bench.time_left_s()
        return seconds / self._seconds_per_config if self._seconds_per_config else math.inf

    def _enter(self, stage: _Round, races: Sequence[Race], new_configs: float) -> Heats:
        """Choose each race's entrants, and start compiling them."""
        field, stakes, heats = self._field, self._field.stakes(), {}
        races = [race for race in races if not (race.abandoned or race in field.closed)]
        races.sort(key=stakes.__getitem__, reverse=True)
        if (affordable := self._affordable(stage)) < new_configs:
            new_configs = round(affordable)
        if self._compilers > 1 and affordable >= 1:
            # A round takes no longer if every compiler has work until its end.
            new_configs = self._compilers * max(1, round(new_configs / self._compilers))
        budget = len(field.compiled) + new_configs
        most = max(stage.entrants, math.ceil(self._compilers / max(1, len(races))))
        for done, race in enumerate(races):
            if not field.has_time:
                break
            # Early buckets may take more than an even share, since later ones reuse their configs.
            fair = 1.5 * (budget - len(field.compiled)) / (len(races) - done + 0.5)
            limit = min(int(budget), len(field.compiled) + round(fair))
            proposals = stage.propose(self._proposer, race, field.races)
            entrants = list(itertools.islice(field.admit(race, proposals, limit), most))
            if entrants or race.result is None:
                heats[race] = entrants
        return heats

    def _can_start(self, race: Race, entrants: Sequence[Candidate]) -> bool:
        may_miss = len(entrants) // 2 if self._field.is_impatient else 0
        return len(self._field.those(State.COMPILING, race, entrants)) <= may_miss

    @contextlib.contextmanager
    def _noting_pace(self) -> Iterator[None]:
        field = self._field
        left_s, configs_before = field.bench.time_left_s(), len(field.compiled)
        yield
        configs = len(field.compiled) - configs_before
        if configs >= _CONFIGS_FOR_A_PACE and math.isfinite(left_s):
            self._seconds_per_config = (left_s - field.bench.time_left_s()) / configs


def _saving(races: Sequence[Race]) -> float:
    """Returns the share of these buckets' MoE time that their winners have saved so far."""
    # Half of the weight is spread evenly, because the traffic may move.
    traffic = sum(race.bucket.share for race in races) or math.inf
    return sum(r.progress * (r.bucket.share / traffic + 1 / len(races)) / 2 for r in races)
