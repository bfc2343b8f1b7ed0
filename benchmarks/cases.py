"""Cases with known answers, on which a ranking of configs can be learned and scored."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.families.base import H100, DeviceLimits
from moe_autotune.families.triton import TritonFamily
from moe_autotune.families.triton_knobs import REQUIRED
from moe_autotune.families.triton_ranker import Ranker
from moe_autotune.records import LayerShape
from moe_autotune.search.learned import advice_of
from moe_autotune.search.prior import Example, Prior
from sweep import DEFAULT_DEVICE, limits_of, shape_of

FIRST = 8

Knobs = tuple[int, ...]
"""A config in the cases' notation: the M, N and K tile, the group, the warps and the stages."""


@dataclass(frozen=True)
class Question:
    """One layer on one device at one token count."""

    device: str
    limits: DeviceLimits
    shape: LayerShape
    tokens: int


@dataclass(frozen=True)
class Case:
    question: Question
    near_best: frozenset[Knobs]
    """The configs that came within 1% of brute force's best."""


def read_cases(path: Path) -> list[Case]:
    """JSON lines (docs/benchmarks.md). Raises ValueError, naming the line."""
    cases = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if line.strip():
            try:
                cases.append(_case(line))
            except (ValueError, TypeError, KeyError) as error:
                raise ValueError(f"{path}:{number}: not a case ({error!r})") from None
    if not cases:
        raise ValueError(f"{path}: has no cases")
    return cases


def _case(line: str) -> Case:
    row = dict(json.loads(line))
    shape, tokens = shape_of(row), int(row["num_tokens"])
    limits = limits_of(**row["limits"]) if "limits" in row else H100
    sizes = shape.topk, shape.hidden_size, shape.inter_size, limits.processors, limits.l2_bytes
    if min(tokens, limits.shared_bytes, *sizes) < 1 or shape.topk > shape.num_experts:
        raise ValueError("every size must be 1 or more, and top-k at most the experts")
    near_best = frozenset(tuple(map(int, knobs)) for knobs in row.get("near_best", ()))
    if any(len(knobs) != len(REQUIRED) for knobs in near_best):
        raise ValueError(f"a config has {len(REQUIRED)} numbers")
    return Case(Question(str(row.get("device", DEFAULT_DEVICE)), limits, shape, tokens), near_best)


def first_configs(
    questions: Sequence[Question], examples: Sequence[Example], ranker: Ranker | None
) -> list[list[Knobs]]:
    """Returns, for each question, the configs that the production prior ranks first."""
    firsts: dict[Question, list[Knobs]] = {}
    for device, limits, shape in dict.fromkeys((q.device, q.limits, q.shape) for q in questions):
        family = TritonFamily(shape, limits)
        prior = Prior(family, shape, device, examples, advice_of(ranker, family, shape, limits))
        for q in questions:
            if (q.device, q.limits, q.shape) == (device, limits, shape):
                # Configs that differ only in a platform's own knobs are one in this notation.
                ranked = (tuple(int(c[knob]) for knob in REQUIRED) for c in prior.ranking(q.tokens))
                firsts[q] = list(dict.fromkeys(itertools.islice(ranked, 16 * FIRST)))[:FIRST]
    return [firsts[question] for question in questions]


def hit_rates(cases: Sequence[Case], firsts: Sequence[Sequence[Knobs]]) -> dict[str, float]:
    """Returns how often a first config is near the best: by device, and then under "all"."""
    hits: dict[str, list[bool]] = {}
    for case, first in zip(cases, firsts, strict=True):
        hits.setdefault(case.question.device, []).append(not case.near_best.isdisjoint(first))
    hits["all"] = [hit for each in hits.values() for hit in each]
    return {device: sum(each) / len(each) for device, each in hits.items()}
