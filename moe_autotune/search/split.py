"""The search over our own kernels, whose two GEMMs have configs of their own.

Each round compiles the few configs that are expected to save most over all buckets, and then has
each bucket time the pairs of compiled configs that are likeliest to beat its leader.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from moe_autotune.families.split import SplitFamily
from moe_autotune.records import Bucket, Candidate, Config, LayerShape
from moe_autotune.search.belief import Belief, Grid, Mask, place_of_least
from moe_autotune.search.bench import Bench, State
from moe_autotune.search.field import Field, Heats
from moe_autotune.search.race import MIN_RIVALS, Race, Result

_OPENING_TOLERANCE = 0.1
"""The opening compiles configs until each bucket has a pair this near the model's best."""
_LEAST_NEW_CONFIGS, _MOST_NEW_CONFIGS = 2, 6
"""A round compiles as many configs as there are compilers, within these bounds."""
_ENTRANTS, _SAMPLES_PER_ENTRANT, _SAMPLES_PER_HEAT = 4, 5, 12
_WORTH_TIMING, _WORTH_COMPILING = 0.002, 0.0005
"""The expected gains, in one bucket and over all, below which a pair or a config is left out."""
_LAST_ROUNDS = 3
"""These rounds compile nothing, and pair the best configs anew."""
_MOST_DROPPED = 4
"""A family leaves a bucket once this many of its candidates have had to be dropped there."""


class SplitSearch:
    """The search over one layer group's buckets. It has the stages of `schedule.Search`."""

    def __init__(
        self,
        bench: Bench,
        families: Sequence[SplitFamily],
        shape: LayerShape,
        stocks: Mapping[Bucket, Candidate],
        seeds: Mapping[Bucket, Sequence[Candidate]],
        effort: float = 1,
        compilers: int = 1,
        fits: Callable[[Candidate, int], bool] = lambda candidate, tokens: True,
    ) -> None:
        """`effort` multiplies the configs that may be compiled. With 0, only seeds are raced.

        A candidate `fits` a token count if the server has the memory to run it there.
        """
        self._field = Field(bench, shape, stocks)
        new_configs = min(max(compilers, _LEAST_NEW_CONFIGS), _MOST_NEW_CONFIGS)
        self._searches = [
            _FamilySearch(self._field, family, seeds, effort, new_configs) for family in families
        ]
        for search in self._searches:
            search.keep_to(fits)
        self.withdraw, self.close = self._field.withdraw, self._field.close

    def open(self, buckets: Collection[Bucket]) -> Iterator[Result]:
        """Have each family meet stock in these buckets."""
        for search in self._searches:
            yield from search.open([race for race in search.races if race.bucket in buckets])

    def finish(self) -> Iterator[Result]:
        """Run the families' rounds. A bucket is final once all of its families have had theirs."""
        field = self._field
        yield from self.open([race.bucket for race in field.races])
        for done, search in enumerate(self._searches, 1):
            yield from search.finish()
            if field.has_time:
                waiting = {race for later in self._searches[done:] for race in later.races}
                yield from field.final_results(r for r in search.races if r not in waiting)

    def go_on(self) -> Iterator[Result]:
        """Nothing is left after `finish`, which ends when no config is expected to save more."""
        return iter(())


