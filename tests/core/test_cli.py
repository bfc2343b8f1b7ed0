"""`show`, `export` and the errors of `demo`, through the program's real entry."""

import dataclasses
import json
import sys
import time

import pytest

from moe_autotune.records import (
    INTERPRETER_DEVICE,
    Ban,
    Decision,
    LayerShape,
    ModelName,
    Rejection,
    StepCount,
    Table,
    Traffic,
)
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import id_of, short_id
from moe_autotune.store.file import read_cache, update_cache
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, candidate, decision, measurement

HEADER = (
    "framework,version,device,op_name,kernel_source,moe_dtype,num_tokens,hidden_size,inter_size,"
    "topk,num_experts,moe_tp_size,moe_ep_size,distribution,latency"
)
DEEPSEEK = LayerShape(256, 8, 7168, 2048, "bfloat16", tp_size=2, ep_size=4)


def on(device):
    return dataclasses.replace(ENVIRONMENT, device=device)


def test_export_writes_the_common_schema_in_global_sizes(run):
    assert run("export", records=[measurement(shape=DEEPSEEK)]).out == (
        f"{HEADER}\nVLLM,0.35.0,NVIDIA H100 80GB HBM3,moe,vllm_fused_moe,float16,16,7168,2048,8,"
        "256,2,4,power_law_1.2,1.25\n"
    )


def test_export_never_mixes_curves_that_the_schema_cannot_tell_apart(run):
    old_triton = dataclasses.replace(ENVIRONMENT, triton_version="3.7.0")
    records = [
        measurement(16),
        measurement(32, latency_ms=None),
        *(measurement(t, tuned=False, latency_ms=2.0, at=NOW + 1) for t in (16, 32)),
        measurement(64, environment=old_triton, at=NOW - 1),
    ]
    for flags, expected in (([], ["16 1.25"]), (["--stock"], ["16 2.0", "32 2.0"])):
        rows = run("export", *flags, records=records).rows
        assert [f"{row['num_tokens']} {row['latency']}" for row in rows] == expected


def test_export_filters(run):
    records = [
        measurement(1),
        measurement(2, environment=on("NVIDIA L40S")),
        measurement(4, shape=DEEPSEEK),
        ModelName(DEEPSEEK, "deepseek-ai/DeepSeek-V3", NOW),
    ]
    for flags, tokens in ((["--device", "l40s"], "2"), (["--model", "deepseek-v3"], "4")):
        assert [row["num_tokens"] for row in run("export", *flags, records=records).rows] == [
            tokens
        ]
    assert len(run("export", "--engine", "vLLM", "--version", "0.35.0").rows) == 3
    assert "match these filters" in run("export", "--version", "0.3").error


def test_a_name_stays_text_in_a_spreadsheet_and_in_a_terminal(run):
    name = '=1+1,"\x1b[2J'
    records = [measurement(environment=on(name))]
    assert run("export", records=records).rows[0]["device"] == f"'{name}"
    assert '=1+1,"\\x1b[2J' in run("show").out


def test_export_to_a_file_never_overwrites_the_cache_or_leaves_an_empty_file(run, cache, tmp_path):
    target = tmp_path / "new/rows.csv"
    assert "no latency rows yet" in run("export", "-o", target, records=[]).error
    assert not target.exists()
    assert "the cache itself" in run("export", "-o", cache, records=[measurement()]).error
    assert run("export", "-o", target).error is None
    assert target.read_text() == run("export").out


def test_show_gives_tokens_timings_gain_and_winner(run):
    out = run("show", records=[decision()]).out
    assert f"16 1.500 1.000 1.50x {short_id(decision().winner)} 16x128x128 g1 w4 s4" in " ".join(
        out.split()
    )
    assert str(MIXTRAL) in out
    (shown,) = json.loads(run("show", "--json").out)["decisions"]
    assert (shown["tokens"], shown["gain"], shown["winner"]["up"]["BLOCK_SIZE_N"]) == (16, 1.5, 128)


