"""The rounds of one kernel family's search.

Each round compiles the few configs that are expected to save most over all buckets, and then has
each bucket time the candidates of compiled configs that are likeliest to beat its leader.

The allowance is how many configs the rounds may compile. To pair is to give the two GEMMs different
configs. A bucket turns a candidate away if it cannot even be compiled there, as under a ban.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from moe_autotune.families.base import DOWN, UP, Floats, Space
from moe_autotune.records import Bucket, Candidate, Config
from moe_autotune.search.belief import Belief, Fits, Grid, Mask
from moe_autotune.search.bench import State
from moe_autotune.search.field import Field, Heats
from moe_autotune.search.race import MIN_RIVALS, Race, Result

_OPENING_TOLERANCE = 0.1
"""The opening compiles configs until each bucket has a candidate this near the estimated best."""
_LEAST_ROUNDS = 3
"""However many compilers there are, the configs take this many rounds, so that each can learn."""
_UNPAIRED = 0.85
"""This share of the allowance goes to one config for both GEMMs, as an exported file may need."""
_ENTRANTS = 6
_WORTH_TIMING, _WORTH_COMPILING = 0.002, 0.0005
"""The expected gains, in one bucket and over all, below which a candidate or config is left out."""
_LAST_ROUNDS = 3
"""These rounds compile nothing, and pair the best configs anew."""
_MOST_REFUSED = 4
"""A family leaves a bucket once this many of its candidates have failed their check there."""
_MOST_UNTIMED = 6
"""A family also leaves a bucket if this many could not be timed before stock has met two."""


class Rounds:
    """One family's part in the races of the buckets that it suits."""

    def __init__(
        self,
        field: Field,
        space: Space,
        seeds: Mapping[Bucket, Sequence[Candidate]],
        fits: Fits,
        effort: int,
        compilers: int,
    ) -> None:
        self._field, self._space, self._fits, self._compilers = field, space, fits, compilers
        self.races = [race for race in field.races if race.bucket.tokens in space.counts]
        self._seeds = {r: [*filter(space.is_valid, seeds.get(r.bucket, ()))] for r in self.races}
        seeded = _configs_of(seed for each in self._seeds.values() for seed in each)
        self._compiled = seeded | _configs_of(filter(space.is_valid, (r.stock for r in self.races)))
        """The configs that are on their way to the compilers, or have been through them."""
        self._broken: set[Config] = set()
        self._turned_away = {race: set[Candidate]() for race in self.races}
        self._allowance, self._least_gain = effort * space.most_configs, _WORTH_COMPILING
        self._limit = self._allowance and self._allowance + len(seeded)
        self._may_pair = False
        self._grid, self._estimates = Grid(space, ()), dict[Race, Floats]()

    def open(self, races: Sequence[Race]) -> Iterator[Result]:
        """Run rounds until stock has met two of the family's candidates in each race."""
        field, waiting = self._field, list(races)
        while field.has_time and (waiting := [r for r in field.live(waiting) if self._lacks(r)]):
            self._renew_offer()
            # The most urgent race's kernels are the first in the compilers' queue.
            queue = (waiting[at:] for at in range(len(waiting)) if field.has_time)
            heats = {rest[0]: self._opening_heat(rest) for rest in queue}
            seeded = sum(bool(self._allowance and self._seeds[race]) for race in heats)
            waiting = [race for race in heats if heats[race]]
            yield from self._run(heats, seeded)

    def finish(self) -> Iterator[Result]:
        """Run rounds until the allowance of configs is used, or no config is expected to pay."""
        field, idle_rounds, most = self._field, 0, max(2, self._allowance // _LEAST_ROUNDS)
        at_once = fewest = max(2, min(self._compilers, most))
        while field.has_time and self._allowance and idle_rounds < _LAST_ROUNDS:
            self._may_pair |= bool(idle_rounds) or len(self._compiled) >= _UNPAIRED * self._limit
            self._renew_offer()
            heats: Heats = {race: [] for race in field.live(self.races)}
            beliefs, before = self._learn(heats), len(self._compiled)
            while len(self._compiled) < before + at_once and self._buy(beliefs, heats):
                pass
            idle_rounds += (is_idle := len(self._compiled) == before)
            weights = field.weights(self.races)
            for race, belief in self._learn(heats).items():
                # A bucket with little traffic gets most of its timings in the end.
                urgency = 1 if is_idle else min(1, 1.5 * weights[race] * len(weights))
                size = max(1, int(_ENTRANTS * urgency))
                self._fill(race, belief, heats[race], size, _WORTH_TIMING)
            waits = field.waits
            yield from self._run(heats)
            # If no heat had to wait, an earlier start has compiled the configs. The rounds then
            # grow, because each one costs timings in every bucket.
            at_once = fewest if field.waits > waits else min(4 * at_once, most)

    def allow_more(self) -> None:
        """Let `finish` compile as many configs again, however little it expects of them."""
        self._limit, self._least_gain = len(self._compiled) + self._allowance, 0

    def _lacks(self, race: Race) -> int:
        """Returns how many more of the family's candidates stock must meet in this race."""
        return max(0, MIN_RIVALS - self._count(race.rivals))

    def _has_left(self, race: Race) -> bool:
        untimed = self._count(race.tried - race.rivals - {race.stock})
        is_hopeless = untimed >= _MOST_UNTIMED and self._lacks(race) > 0
        return is_hopeless or self._count(race.refused) >= _MOST_REFUSED

    def _is_open(self, race: Race) -> Mask:
        """A config is given up at a bucket if all of its candidates there were turned away."""
        grid, turned_away = self._grid, self._turned_away[race]
        up, down = grid.among(self._broken | (_configs_of(turned_away) - _configs_of(race.tried)))
        is_tried = grid.marked([*race.tried, *turned_away])
        return np.asarray(~(up | down | is_tried | self._has_left(race) | race.abandoned))

    def _count(self, candidates: Iterable[Candidate]) -> int:
        return sum(candidate.family == self._space.name for candidate in candidates)

    def _enter(self, race: Race, belief: Belief, heat: list[Candidate], place: int) -> bool:
        """Add this candidate to the heat. Returns False if it cannot run at this bucket."""
        candidate, belief.is_open[place] = self._grid.candidates[place], False
        if admitted := self._field.admit(race, [candidate]):
            heat += admitted
            self._compiled |= _configs_of(admitted)
        else:
            self._turned_away[race].add(candidate)
            belief.is_open &= self._is_open(race)
        return bool(admitted)

    def _opening_heat(self, races: Sequence[Race]) -> list[Candidate]:
        """Returns the first race's entrants. A new config is one that the later ones can use."""
        race = races[0]
        heat, beliefs = self._field.admit(race, self._seeds[race]), self._learn(races)
        belief, wanted = beliefs[race], self._lacks(race)
        while len(heat) < wanted and (dear := belief.is_open & ~self._usable()).any():
            free, near = belief.is_open & ~dear, belief.means[dear].min() + _OPENING_TOLERANCE
            # A seed is most often the last winner, so it needs no rival that is nearly the best.
            if len(heat) + free.sum() >= wanted and (heat or belief.means[free].min() <= near):
                break
            if not self._buy(beliefs, {race: heat}, belief.means <= near):
                break
        self._fill(race, self._learn([race])[race], heat, wanted)
        race.out_of_rivals = len(heat) < wanted
        return heat

    def _usable(self) -> Mask:
        return np.asarray(np.logical_and(*self._grid.among(self._compiled)))

    def _renew_offer(self) -> None:
        standings = {race.bucket.tokens: race.standings() for race in self.races}
        offered = self._space.candidates(standings, may_pair=self._may_pair)
        if offered != self._grid.candidates:
            self._grid, self._estimates = Grid(self._space, offered), {}

    def _learn(self, races: Iterable[Race]) -> dict[Race, Belief]:
        """Returns what each race's timings so far say of the candidates that are on offer."""
        grid, beliefs = self._grid, {}
        for race in races:
            if race not in self._estimates:
                self._estimates[race] = grid.estimate(race.bucket.tokens, self._fits)
            times = {candidate: each.mean for candidate, each in race.estimates.items()}
            beliefs[race] = Belief(grid, self._estimates[race], self._is_open(race), times)
        return beliefs

    def _buy(self, beliefs: Mapping[Race, Belief], heats: Heats, among: Mask | None = None) -> bool:
        """Compile the config, or the two, with the most to gain, for one of these heats.

        Returns False if none gains enough. With `among`, it takes one of those for any gain.
        """
        grid, weights = self._grid, self._field.weights(self.races)
        has_up, has_down = grid.among(self._compiled)
        usable, lacks_down = has_up & has_down, ~has_down & grid.is_split
        costs = np.maximum((~has_up).astype(int) + lacks_down, 1)
        allowed = ~usable & (len(self._compiled) + costs <= self._limit)
        if among is not None:
            allowed &= among
        if not (heats and allowed.any() and self._field.has_time):
            return False
        # The candidates that lack the same configs are one purchase.
        lacking = (1 + grid.indices[UP]) * ~has_up << 32 | (1 + grid.indices[DOWN]) * lacks_down
        _, purchases = np.unique(lacking, return_inverse=True)
        worth = np.zeros(purchases.max() + 1)
        gains = {r: weights[r] * b.gains(usable) * allowed for r, b in beliefs.items()}
        for each in gains.values():
            np.maximum.at(best := np.zeros(len(worth)), purchases, each / costs)
            worth += best
        # Only a purchase that one of these heats can use will do.
        usable_here = np.any([gains[race] > 0 for race in heats], axis=0)
        worth *= np.bincount(purchases, usable_here) > 0
        if worth.max() <= (self._least_gain if among is None else 0):
            return False
        bought = allowed & (purchases == worth.argmax())
        race = max(heats, key=lambda race: gains[race][bought].max())
        place = int(np.where(bought, gains[race], -1).argmax())
        if self._enter(race, beliefs[race], heats[race], place):
            added = self._usable() & ~usable
            for other, belief in beliefs.items():
                likeliest = place if other is race else belief.best_of(added & belief.is_open)
                if likeliest is not None:
                    belief.suppose(likeliest)
        return True

    def _fill(
        self, race: Race, belief: Belief, heat: list[Candidate], size: int, least_gain: float = 0
    ) -> None:
        """Add the compiled candidates that are likeliest to beat the leader, up to this size."""
        usable = self._usable()
        for place in np.flatnonzero(self._grid.marked(heat) & np.isfinite(belief.means)):
            belief.suppose(int(place))
        while len(heat) < size and self._field.has_time:
            if (gains := belief.gains() * usable).max(initial=0) <= least_gain:
                break
            if self._enter(race, belief, heat, place := int(gains.argmax())):
                belief.suppose(place)

    def _run(self, heats: Heats, seeded: int = 0) -> Iterator[Result]:
        field = self._field
        entered = [(race, candidate) for race in heats for candidate in heats[race]]
        # A leader that has not won its final yet gets another.
        due = (r for r in heats if heats[r] or not r.result or r.result.winner != r.leader)
        yield from field.run_heats({race: heats[race] for race in due}, seeded)
        for race, candidate in () if field.has_time else entered:
            if candidate not in race.rivals:  # It may enter again, if a later deadline is given.
                race.tried.discard(candidate)
        # A config that has been in no timed candidate most likely does not compile or fit.
        failed = (c for race, c in entered if field.those(State.REJECTED, race, [c]))
        timed = (candidate for race in self.races for candidate in (race.stock, *race.rivals))
        self._broken |= _configs_of(failed) - _configs_of(timed)


def _configs_of(candidates: Iterable[Candidate]) -> set[Config]:
    return {config for each in candidates for config in (each.up, each.down)}
