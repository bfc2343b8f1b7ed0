"""A server and the commands agree on what is served."""

import json
import re
from dataclasses import dataclass, field, replace

import pytest

import moe_autotune
from moe_autotune.families import marlin
from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily, as_launched
from moe_autotune.formats.documents import read_document
from moe_autotune.records import (
    BANNED,
    Ban,
    Candidate,
    Decision,
    LayerShape,
    ModelName,
    Rejection,
    StepCount,
    StockRange,
    Traffic,
)
from moe_autotune.settings import Mode
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import id_of, short_id
from moe_autotune.store.deaths import Ending
from moe_autotune.store.file import read_cache
from moe_autotune.store.journal import Journal
from tests.core.simulated import Simulated, use_clock
from tests.forecasts import served_next
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, STOCK, WINNER, candidate, config, decision

FILE = "E=8,N=14336,device_name=a_GPU.json"
COUNTS = range(1, 33)
FP8 = replace(MIXTRAL, quantization="fp8")
FP8_BLOCK = replace(MIXTRAL, quantization="fp8_block", quant_block=128)
DEVICES = {"cuda": ENVIRONMENT.device, "hip": "AMD Instinct MI300X", "xpu": "Intel Arc Pro B60"}
SOUND = candidate(k=64)
SPLIT = Candidate("triton", config(n=256), config(n=32))
AMD_KNOBS = {"waves_per_eu": 2, "matrix_instr_nonkdim": 16, "kpack": 2}


@dataclass
class Case:
    """A cached winner at 16 tokens, and what else bears on whether it may run."""

    winner: Candidate = WINNER
    shape: LayerShape = MIXTRAL
    platform: str = "cuda"
    rejection: str = ""
    rejected_on: str = ENVIRONMENT.engine_version
    crashed: bool = False
    changes: dict = field(default_factory=dict)

    def write(self, cache, engine="vllm", *, alone=False):
        """Unless it is alone, a sound winner at 4 tokens is written beside it."""
        where = replace(ENVIRONMENT, engine=engine, device=DEVICES[self.platform])
        scope = {"environment": where, "shape": self.shape}
        records = [StockRange(where, self.shape, FILE, 1, COUNTS[-1], STOCK, NOW)]
        records.append(decision(16, winner=self.winner, **scope, **self.changes))
        if not alone:
            records.append(decision(4, winner=SOUND, **scope))
        if self.rejection:
            then = replace(where, engine_version=self.rejected_on)
            records.append(Rejection(then, self.shape, self.winner, self.rejection, NOW))
        if self.crashed:
            Journal(cache, where, self.shape).record_failure(self.winner, Ending.DEVICE_FAULT)
        cache.write_bytes(Cache(records).to_bytes())
        return where

    def server(self, environment):
        """A layer whose family is made as a live one is, from its own device and weights."""
        layer = Simulated(COUNTS[-1])
        layer.environment, layer.shape, layer.local_expert_ids = environment, self.shape, range(8)
        layer.limits = replace(H100, platform=self.platform)
        has_tma = self.shape == FP8_BLOCK and self.platform == "cuda"
        layer.family = TritonFamily(self.shape, layer.limits, tma=False if has_tma else None)
        layer.stock = lambda tokens: STOCK
        return layer


