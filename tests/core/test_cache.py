"""The cache's contents: the format, merging, and what other releases wrote."""

import dataclasses
import hashlib
from pathlib import Path

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.errors import CacheError, DamagedCacheError
from moe_autotune.records import (
    Candidate,
    Decision,
    LayerShape,
    ModelName,
    Rejection,
    Start,
    StepCount,
    Traffic,
)
from moe_autotune.store.cache import Cache
from moe_autotune.store.envelope import VERSION
from moe_autotune.store.file import read_cache
from tests.samples import (
    ENVIRONMENT,
    MIXTRAL,
    NOW,
    STOCK,
    WINNER,
    candidate,
    config,
    decision,
    measurement,
)

GOLDEN = Path(__file__).parent / "golden"
EVERY_FIELD = LayerShape(256, 8, 7168, 2048, "float16", "gelu", False, True, "fp8_block", 128, 2, 4)
SPLIT = Candidate("triton", config(USE_TMA=False), config(k=32, grf_mode="256"))
VERSION_1 = [
    decision(),
    decision(512, shape=EVERY_FIELD, real_tokens=500, winner=SPLIT, final=False),
    Rejection(ENVIRONMENT, MIXTRAL, candidate(256), "its output differs from stock's", NOW),
    measurement(),
    measurement(32, tuned=False, latency_ms=None),
    Traffic(MIXTRAL, "décode", "writer", 20717, (StepCount(1, 1, 900), StepCount(3, 4, 7)), NOW),
    Start(ENVIRONMENT, MIXTRAL, "writer", NOW),
    ModelName(MIXTRAL, "mistralai/Mixtral-8x7B-Instruct-v0.1", NOW),
]
"""What `golden/v1.msgpack` holds. Neither may ever change."""


def everything(cache):
    return {record for kind in {type(r) for r in VERSION_1} for record in cache.read(kind)}


def merged(*caches):
    result = Cache()
    for cache in caches:
        result.merge(Cache.from_bytes(cache.to_bytes()))
    return result


def tables_of(data):
    body = msgpack.unpackb(msgpack.unpackb(data)["body"])
    return {name: msgpack.unpackb(table) for name, table in body.items()}


def file_of(tables, version=1, **envelope):
    """Written from docs/commands.md, without our encoder."""
    body = msgpack.packb({name: msgpack.packb(table) for name, table in tables.items()})
    checksum = hashlib.sha256(f"moe-autotune {version}\n".encode() + body).hexdigest()
    fields = {"format": "moe-autotune", "version": version, "checksum": checksum, "body": body}
    return msgpack.packb(fields | envelope)


def test_the_golden_file_of_format_1_opens_whole():
    cache = read_cache(GOLDEN / "v1.msgpack")
    assert everything(cache) == set(VERSION_1)
    assert cache.read(Decision, ENVIRONMENT, MIXTRAL) == [decision()]


def test_a_record_made_today_replaces_its_golden_counterpart():
    cache = read_cache(GOLDEN / "v1.msgpack")
    later = {dataclasses.replace(record, at=NOW + 1) for record in VERSION_1}
    cache.add(later)
    assert everything(cache) == later


def test_every_format_version_has_a_golden_file():
    assert all((GOLDEN / f"v{version}.msgpack").exists() for version in range(1, VERSION + 1))


caches = st.lists(
    st.builds(
        decision,
        st.sampled_from([1, 16]),
        winner=st.sampled_from([STOCK, WINNER, SPLIT]),
        at=st.sampled_from([NOW, NOW + 1]),
    )
    | st.sampled_from(VERSION_1),
    max_size=5,
).map(Cache)


@given(caches, caches, caches)
def test_merging_is_commutative_associative_and_idempotent(a, b, c):
    assert merged(a, b).to_bytes() == merged(b, a).to_bytes()
    assert merged(merged(a, b), c).to_bytes() == merged(a, merged(b, c)).to_bytes()
    assert merged(a, b, b, a).to_bytes() == merged(a, b).to_bytes()


def test_the_later_decision_wins_in_either_order():
    early, late = decision(), decision(winner=STOCK, at=NOW + 1)
    assert Cache([early, late]).read(Decision) == Cache([late, early]).read(Decision) == [late]


def test_decisions_of_other_environments_or_other_stock_stand_side_by_side():
    upgraded = dataclasses.replace(ENVIRONMENT, triton_version="3.9.0")
    cache = Cache([decision(), decision(environment=upgraded), decision(stock=candidate(32))])
    assert len(cache.read(Decision)) == 3
    assert cache.read(Decision, upgraded) == [decision(environment=upgraded)]


def test_what_a_later_release_added_survives_a_rewrite():
    tables = tables_of(Cache([decision()]).to_bytes()) | {"plans": {"a": {"b": 1}}}
    ((key, plain),) = tables["decisions"].items()
    plain["confidence"] = 0.9
    cache = Cache.from_bytes(file_of(tables, note="kept"))
    assert cache.read(Decision) == [decision()]
    cache.merge(Cache([decision(), decision(64)]))
    rewritten = tables_of(cache.to_bytes())
    assert (rewritten["decisions"][key], rewritten["plans"]) == (plain, tables["plans"])
    assert msgpack.unpackb(cache.to_bytes())["note"] == "kept"


def test_a_newer_format_is_not_taken_for_damage():
    with pytest.raises(CacheError, match="format 2") as raised:
        Cache.from_bytes(file_of({}, version=2))
    assert not isinstance(raised.value, DamagedCacheError)


@pytest.mark.parametrize(
    "nonsense",
    [
        {"tokens": -1},
        {"tokens": "8"},
        {"winner_ms": 0},
        {"stock_ms": float("nan")},
        {"winner": "?"},
    ],
)
def test_a_malformed_record_costs_only_itself(nonsense, caplog):
    tables = tables_of(Cache([decision(1), decision(64)]).to_bytes())
    next(plain for plain in tables["decisions"].values() if plain["tokens"] == 1).update(nonsense)
    assert Cache.from_bytes(file_of(tables)).read(Decision) == [decision(64)]
    assert "malformed entry" in caplog.text


def test_every_flipped_byte_and_every_truncation_is_detected():
    data = Cache([decision()]).to_bytes()
    for i, byte in enumerate(data):
        for damaged in (data[:i], data[:i] + bytes([byte ^ (1 << i % 8)]) + data[i + 1 :]):
            with pytest.raises(DamagedCacheError):
                Cache.from_bytes(damaged)
