"""Random histories of a fleet. After each step, a start and every command do as forecast."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from torch.distributed import HashStore

import moe_autotune
from moe_autotune.commands.doctor.winners import Versions, winners_finding
from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.formats.engine_config import read_config_file
from moe_autotune.policy.recorded import RecordedGroup
from moe_autotune.records import Ban, LayerShape, Table
from moe_autotune.reporting.layers import CacheFile, layers_of
from moe_autotune.reporting.models import ModelNames
from moe_autotune.server import Server
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.codec import short_id
from moe_autotune.store.file import read_cache
from moe_autotune.warmup.next_start import NextStart
from moe_autotune.warmup.ranks import Ranks
from tests.core.launches import Calendar, kill, launch, stop
from tests.core.simulated import Simulated, use_clock
from tests.samples import STOCK, config

COUNTS = range(1, 5)
FILE = "E=8,N=64,device_name=Triton_interpreter_(CPU).json"
MODEL = {"model_type": "mixtral", "hidden_size": 64, "intermediate_size": 64}
MODEL |= {"num_local_experts": 8, "num_experts_per_tok": 2, "torch_dtype": "float16"}


class Layer(Simulated):
    shape = LayerShape(8, 2, 64, 64, "float16")
    family, local_expert_ids = TritonFamily(shape, H100), range(8)

    def __init__(self, version, end=lambda: None):
        super().__init__(COUNTS[-1])
        self.environment, self._end = replace(self.environment, engine_version=version), end

    def stock(self, tokens):
        return STOCK

    def config_file(self):
        return FILE

    def run(self, candidate, layer, hidden, *routing):
        if candidate != STOCK and hidden.any():
            self._end()
        return super().run(candidate, layer, hidden, *routing)


class Fleet:
    """Each method whose name begins with `step_` is something that happens to a fleet."""

    def __init__(self, cache, ranks, rng, run, monkeypatch):
        self.cache, self.ranks, self.rng, self.run = cache, ranks, rng, run
        self.version, self.pin, self.calendar = "0.35.0", (), Calendar(monkeypatch)
        self.setenv = monkeypatch.setenv
        cache.with_name("config.json").write_text(json.dumps(MODEL))

    def start(self, cache, **settings):
        """Returns the ranks' layers. A second rank has a cache of its own."""
        store, layers = HashStore(), [Layer(self.version) for _ in range(self.ranks)]

        def rank(number):
            own = cache.with_name("other host") if number else cache
            layers[number].start(own, Ranks(store, number, self.ranks), pin=self.pin, **settings)

        with ThreadPoolExecutor() as pool:
            list(pool.map(rank, range(self.ranks)))
        return layers

    def step_start(self):
        self.start(self.cache)

    def step_die(self):
        layer = Layer(self.version, self.rng.choice([stop, kill]))
        launch(self.cache, lambda: layer.start(self.cache, pin=self.pin))

    def step_wait(self):
        self.calendar.wait(self.rng.choice([2, 200]))

    def step_import(self):
        knobs = config(n=self.rng.choice([32, 64]), k=64, stages=2).to_dict()
        self.cache.with_name(FILE).write_text(json.dumps({"1": knobs}))
        assert not self.run("import", self.cache.with_name(FILE)).error

    def step_ban(self):
        if won := [d["winner_id"] for d in moe_autotune.show()["decisions"] if not d["stock_won"]]:
            assert not self.run("cache", "ban", self.rng.choice(won)).error

    def step_lift(self):
        if bans := read_cache(self.cache).read(Ban):
            assert not self.run("cache", "unban", short_id(self.rng.choice(bans).candidate)).error

    def step_pin(self):
        digests = [table.digest for table in read_cache(self.cache).read(Table)]
        count = min(len(digests), self.rng.choice([0, 1, 1, 2]))
        self.pin = tuple(self.rng.sample(digests, count))
        self.setenv("MOE_AUTOTUNE_PIN", ",".join(self.pin))

    def step_upgrade(self):
        self.version = "0.36.0" if self.version == "0.35.0" else "0.35.0"

    def start_on_a_copy(self, **settings):
        copy = self.cache.parent.with_name(f"{self.cache.parent.name} copy")
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(self.cache.parent, copy)
        return self.start(copy / self.cache.name, **settings)

    def check(self):
        layer = Layer(self.version)
        scope = layer.environment, layer.shape
        start = NextStart(read_cache(self.cache), Settings(self.cache, pin=self.pin))
        made = start.forecast(layer, server=Server())
        winners = {t: each.winner for t, each in made.served(layer).winners(COUNTS).items()}
        to_race = {bucket.tokens for bucket in made.to_race}

        assert all(rank.winners == winners for rank in self.start_on_a_copy(mode=Mode.USE))
        leader, *others = self.start_on_a_copy()
        assert leader.led[0].raced == to_race and all(o.winners == leader.winners for o in others)
        if RecordedGroup(start.cache, *scope).ranges:
            self.check_commands(start, scope, made, winners)

    def check_commands(self, start, scope, made, winners):
        planned = moe_autotune.plan(self.cache.parent, max_tokens=COUNTS[-1]).cached
        (ours,) = [each for each in planned if each.engine_version == self.version]
        assert ours.missing == sorted(bucket.tokens for bucket in made.to_race)
        assert ours.decided == sorted(made.decisions)

        shown = {
            (d["tokens"], d["winner_id"])
            for d in moe_autotune.show()["decisions"]
            if d["environment"]["engine_version"] == self.version
            if d["served"] and not d["stock_won"]
        }
        served = {(tokens, short_id(winners[tokens])) for tokens in (1, 2, 4) if tokens in winners}
        assert shown <= served if self.pin else shown == served

        finding = winners_finding(start, Versions.of(scope[0]), [scope])
        assert (finding.status == "fail") == (not made.pin if self.pin else not made.decisions)

        unpinned = NextStart(start.cache, Settings(self.cache))
        rows = layers_of([CacheFile("cache", unpinned, [])], ModelNames([]), start.now)
        (reported,) = [row for row in rows if self.version in row["environment"]]
        assert (
            self.pin or {(d["tokens"], d["id"]) for d in reported["decisions"] if d["id"]} == served
        )

        folder = self.cache.with_name("exported")
        moe_autotune.export(folder, format="vllm", version=self.version)
        exported = read_config_file(folder / FILE)
        for tokens in COUNTS:
            assert exported.at(tokens).items() >= winners.get(tokens, STOCK).up.to_dict().items()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_a_start_and_every_command_agree_with_the_forecast(cache, run, monkeypatch, seed, ranks):
    use_clock(monkeypatch)
    rng = random.Random(f"{seed} {ranks}")
    fleet = Fleet(cache, ranks, rng, run, monkeypatch)
    steps = [name for name in vars(Fleet) if name.startswith("step_")] + ["step_start"]
    for step in ["step_start", *rng.sample(steps, len(steps)), *rng.choices(steps, k=3)]:
        print(step)
        getattr(fleet, step)()
        fleet.check()


def test_importing_a_file_again_reopens_nothing(cache, run, monkeypatch):
    use_clock(monkeypatch)
    cache.with_name(FILE).write_text(json.dumps({"1": config(n=32).to_dict()}))
    raced = []
    for _ in range(5):
        assert not run("import", cache.with_name(FILE)).error
        raced.append(Layer("0.35.0").start(cache).led[0].raced)
    assert raced[0] and not raced[-1]
