"""Runs the buckets' races in rounds, within budgets of configs, samples and time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from moe_autotune.families.base import Family
from moe_autotune.records import Bucket, Candidate, Config
from moe_autotune.search.bench import Bench, State
from moe_autotune.search.prior import Prior
from moe_autotune.search.propose import Proposer
from moe_autotune.search.race import Race, Result
from moe_autotune.search.stats import MIN_PAIRS, Noise

_BASE_CONFIGS, _CONFIGS_PER_BUCKET = 12, 4
"""Compiling costs far more than timing, and buckets share most of their configs."""
_QUIET_SIGMA = 0.03
_MAX_NOISE_FACTOR = 3.0
"""Above `_QUIET_SIGMA`, the samples allowed grow with the variance, up to this factor."""
_IMPATIENT_BELOW = 1 / 3
"""With this share of the time left, a heat no longer waits for its slowest compilations."""


@dataclass(frozen=True)
class _Round:
    propose: Callable[[Proposer, Race, Sequence[Race]], Iterator[Candidate]]
    entrants: int
    samples: int
    """Per bucket that has entrants, finals included. What is not used carries over."""
    configs: float
    """The share of the config budget that may be used up by the end of this round."""


FULL_SEARCH = (
    _Round(Proposer.from_prior, entrants=8, samples=30, configs=0.6),
    _Round(Proposer.local_moves, entrants=5, samples=19, configs=0.8),
    _Round(Proposer.local_moves, entrants=4, samples=17, configs=1.0),
    _Round(Proposer.split_gemms, entrants=6, samples=22, configs=1.2),
    _Round(Proposer.join_gemms, entrants=2, samples=12, configs=1.2),
)
QUICK_SEARCH = (_Round(Proposer.from_prior, entrants=4, samples=14, configs=0.6),)
"""For the interpreter, where a sample takes a thousand times as long and means nothing."""


def search(
    bench: Bench,
    family: Family,
    prior: Prior,
    stocks: Mapping[Bucket, Candidate],
    seeds: Mapping[Bucket, Sequence[Candidate]] | None = None,
    rounds: Sequence[_Round] = FULL_SEARCH,
) -> Iterator[Result]:
    """Yields a bucket's result whenever it changes. The last one for a bucket stands.

    `stocks` lists the buckets, most urgent first. `seeds` are entered before anything else.
    """
    schedule = _Schedule(bench, family, prior, seeds or {})
    races = [Race(bench, bucket, stock, schedule.noise) for bucket, stock in stocks.items()]
    # Buckets without traffic get the time that is left when the others are done.
    for busy in (True, False):
        yield from schedule.run([r for r in races if (r.bucket.share > 0) == busy], rounds)


class _Schedule:
    def __init__(
        self,
        bench: Bench,
        family: Family,
        prior: Prior,
        seeds: Mapping[Bucket, Sequence[Candidate]],
    ) -> None:
        self.noise = Noise()
        self._bench, self._family, self._seeds = bench, family, seeds
        self._compiled: dict[Config, None] = {}
        self._proposer = Proposer(family, prior, self._compiled)
        self._races: list[Race] = []
        self._granted_samples = 0
        self._impatient_s = bench.time_left_s() * _IMPATIENT_BELOW

    def run(self, races: list[Race], rounds: Sequence[_Round]) -> Iterator[Result]:
        self._races += races
        cut_short: set[Race] = set()
        for stage in rounds:
            heats = self._enter(stage, [race for race in races if not race.abandoned])
            self._granted_samples += stage.samples * len(heats)
            while heats and self._bench.time_left_s() > 0:
                race = next((race for race in heats if self._can_start(race, heats[race])), None)
                if race is None:
                    self._bench.wait()
                    continue
                if self._compiling(race, heats[race]):
                    cut_short.add(race)
                before = race.result
                self._run_heat(race, heats)
                if race.result and (before is None or race.result.winner != before.winner):
                    yield race.result
            if self._bench.time_left_s() <= 0:
                return
            races = sorted(races, key=_stake, reverse=True)
        for race in races:
            if race.result and race not in cut_short and not race.abandoned:
                yield dataclasses.replace(race.result, final=True)

    def _enter(self, stage: _Round, races: Sequence[Race]) -> dict[Race, list[Candidate]]:
        """Choose each race's entrants, and start compiling them."""
        budget = stage.configs * (_BASE_CONFIGS + _CONFIGS_PER_BUCKET * len(self._races))
        for race in races:
            self._compiled |= dict.fromkeys((race.stock.up, race.stock.down))
        heats = {}
        for done, race in enumerate(races):
            if self._bench.time_left_s() <= 0:
                break
            if not self._bench.prepare(race.bucket, race.stock):
                race.abandoned = True
                continue
            # Early buckets may take more than an even share, since later ones reuse their configs.
            fair = 1.5 * (budget - len(self._compiled)) / (len(races) - done + 0.5)
            proposals = itertools.chain(
                filter(self._family.is_valid, self._seeds.get(race.bucket, ())),
                stage.propose(self._proposer, race, self._races),
            )
            limit = min(int(budget), len(self._compiled) + round(fair))
            entrants = list(itertools.islice(self._admit(race, proposals, limit), stage.entrants))
            if entrants or race.result is None:
                heats[race] = entrants
        return heats

    def _admit(self, race: Race, proposals: Iterable[Candidate], limit: int) -> Iterator[Candidate]:
        for candidate in proposals:
            new = [
                c for c in dict.fromkeys((candidate.up, candidate.down)) if c not in self._compiled
            ]
            affordable = not new or len(self._compiled) + len(new) <= limit
            if candidate in race.tried or not affordable:
                continue
            if self._bench.prepare(race.bucket, candidate):
                self._compiled |= dict.fromkeys(new)
                race.tried.add(candidate)
                yield candidate

    def _compiling(self, race: Race, candidates: Iterable[Candidate]) -> int:
        return sum(self._bench.state(race.bucket, c) is State.COMPILING for c in candidates)

    def _can_start(self, race: Race, entrants: Sequence[Candidate]) -> bool:
        impatient = self._bench.time_left_s() < self._impatient_s
        may_miss = len(entrants) // 2 if impatient else 0
        return not self._compiling(race, [race.stock]) and (
            self._compiling(race, entrants) <= may_miss
        )

    def _run_heat(self, race: Race, heats: dict[Race, list[Candidate]]) -> None:
        noisy = min(max((self.noise.sigma / _QUIET_SIGMA) ** 2, 1), _MAX_NOISE_FACTOR)
        left = noisy * self._granted_samples - sum(other.samples for other in self._races)
        # Half of the samples go evenly, and half to where the serving time is.
        stakes = sum(_stake(other) for other in heats)
        share = (1 / len(heats) + (_stake(race) / stakes if stakes else 1 / len(heats))) / 2
        entrants = heats.pop(race)
        ready = [c for c in entrants if self._bench.state(race.bucket, c) is State.READY]
        in_use = {other.result.winner for other in self._races if other.result}
        for_heat = max(left * share - noisy * 2 * MIN_PAIRS, min(left, len(ready) + 1))
        # A final may borrow from the later heats, but leaves each enough to time its entrants.
        reserved = sum(len(others) + 1 + 2 * MIN_PAIRS for others in heats.values())
        race.run(ready, in_use, max(0, int(for_heat)), int(max(left - reserved, for_heat)))


def _stake(race: Race) -> float:
    """Serving time that may be saved. Where stock was far off, there is more to be found."""
    gain = race.result.stock_ms / race.result.winner_ms if race.result else 1.0
    return race.bucket.share * gain