def test_an_interpreters_timing_is_never_shown_as_a_gain(run):
    out = run("show", records=[decision(environment=on(INTERPRETER_DEVICE))]).out
    assert "1.50x" not in out and "says nothing about a GPU" in out
    assert json.loads(run("show", "--json").out)["decisions"][0]["gain"] is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "--cache", "missing"], "there is no cache at missing"),
        (["show", "."], "the folder . holds no file that is a cache"),
        (["show"], "it is not a moe-autotune cache"),
        (["export", "--format", "xml"], "'xml' is not"),
        (["demo", "--model", "llama"], "The tiny models are mixtral and deepseek"),
        (["demo"], "vllm is not installed"),
        (["frobnicate"], "No such command"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(run, cache, monkeypatch, arguments, cause):
    monkeypatch.chdir(cache.parent)
    monkeypatch.setitem(sys.modules, "vllm", None)
    cache.write_bytes(b"\xc1")
    (line,) = run(*arguments).error.splitlines()
    assert line.startswith("moe-autotune: ") and cause in line
    assert list(cache.parent.iterdir()) == [cache]


def test_merging_a_file_twice_does_not_double_its_traffic(run, cache, tmp_path):
    traffic = Traffic(MIXTRAL, "default", "writer", 1, (StepCount(4, 4, 7),), time.time())
    other = tmp_path / "other"
    other.write_bytes(Cache([traffic, decision(8)]).to_bytes())
    assert not run("cache", "merge", other, other, records=[decision()]).error
    assert "holds 3 records" in run("cache", "merge", other).out
    assert read_cache(cache).read(Traffic) == [traffic]


def test_a_merge_with_a_bad_file_changes_nothing(run, cache, tmp_path):
    (tmp_path / "good").write_bytes(Cache([decision(8)]).to_bytes())
    (tmp_path / "bad").write_text("tokens,latency")
    ended = run("cache", "merge", tmp_path / "good", tmp_path / "bad", records=[decision()])
    assert str(tmp_path / "bad") in ended.error
    assert read_cache(cache).read(Decision) == [decision()]


def test_prune_keeps_the_previous_version_other_devices_and_bans(run, cache):
    old, previous, latest = (dataclasses.replace(ENVIRONMENT, engine_version=v) for v in "021")
    kept = [decision(environment=e, at=NOW + i) for i, e in enumerate((previous, latest, on("B")))]
    dropped = decision(environment=old, at=NOW - 1, winner=candidate(n=32))
    ban = Ban(old, MIXTRAL, candidate(n=16), NOW)
    assert "dropped 1 records" in run("cache", "prune", records=[*kept, dropped, ban]).out
    assert set(read_cache(cache).read(Decision)) == set(kept)
    assert read_cache(cache).read(Ban) == [ban]
    assert id_of(dropped.winner).encode() not in cache.read_bytes()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (Cache([decision()]).to_bytes()[:-3], "cut short"),
        (Cache([decision()]).to_bytes().replace(b"triton", b"tritom"), "checksum"),
        (Cache([decision(stock_ms=-1.0)]).to_bytes(), "stock_ms cannot be -1.0"),
    ],
    ids=["truncated", "flipped", "malformed"],
)
def test_verify_fails_in_one_line_and_changes_nothing(run, cache, contents, cause):
    assert "is sound" in run("cache", "verify", records=[decision()]).out
    cache.write_bytes(contents)
    (line,) = run("cache", "verify").error.splitlines()
    assert cause in line and cache.read_bytes() == contents


def test_reject_takes_the_id_that_show_gives(run, cache):
    (shown,) = json.loads(run("show", "--json", records=[decision()]).out)["decisions"]
    assert "no winner has the id" in run("cache", "ban", "00000000").error
    assert "too short" in run("cache", "ban", "").error
    assert not run("cache", "ban", shown["winner_id"].upper()).error
    assert [r.candidate for r in read_cache(cache).read(Ban)] == [decision().winner]


def test_reject_finds_a_replaced_winner_by_its_table_and_the_ban_outlasts_a_rejection(run, cache):
    old, stock = decision().winner, decision().stock
    text = f"1-8: {short_id(stock)} a (stock)\n9-16: {short_id(old)} b"
    replaced = [decision(), decision(winner=candidate(n=32), at=NOW + 1)]
    records = [*replaced, Table(ENVIRONMENT, MIXTRAL, "0123456789ab", text, NOW)]
    assert "no winner has" in run("cache", "ban", short_id(stock), records=records).error
    assert not run("cache", "ban", short_id(old)).error
    later = Rejection(ENVIRONMENT, MIXTRAL, old, "it spills", time.time() + 60)
    assert [ban.candidate for ban in update_cache(cache, Cache([later])).read(Ban)] == [old]


def test_lifting_a_ban_leaves_the_rejection_of_a_wrong_output(run, cache):
    winner = decision().winner
    wrong = Rejection(ENVIRONMENT, MIXTRAL, winner, "its output differs from stock's", NOW)
    assert not run("cache", "ban", short_id(winner), records=[decision(), wrong]).error
    assert not run("cache", "unban", short_id(winner)).error
    assert (read_cache(cache).read(Rejection), read_cache(cache).read(Ban)) == ([wrong], [])
    (shown,) = json.loads(run("show", "--json").out)["decisions"]
    assert shown["served"] is False


@pytest.mark.parametrize("command", ["show", "export -o", "cache merge x --cache", "demo --out"])
def test_an_unknown_home_folder_is_named(run, command):
    error = run(*command.split(), "~no-such-user/x", records=[measurement()]).error
    assert error == "moe-autotune: ~no-such-user/x names a home folder that does not exist"


def test_show_looks_up_a_digest(run):
    table = Table(ENVIRONMENT, MIXTRAL, "0123456789ab", "1-4: one\n5-9: two", NOW)
    assert run("show", "--digest", table.digest, records=[table]).out.endswith(f"{table.text}\n")
    assert "no table with the digest 'ff'" in run("show", "--digest", "ff").error
