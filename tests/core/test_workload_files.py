"""Shape logs and tactic caches: read, shown, compared, and imported as workload."""

import dataclasses
import json
import time

import pytest

from moe_autotune.formats.documents import read_document
from moe_autotune.records import Decision, ImportedTraffic, LayerShape, StepCount, Traffic
from moe_autotune.store.file import read_cache
from tests import SAMPLES
from tests.core.simulated import SHAPE, Simulated, use_clock
from tests.samples import MIXTRAL

LEGEND = "(num_tokens, num_experts, hidden_size, intermediate_size, topk)"
LOG = (
    f"ops.fused_moe, [shape info]: [27, 16, 16, 16, 2]{LEGEND}, [count]: 90\n"
    f"ops.fused_moe, [shape info]: [11, 16, 16, 16, 2]{LEGEND}, [count]: 30\n"
    "ops.mm, [shape info]: [-, 64], [count]: 7\n"
)
SHAPES = "((8, 3584), (32, 4096, 448), (0,), (32, 7168, 128), (0,))"
OP = "'trtllm::fused_moe::gemm1', 'MoERunner'"
TACTICS = {
    "legacy.py": f'best_configs = {{\n    "({OP}, {SHAPES})": (0, 5),\n}}\n',
    "flashinfer.json": json.dumps(
        {"_metadata": {"gpu": "B200"}, f"({OP}, {SHAPES}, (torch.bfloat16,))": ["MoERunner", 5]}
    ),
    "trtllm.json": json.dumps(
        {
            "metadata": {"lib_version": "1.2"},
            "rank_0": {f"({OP}, '(1,)', {SHAPES})": {"runner_id": 0, "tactic": 5, "min_time": 0.5}},
        }
    ),
}