class _FamilySearch:
    """One family's part in the races of the buckets that it suits."""

    def __init__(
        self,
        field: Field,
        family: SplitFamily,
        seeds: Mapping[Bucket, Sequence[Candidate]],
        effort: float,
        new_configs: int,
    ) -> None:
        self._field, self._grid, self._new_configs = field, Grid(family), new_configs
        self.races = [race for race in field.races if race.bucket.tokens in family.counts]
        self._beliefs = {race: Belief(self._grid, race.bucket.tokens) for race in self.races}
        self._seeds = {r: [*filter(family.is_valid, seeds.get(r.bucket, ()))] for r in self.races}
        self._most_configs = int(effort * family.most_configs)
        self._chosen: set[Config] = set()
        """The configs that have been chosen for compiling."""
        self._broken: set[Config] = set()
        self._opened: set[Race] = set()

    def keep_to(self, fits: Callable[[Candidate, int], bool]) -> None:
        """Leave out the pairs that do not fit, which the up GEMM's config alone decides."""
        for race, belief in self._beliefs.items():
            for up in np.flatnonzero(belief.is_open.any(axis=1)):
                pair = self._grid.candidate_at((int(up), int(belief.is_open[up].argmax())))
                if not fits(pair, race.bucket.tokens):
                    belief.rule_out(int(up))

    def open(self, races: Sequence[Race]) -> Iterator[Result]:
        """Run rounds until stock has met two of the family's candidates in each race."""
        field = self._field
        waiting = [race for race in races if race not in self._opened]
        self._opened.update(waiting)
        while field.has_time and (waiting := [r for r in waiting if self._lacks_rivals(r)]):
            heats = {race: [*field.admit(race, self._seeds[race])] for race in waiting}
            self._learn()
            # A seed is most often the last winner, so it needs no rivals that are nearly the best.
            while (needy := [r for r in waiting if self._is_needy(r, heats[r])]) and self._choose(
                needy, self._most_configs
            ):
                pass
            self._learn()
            for race in waiting:
                heats[race] += self._entrants(race, max(1, MIN_RIVALS - len(heats[race])), 0)
                race.out_of_rivals = not heats[race]
            waiting = [race for race in waiting if heats[race]]
            yield from self._run({race: heats[race] for race in waiting})

    def finish(self) -> Iterator[Result]:
        field, idle_rounds = self._field, 0
        while field.has_time and self._most_configs and idle_rounds < _LAST_ROUNDS:
            races = [race for race in self.races if not (race.abandoned or race in field.closed)]
            before = len(self._chosen)
            self._learn()
            limit = min(self._most_configs, before + self._new_configs)
            while self._choose(races, limit, _WORTH_COMPILING):
                pass
            idle_rounds += len(self._chosen) == before
            self._learn()
            heats = {race: self._entrants(race, _ENTRANTS, _WORTH_TIMING) for race in races}
            # A leader that has not won its final yet gets another.
            unproven = (r for r in races if not r.result or r.result.winner != r.leader)
            yield from self._run({r: heats[r] for r in (*filter(heats.get, races), *unproven)})

    def _lacks_rivals(self, race: Race) -> bool:
        met = sum(rival.family == self._grid.family.name for rival in race.rivals)
        return met < MIN_RIVALS and not (race.abandoned or race in self._field.closed)

    def _is_needy(self, race: Race, seeds: Sequence[Candidate]) -> bool:
        """Whether the opening must compile another config for this race."""
        belief = self._beliefs[race]
        usable = self._compiled() & belief.is_open
        if not belief.is_open.any() or len(seeds) >= MIN_RIVALS:
            return False
        if len(seeds) + usable.sum() < MIN_RIVALS:
            return True
        behind = belief.means[usable].min() - belief.means.min()
        return bool(not seeds and behind > _OPENING_TOLERANCE)

    def _compiled(self) -> Mask:
        up, down = self._grid.among(self._chosen - self._broken)
        return np.outer(up, down) & self._grid.is_valid

    def _learn(self) -> None:
        """Bring the beliefs up to date with the races."""
        name, broken = self._grid.family.name, self._grid.among(self._broken)
        for race, belief in self._beliefs.items():
            tried = [candidate for candidate in race.tried if candidate.family == name]
            self._chosen.update(config for each in tried for config in (each.up, each.down))
            for place in filter(None, map(self._grid.place_of, tried)):
                belief.is_open[place] = False
            belief.is_open[broken[0]] = belief.is_open[:, broken[1]] = False
            if sum(c in race.rivals and c not in race.estimates for c in tried) >= _MOST_DROPPED:
                belief.is_open[:] = False
            belief.learn({c: race.estimates[c].mean for c in tried if c in race.estimates})

    def _choose(self, races: Sequence[Race], limit: int, least_gain: float = 0) -> bool:
        """Choose the config, or the two, with the most to gain. Returns False if none will do."""
        room, compiled = limit - len(self._chosen), self._compiled()
        if room < 1 or not races:
            return False
        has_up, has_down = self._grid.among(self._chosen)
        by_up, by_down = np.zeros(len(has_up)), np.zeros(len(has_down))
        by_pair = np.zeros(compiled.shape)
        for race in races:
            weight = (race.bucket.share + 1 / len(self.races)) / 2
            gains = weight * self._beliefs[race].gains(_leading_time(race), compiled)
            by_up += (gains * has_down).max(axis=1) * ~has_up
            by_down += (gains.T * has_up).max(axis=1) * ~has_down
            by_pair += gains * np.outer(~has_up, ~has_down) / 2
        spaces = self._grid.family.spaces
        both = self._grid.candidate_at(place_of_least(-by_pair))
        can_pair = len(self._chosen) + 2 <= self._most_configs
        gain, configs = max(
            (by_up.max(), [spaces["up"][by_up.argmax()]]),
            (by_down.max(), [spaces["down"][by_down.argmax()]]),
            (by_pair.max() * can_pair, [both.up, both.down]),
            key=lambda option: option[0],
        )
        if gain <= least_gain:
            return False
        self._chosen.update(configs)
        added = self._compiled() & ~compiled
        for belief in (self._beliefs[race] for race in races):
            if place := belief.best_of(added & belief.is_open):
                belief.suppose(place)
        return True

    def _entrants(self, race: Race, most: int, least_gain: float) -> list[Candidate]:
        """Returns the compiled pairs that are likeliest to beat the leader, and prepares them."""
        belief, compiled, entrants = self._beliefs[race], self._compiled(), list[Candidate]()
        while len(entrants) < most and self._field.has_time:
            gains = belief.gains(_leading_time(race)) * compiled
            if gains.max() <= least_gain:
                break
            place = place_of_least(-gains)
            belief.is_open[place] = False
            for candidate in self._field.admit(race, [self._grid.candidate_at(place)]):
                entrants.append(candidate)
                belief.suppose(place)
        return entrants

    def _run(self, heats: Heats) -> Iterator[Result]:
        field = self._field
        for race in [race for race in heats if not field.bench.prepare(race.bucket, race.stock)]:
            race.abandoned = True
            del heats[race]
        entered = [(race, candidate) for race in heats for candidate in heats[race]]
        field.granted_samples += _SAMPLES_PER_HEAT * len(heats)
        field.granted_samples += _SAMPLES_PER_ENTRANT * len(entered)
        while heats and field.has_time:
            ready = (r for r in heats if not field.those(State.COMPILING, r, [r.stock, *heats[r]]))
            if race_to_run := next(ready, None):
                yield from field.run_heat(race_to_run, heats)
            else:
                field.bench.wait()
        # A config that has been in no timed pair most likely does not compile or fit.
        timed = {c for race in self.races for each in race.rivals for c in (each.up, each.down)}
        failed = (c for race, c in entered if field.those(State.REJECTED, race, [c]))
        self._broken |= {config for each in failed for config in (each.up, each.down)} - timed


def _leading_time(race: Race) -> float:
    return min((estimate.mean for estimate in race.estimates.values()), default=np.inf)
