"""What is tried first, and where that knowledge comes from."""

import dataclasses
import json

import pytest

from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.records import INTERPRETER_DEVICE, Candidate
from moe_autotune.search.examples import gather_examples, read_folder
from moe_autotune.search.prior import Example, Prior
from moe_autotune.store.cache import Cache
from tests.samples import ENVIRONMENT, MIXTRAL, WINNER, candidate, config, decision

FAMILY = TritonFamily(MIXTRAL, H100)
HERE = Example.from_decision(decision(16))


def prior(*examples):
    return Prior(FAMILY, MIXTRAL, ENVIRONMENT.device, examples)


@pytest.mark.parametrize(
    "elsewhere",
    [
        {"device": "NVIDIA_A100-SXM4-80GB"},
        {"quantization": "fp8"},
        {"tokens": 512},
        {"sharded_intermediate": 448},
        {"hidden_size": 128},
    ],
)
def test_the_nearer_layers_winner_ranks_higher(elsewhere):
    one, other = candidate(16, 128, 64, 1), candidate(16, 64, 128, 32)
    for near, far in ((one, other), (other, one)):
        examples = (
            dataclasses.replace(HERE, candidate=near),
            dataclasses.replace(HERE, candidate=far, **elsewhere),
        )
        ranking = prior(*examples).ranking(16)
        assert ranking.index(near.up) < ranking.index(far.up)


def test_with_no_examples_the_tile_grows_with_the_batch():
    best = {tokens: next(iter(prior().ranking(tokens))) for tokens in (1, 4096)}
    assert best[1]["BLOCK_SIZE_M"] == 16
    assert best[4096]["BLOCK_SIZE_M"] >= 128


def test_a_split_winner_of_an_earlier_engine_version_is_proposed_whole():
    split = Candidate("triton", config(n=32), config(n=256))
    known = prior(dataclasses.replace(HERE, candidate=split))
    assert known.closest_winners(16, 2) == [split]
    assert known.closest_winners(512, 2) == []


def test_engine_files_become_examples_and_a_broken_one_costs_only_itself(tmp_path, caplog):
    table = json.dumps({"triton_version": "3.8.0", "4": config().to_dict(), "x": {}})
    name = "E=8,N=3584,device_name=NVIDIA_H200"
    (tmp_path / f"{name},dtype=fp8_w8a8,block_shape=[128, 128].json").write_text(table, "utf-8-sig")
    (tmp_path / f"{name}_down.json").write_text(table)
    (tmp_path / f"{name}.json").write_text("{")
    assert list(read_folder(tmp_path)) == [
        Example("NVIDIA_H200", "fp8_block", 8, 3584, 4, candidate())
    ]
    assert f"{name}.json" in caplog.text


def test_own_and_shipped_caches_are_sources_but_interpreter_timings_never_are(
    tmp_path, monkeypatch
):
    interpreter = dataclasses.replace(ENVIRONMENT, device=INTERPRETER_DEVICE)
    (tmp_path / "h100.msgpack").write_bytes(Cache([decision(winner=candidate(32))]).to_bytes())
    monkeypatch.setattr("moe_autotune.search.examples.SHIPPED", tmp_path)
    own = Cache([decision(), decision(environment=interpreter, winner=candidate(64))])
    examples = gather_examples(ENVIRONMENT, own, [])
    assert [example.candidate for example in examples] == [WINNER, candidate(32)]