@pytest.fixture
def file(tmp_path):
    def file(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return file


def first_raced(shape, max_tokens, cache, monkeypatch, caplog):
    use_clock(monkeypatch)
    layer = Simulated(max_tokens)
    layer.shape, layer.local_expert_ids = shape, range(shape.num_experts)
    with caplog.at_level("INFO"):
        layer.start(cache)
    line = next(message for message in caplog.messages if "at tokens" in message)
    return [int(count) for count in line.partition("at tokens")[2].split(",")]


@pytest.mark.parametrize(
    "text",
    [
        LOG.replace("\n", "\r\n\r\n"),
        f"Shapes of Tuesday's run\n{LOG}",
        LOG.replace(", ", ";"),
        LOG.replace(", ", "\t"),
        LOG.replace("[count]", " [Count] "),
        "".join(f'"{line}"\n' for line in LOG.splitlines()[::-1]),
        LOG.replace(": 90", ": 50") + LOG.splitlines()[0].replace(": 90", ": 40"),
    ],
    ids=["CRLF", "title", "semicolons", "tabs", "case", "quoted", "repeats"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_saved_shape_log_converts_to_the_clean_one(run, file, text, encoding):
    assert run("convert", file("log", text, encoding), "-").out == LOG


def test_an_imported_log_is_planned_first_and_counts_once(run, file, cache, monkeypatch, caplog):
    for _ in range(2):
        assert "passed over 1 entries" in run("import", file("log", LOG)).out
    (workload,) = read_cache(cache).read(ImportedTraffic)
    assert workload.counts == (StepCount(11, 11, 1), StepCount(27, 27, 3))
    assert not workload.fits(dataclasses.replace(SHAPE, tp_size=2))
    assert first_raced(SHAPE, 32, cache, monkeypatch, caplog)[:2] == [27, 11]
    assert {11, 27} < {decision.tokens for decision in read_cache(cache).read(Decision)}


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs other projects' files")
def test_a_real_log_is_planned_first(run, cache, monkeypatch, caplog):
    (log,) = SAMPLES.glob("shape-logs/*")
    assert "55 token counts for 256 experts, hidden 4096" in run("import", log).out
    flash = LayerShape(256, 6, 4096, 2048, "float16", quantization="int4_wo", tp_size=8)
    for stage in ("open", "finish"):
        monkeypatch.setattr(f"moe_autotune.search.schedule.Search.{stage}", lambda *_: iter(()))
    monkeypatch.setattr("moe_autotune.warmup.start.profile", lambda *_: None)
    assert first_raced(flash, 16384, cache, monkeypatch, caplog)[:2] == [16384, 512]


def test_one_bad_line_imports_nothing(run, file, cache):
    good, bad = file("good", LOG), file("bad", LOG.replace("[11,", "[eleven,"))
    assert f"{bad}, line 2, column 30: expected sizes" in run("import", good, bad).error
    assert not cache.exists()
    assert f"refused {bad}" in run("import", good, bad, "--skip-bad").out
    assert len(read_cache(cache).read(ImportedTraffic)) == 1


def test_our_traffic_is_exported_as_a_log_in_sizes_per_rank(run):
    shape, counts = (
        dataclasses.replace(MIXTRAL, tp_size=2),
        (StepCount(3, 4, 7), StepCount(4, 4, 2)),
    )
    records = [Traffic(shape, "default", writer, 1, counts, time.time()) for writer in "ab"]
    assert run("export", "--format", "shapes", records=records).out == (
        "flag_gems.ops.fused_moe.fused_moe, [shape info]: "
        f"[4, 8, 4096, 7168, 2]{LEGEND}, [count]: 18\n"
    )


@pytest.mark.parametrize("name", TACTICS)
def test_a_tactic_cache_is_decoded_rewritten_and_imported(run, file, cache, tmp_path, name):
    path = file(name, TACTICS[name].replace("\n", "\r\n"), "utf-8-sig")
    assert "32 experts, hidden 7168, intermediate 2048 per rank" in run("show", path).out
    (row,) = json.loads(run("show", path, "--json").out)["rows"]
    assert (row["num_tokens"], row["tactic"], row["topk"]) == (8, "5", None)
    assert not run("convert", path, tmp_path / f"again-{name}").error
    assert read_document(tmp_path / f"again-{name}") == read_document(path)
    run("import", path)
    (workload,) = read_cache(cache).read(ImportedTraffic)
    deepseek = LayerShape(256, 8, 7168, 2048, "bfloat16", ep_size=8)
    assert workload.counts == (StepCount(8, 8, 1),)
    assert workload.fits(deepseek) and not workload.fits(MIXTRAL)


def test_dialects_compare_but_do_not_convert(run, file, tmp_path):
    legacy = file("legacy.py", TACTICS["legacy.py"].replace("5),", "6),"))
    assert "never match" in run("convert", legacy, tmp_path / "new.json").error
    other = file("other.json", TACTICS["flashinfer.json"])
    assert "1 rows match, of which 1 differ" in run("compare", legacy, other).out
    assert "is a shape log" in run("compare", legacy, file("log", LOG)).error


def test_a_tactic_cache_is_never_executed(run, file, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    in_entry = file("a.py", TACTICS["legacy.py"].replace("(0, 5)", code))
    assert "line 2, column" in run("show", in_entry).error
    assert not run("show", file("b.py", f"{code}\n{TACTICS['legacy.py']}")).error
    assert "does not name an op" in run("show", file("c.json", json.dumps({f"({code},)": 1}))).error
    assert not (tmp_path / "ran").exists()


def test_a_model_chooses_among_a_files_layers(run, file):
    config = {"hidden_size": 16, "intermediate_size": 64, "num_experts": 16, "moe_topk": 2}
    log = file("log", LOG + LOG.replace("16, 2]", "16, 4]"))
    out = run("import", log, "--model", file("config.json", json.dumps(config))).out
    assert "top-2" in out and "top-4" not in out
    other = file("config.json", json.dumps(config | {"hidden_size": 32}))
    assert "is for 16 experts, hidden 16" in run("import", log, "--model", other).error
