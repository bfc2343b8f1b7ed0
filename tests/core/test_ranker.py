"""The learned ranker: where it has a say, how it is learned, and `benchmarks/ranking.py`."""

import dataclasses
import json
import subprocess
import sys

import pytest

import learn_prior
from cases import Case, Question, first_configs, read_cases
from moe_autotune.families.base import H100, DeviceLimits
from moe_autotune.families.marlin import MarlinFamily
from moe_autotune.families.triton import TritonFamily
from moe_autotune.families.triton_ranker import Ranker
from moe_autotune.records import Candidate, LayerShape
from moe_autotune.search import learned
from moe_autotune.search.learned import RANKER, advice_of, shipped_ranker
from moe_autotune.search.prior import Example, Prior
from tests import ROOT
from tests.samples import MIXTRAL, candidate, config, decision

A40 = DeviceLimits("cuda", 86, 84, 101_376, 6 << 20)
A10 = dataclasses.replace(A40, processors=72)
LAYER = LayerShape(64, 6, 2048, 1408, "bfloat16")


def ranking(shape=LAYER, limits=A40, examples=(), tokens=64, *, advised=True):
    family = TritonFamily(shape, limits)
    advice = advice_of(shipped_ranker(), family, shape, limits) if advised else None
    return Prior(family, shape, "NVIDIA A10", examples, advice).ranking(tokens)


def test_the_shipped_file_is_small_and_gives_its_source():
    assert RANKER.stat().st_size < 200_000
    assert "PipeWeave" in json.loads(RANKER.read_text())["source"]


def test_it_widens_the_space_to_narrow_tiles_and_small_groups():
    wider = {config(n=16), config(group=4), config(group=8)}
    assert wider <= set(ranking())
    assert wider.isdisjoint(ranking(advised=False))


@pytest.mark.parametrize(
    ("changes", "limits"),
    [
        ({"quantization": "fp8"}, H100),
        ({"quantization": "int4_wo", "quant_block": 128}, H100),
        ({"dtype": "float32"}, H100),
        ({"inter_size": 384}, H100),
        ({"tp_size": 4}, H100),
        ({"hidden_size": 256}, H100),
        ({}, DeviceLimits("hip", 0, 304, 65_536, 4 << 20, 64)),
    ],
)
def test_outside_its_data_it_has_no_say(changes, limits):
    shape = dataclasses.replace(LAYER, **changes)
    assert advice_of(shipped_ranker(), TritonFamily(shape, limits), shape, limits) is None


def test_it_has_no_say_on_marlin():
    family = MarlinFamily(LAYER, H100, has_tiles=True)
    assert advice_of(shipped_ranker(), family, LAYER, H100) is None


def test_on_an_unseen_gpu_it_gives_way_to_a_config_file_for_that_gpu():
    file = Example("NVIDIA_A10", "", 8, 1024, 64, candidate())

    def has_a_say(limits, example):
        advised, plain = (ranking(LAYER, limits, [example], advised=a) for a in (True, False))
        return list(advised) != list(plain)

    assert not has_a_say(A10, file)
    assert has_a_say(A40, file)
    assert has_a_say(A10, dataclasses.replace(file, device="NVIDIA_A100"))
    assert has_a_say(A10, dataclasses.replace(file, quantization="fp8"))
    assert has_a_say(
        A10, dataclasses.replace(Example.from_decision(decision()), device="NVIDIA A10")
    )


@pytest.mark.parametrize("shape", [MIXTRAL, LayerShape(512, 10, 7168, 512, "float16", ep_size=8)])
@pytest.mark.parametrize("tokens", [1, 300, 1 << 20])
def test_far_from_its_data_it_still_ranks_only_configs_that_fit(shape, tokens):
    family, configs = TritonFamily(shape, A40), list(ranking(shape, tokens=tokens))
    assert set(ranking(shape, tokens=tokens, advised=False)) < set(configs)
    assert family.worth_compiling(configs, tokens).all()
    assert all(family.is_valid(Candidate("triton", c, c)) for c in configs)
    assert (configs[0]["BLOCK_SIZE_M"] == 16) if tokens == 1 else configs[0]["BLOCK_SIZE_N"] >= 32