REFUSED = {
    "a tile that is no power of two": Case(candidate(n=96)),
    "an unknown knob": Case(candidate(unroll=2)),
    "an AMD knob on NVIDIA": Case(candidate(**AMD_KNOBS)),
    "an Intel knob on AMD": Case(candidate(grf_mode="256"), platform="hip"),
    "two M tiles": Case(Candidate("triton", config(m=32), config(m=64))),
    "a K tile over two fp8 blocks": Case(candidate(k=256), FP8_BLOCK),
    "TMA on weights with one scale": Case(candidate(USE_TMA=True), FP8),
    "a Marlin config": Case(marlin.of_size(16)),
    "Triton knobs under another family": Case(replace(WINNER, family="marlin")),
    "a rejection": Case(rejection="its output differs"),
    "a ban": Case(rejection=BANNED),
    "a ban from another version": Case(rejection=BANNED, rejected_on="0.1"),
    "a crash suspect": Case(crashed=True),
    "a win over another stock": Case(changes={"stock": candidate(m=64)}),
}
KEPT = {
    "a plain winner": Case(),
    "AMD knobs on AMD": Case(candidate(**AMD_KNOBS), platform="hip"),
    "an Intel knob on Intel": Case(candidate(grf_mode="256"), platform="xpu"),
    "a long K tile on 16-bit weights": Case(candidate(k=256)),
    "TMA on fp8 blocks": Case(candidate(USE_TMA=True), FP8_BLOCK),
    "a rejection from another version": Case(rejection="it spills", rejected_on="0.1"),
}
CASES = REFUSED | KEPT


@pytest.fixture(autouse=True)
def _simulate(monkeypatch):
    use_clock(monkeypatch)
    monkeypatch.setenv("COLUMNS", "200")


@pytest.fixture
def exported(run, tmp_path):
    """What an engine would launch at each token count, from the exported files alone."""

    def exported(engine):
        assert not run("export", "--format", engine, "-o", tmp_path / engine).error
        files = [read_document(path) for path in sorted((tmp_path / engine).rglob("*.json"))]
        up, down = files[0], files[-1]
        return {t: Candidate("triton", *(as_launched(f.at(t)) for f in (up, down))) for t in COUNTS}

    return exported


@pytest.fixture
def model(tmp_path):
    def model(shape, **others):
        sizes = {"hidden_size": shape.hidden_size, "intermediate_size": shape.inter_size}
        experts = {"num_local_experts": shape.num_experts, "num_experts_per_tok": shape.topk}
        (tmp_path / "config.json").write_text(json.dumps(sizes | experts | others))
        return tmp_path

    return model


def reported(run):
    """The ids of the winners in the report."""
    page = run("report", "-o", "-").out
    (layer,) = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page)[1])["layers"]
    return [each["id"] for each in layer["decisions"]]


def marked(run):
    """The token counts of the rows that `show` marks."""
    return [int(row.split()[0]) for row in run("show").out.splitlines() if "(not served)" in row]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("name", CASES)
def test_export_hands_out_what_a_server_installs(cache, exported, engine, name):
    case = CASES[name]
    server = case.server(case.write(cache, engine))
    files = exported(engine)
    assert (files[4], files[16]) == (SOUND, case.winner if name in KEPT else STOCK)
    installed = server.start(cache, mode=Mode.USE).winners
    assert files == {tokens: installed.get(tokens, STOCK) for tokens in COUNTS}


@pytest.mark.parametrize(("engine", "is_kept"), [("vllm", False), ("sglang", True)])
def test_tma_on_16_bit_weights_is_exported_only_for_the_engine_that_has_it(
    cache, exported, engine, is_kept
):
    winner = candidate(USE_TMA=True)
    Case(winner).write(cache, engine)
    assert exported(engine)[16] == (winner if is_kept else STOCK)


@pytest.mark.parametrize(
    ("unsplit", "expected"),
    [(WINNER, WINNER), (candidate(n=96), STOCK), (marlin.of_size(16), STOCK)],
    ids=["valid", "no power of two", "another family"],
)
def test_vllms_single_config_passes_the_same_rules(cache, exported, unsplit, expected):
    case = Case(SPLIT, changes={"unsplit": unsplit})
    case.write(cache, "vllm")
    assert exported("vllm")[16] == expected
    case.write(cache, "sglang")
    assert exported("sglang")[16] == SPLIT


def test_a_banned_single_config_is_not_exported(cache, exported):
    Case(SPLIT, changes={"unsplit": WINNER}).write(cache)
    held = read_cache(cache)
    held.add([Ban(ENVIRONMENT, MIXTRAL, WINNER, NOW)])
    cache.write_bytes(held.to_bytes())
    assert exported("vllm")[16] == STOCK


