"""What `cache prune` keeps."""

import dataclasses
import time

import pytest

from moe_autotune.records import (
    DAY_S,
    BackendCurve,
    Decision,
    ModelName,
    StepCount,
    Traffic,
    TunedTactic,
)
from moe_autotune.store import file
from moe_autotune.store.file import read_cache
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, decision, measurement

OTHER = dataclasses.replace(MIXTRAL, num_experts=16)
V1, V2, V3 = (dataclasses.replace(ENVIRONMENT, engine_version=version) for version in "123")
PRUNE = "cache", "prune", "--keep-versions", "1"


def traffic(shape, days_ago=0):
    return Traffic(shape, "default", "w", 1, (StepCount(1, 1, 1),), time.time() - days_ago * DAY_S)


@pytest.mark.parametrize(("days_ago", "is_kept"), [(0, True), (29, False)])
def test_a_model_with_traffic_keeps_its_last_winners(run, cache, days_ago, is_kept):
    earlier, last = (decision(environment=e, at=NOW + i) for i, e in enumerate((V1, V2)))
    # A newer version that was only observed has no winners to take their place.
    newer = [decision(environment=V3, shape=OTHER, at=NOW + 2)]
    newer.append(measurement(environment=V3, tuned=False, at=NOW + 2))
    run(*PRUNE, records=[earlier, last, *newer, traffic(MIXTRAL, days_ago)])
    assert read_cache(cache).read(Decision, shape=MIXTRAL) == [last] * is_kept


def test_a_dry_run_says_the_same_and_changes_nothing(run, cache):
    records = [decision(environment=V1), decision(environment=V2, at=NOW + 1)]
    said = run(*PRUNE, "--dry-run", records=[*records, ModelName(MIXTRAL, "mixtral", NOW)]).out
    assert f"vllm 1 on {ENVIRONMENT.device}, mixtral [{MIXTRAL}]: 1 winners" in said
    assert set(read_cache(cache).read(Decision)) == set(records)
    assert said.replace("would drop 1", "dropped 1") == run(*PRUNE).out != said


@pytest.mark.parametrize(
    "make",
    [
        lambda where, at: BackendCurve(where, MIXTRAL, "checkpoint", "libraries", "auto", at),
        lambda where, at: TunedTactic(where, MIXTRAL, "{}", "op", "[1]", at),
    ],
    ids=["curves", "tactics"],
)
def test_curves_and_tactics_age_like_other_measurements(run, cache, make):
    old, new = make(V1, NOW), make(V2, NOW + 1)
    run(*PRUNE, records=[old, new])
    assert read_cache(cache).read(type(new)) == [new]


def test_a_model_that_serves_on_another_backend_keeps_its_race(run, cache):
    curve = BackendCurve(V1, MIXTRAL, "checkpoint", "libraries", "triton", NOW, backend_shape=OTHER)
    run(*PRUNE, records=[curve, traffic(OTHER), decision(environment=V2, at=NOW + 1)])
    assert read_cache(cache).read(BackendCurve) == [curve]


def test_a_cache_past_the_size_limit_can_still_be_pruned(run, cache, monkeypatch):
    records = [measurement(tokens, environment=V1) for tokens in range(1, 100)]
    monkeypatch.setattr(file, "MAX_BYTES", 5000)
    assert (
        "cache prune" in run("show", records=[*records, decision(environment=V2, at=NOW + 1)]).error
    )
    assert not run(*PRUNE).error and not run("show").error


@pytest.mark.parametrize("wrong_at", [4e9, 1000])
def test_a_wrong_clock_drops_no_version_in_use(run, cache, wrong_at):
    old, new, undated = (dataclasses.replace(ENVIRONMENT, engine_version=v) for v in "123")
    records = [decision(environment=old), decision(32, environment=old, at=wrong_at)]
    records += [decision(environment=new, at=NOW + 1), decision(environment=undated, at=wrong_at)]
    assert not run("cache", "prune", "--keep-versions", 1, records=records).error
    assert {d.environment for d in read_cache(cache).read(Decision)} == {new, undated}


@pytest.mark.parametrize(
    ("by_last_use", "keep", "left"),
    [
        ("0.8.0 0.10.0 0.9.0", 1, "0.10.0 0.9.0"),
        ("0.36.0 0.36.0rc1 0.36.0.post1+cu130 0.36.0rc2", 1, "0.36.0 0.36.0.post1+cu130 0.36.0rc2"),
        ("0.33.0 0.35.0 0.34.0 0.36.0", 2, "0.35.0 0.34.0 0.36.0"),
        ("nightly 0.35.0 0.36.0", 1, "nightly 0.36.0"),
    ],
)
def test_an_old_server_that_has_started_last_costs_no_newer_version(
    run, cache, by_last_use, keep, left
):
    places = (dataclasses.replace(ENVIRONMENT, engine_version=v) for v in by_last_use.split())
    records = [decision(environment=each, at=NOW + i) for i, each in enumerate(places)]
    assert not run("cache", "prune", "--keep-versions", keep, records=records).error
    kept = {each.environment.engine_version for each in read_cache(cache).read(Decision)}
    assert kept == set(left.split())