@pytest.mark.parametrize(
    "damage",
    [
        lambda plain: "{",
        lambda plain: "[]",
        lambda plain: json.dumps(plain | {"networks": []}),
        lambda plain: json.dumps(plain | {"networks": [[]]}),
        lambda plain: json.dumps(plain | {"low": plain["low"][1:]}),
        lambda plain: json.dumps(plain | {"gpus": []}),
        lambda plain: json.dumps(plain | {"high": [None] * len(plain["high"])}),
    ],
)
def test_a_damaged_file_costs_only_the_advice(damage, tmp_path, monkeypatch, caplog):
    (tmp_path / "ranker.json").write_text(damage(json.loads(RANKER.read_text())))
    monkeypatch.setattr(learned, "RANKER", tmp_path / "ranker.json")
    assert shipped_ranker.__wrapped__() is None
    assert "choosing candidates without" in caplog.text


def made_up_cases(layers):
    """Each GPU has one fast config, whatever the layer."""
    fast = {A40: (16, 16, 256, 4, 8, 2), H100: (32, 256, 32, 8, 4, 5)}
    return [
        Case(Question("A GPU", limits, dataclasses.replace(LAYER, inter_size=width), 16), {knobs})
        for limits, knobs in fast.items()
        for width in layers
    ]


def test_what_is_learned_carries_over_to_a_layer_that_was_not_seen():
    plain = learn_prior.learn(learn_prior.lessons_of(made_up_cases([512, 2048])), steps=40)
    ranker, unseen = Ranker.from_plain(json.loads(json.dumps(plain))), made_up_cases([1024])
    for case in unseen:
        q = case.question
        advice = advice_of(ranker, TritonFamily(q.shape, q.limits), q.shape, q.limits)
        best = advice.configs[advice.scores(advice.configs, q.tokens).argmax()]
        assert {best} == {config(*knobs) for knobs in case.near_best}


@pytest.mark.parametrize("part", learn_prior.LEFT_OUT)
def test_what_is_left_out_is_not_learned_from(part, monkeypatch):
    cases, part_of, seen = made_up_cases([512, 2048]), learn_prior.LEFT_OUT[part], []

    def learn(lessons):
        seen.append({part_of(lesson.question) for lesson in lessons})
        return json.loads(RANKER.read_text())

    def first(questions, examples, ranker):
        assert seen[-1] and seen[-1].isdisjoint(map(part_of, questions))
        return questions

    monkeypatch.setattr(learn_prior, "learn", learn)
    monkeypatch.setattr(learn_prior, "first_configs", first)
    assert learn_prior.left_out_in_turn(cases, [], part_of) == [case.question for case in cases]


def line(tokens, near_best):
    layer = {"num_experts": 8, "topk": 2, "hidden_size": 2048, "shard_intermediate_size": 2048}
    return json.dumps(layer | {"num_tokens": tokens, "near_best": near_best})


def run_ranking(path, *lines):
    path.write_text("\n".join(lines))
    command = [sys.executable, ROOT / "benchmarks/ranking.py", path, "--prior", path.parent]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_script_gives_the_priors_first_eight_whatever_the_answers_are(tmp_path):
    (path := tmp_path / "cases.jsonl").write_text(f"{line(4096, [])}\n{line(1, [])}")
    large, small = first_configs([case.question for case in read_cases(path)], [], shipped_ranker())
    assert len(set(large)) == len(set(small)) == 8 and small[0][0] == 16 < large[0][0]
    process = run_ranking(path, line(4096, [small[0], large[7]]), line(1, [large[0]]))
    expected = {"first": json.loads(json.dumps([large, small])), "hit_rate": 0.5}
    assert json.loads(process.stdout.splitlines()[-1]) == expected


@pytest.mark.parametrize("bad", ["{", "[]", line(0, []), line(1, [[16, 64]])])
def test_a_bad_case_is_named_by_its_line(tmp_path, bad):
    (tmp_path / "cases.jsonl").write_text(f"{line(1, [])}\n{bad}")
    with pytest.raises(ValueError, match=r"cases\.jsonl:2: not a case"):
        read_cases(tmp_path / "cases.jsonl")


def test_a_file_without_cases_gets_one_line(tmp_path):
    process = run_ranking(tmp_path / "cases.jsonl")
    assert process.returncode == 1 and process.stderr.endswith("has no cases\n")