@pytest.mark.parametrize("name", CASES)
def test_show_marks_a_winner_only_if_it_is_not_served(run, cache, name):
    CASES[name].write(cache)
    assert marked(run) == ([] if name in KEPT else [16])


def test_show_judges_each_winner_by_its_own_workload(run):
    run("cache", "verify", records=[decision(), decision(winner=SOUND, workload="decode")])
    assert marked(run) == []


@pytest.mark.parametrize("name", CASES)
def test_doctor_in_mode_use_fails_only_if_nothing_is_served(cache, monkeypatch, name):
    def status():
        return next(f.status for f in moe_autotune.doctor().findings if f.topic == "cache")

    monkeypatch.setenv("MOE_AUTOTUNE_MODE", "use")
    CASES[name].write(cache, alone=True)
    assert status() == ("ok" if name in KEPT else "fail")
    CASES[name].write(cache)
    assert status() == "ok"


def test_plan_and_report_leave_out_a_refused_winner(run, cache, model):
    Case(candidate(n=96)).write(cache)
    (held,) = moe_autotune.plan(model(MIXTRAL), max_tokens=16).cached
    assert held.decided == [4] and 16 in held.missing
    assert reported(run) == [short_id(SOUND)]


def test_plan_and_report_keep_a_marlin_winner_on_padded_weights(run, model):
    shape = LayerShape(8, 2, 2880, 2880, "bfloat16", quantization="int4_wo")
    tile = marlin.of_size(16).up.replace({"thread_k": 128, "thread_n": 128, "blocks_per_sm": 1})
    winner = Candidate("marlin", tile, tile)
    assert not marlin.MarlinFamily(shape, H100, has_tiles=True).is_valid(winner)
    on_marlin = {"shape": shape, "stock": marlin.of_size(64)}
    records = [decision(16, winner=winner, **on_marlin)]
    records.append(decision(4, winner=marlin.of_size(24), **on_marlin))
    folder = model(shape, quantization_config={"bits": 4})
    (held,) = json.loads(run("plan", folder, "--json", records=records).out)["cached"]
    assert held["decided"] == [16]
    assert reported(run) == [short_id(winner)]
    assert marked(run) == [4]


def test_the_cache_alone_tells_what_a_start_that_raced_has_installed(cache):
    server = Simulated(8).start(cache)
    served = served_next(read_cache(cache), cache, server.environment, server.shape, "default")
    told = {tokens: d.winner for tokens, d in served.winners(range(1, 9)).items()}
    assert told == server.winners != {}


def traffic(shape, writer, at):
    return Traffic(shape, "default", writer, 1, (StepCount(1, 1, 1),), at)


CHANGES = {
    "add": lambda cache: cache.add([decision(4), traffic(FP8, "new", NOW)]),
    "replace": lambda cache: cache.add([decision(winner=SOUND, at=NOW + 1)]),
    "merge": lambda cache: cache.merge(Cache([decision(4, shape=FP8), ModelName(FP8, "a", NOW)])),
    "trim": lambda cache: cache.trim(NOW - 1),
    "drop": lambda cache: cache.drop(lambda plain: plain.get("shape") == id_of(MIXTRAL)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_reading_by_shape_stays_right_after_a_change(change):
    records = [decision(), decision(shape=FP8), traffic(MIXTRAL, "old", 1), traffic(FP8, "a", NOW)]
    cache = Cache.from_bytes(Cache(records).to_bytes())
    asked = [(kind, shape) for kind in (Decision, Traffic, ModelName) for shape in (MIXTRAL, FP8)]
    before = [cache.read(kind, shape=shape) for kind, shape in asked]
    CHANGES[change](cache)
    after = [cache.read(kind, shape=shape) for kind, shape in asked]
    assert after == [[r for r in cache.read(kind) if r.shape == shape] for kind, shape in asked]
    assert after != before
