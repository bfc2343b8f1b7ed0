"""Learns the ranker that ships in `cache/`, from cases whose fastest configs are known.

With --leave-out it writes nothing. It learns without each layer or GPU in turn, and scores the
production prior on the cases that were left out. The last line is then JSON: the hit rates by
device, `learned` with the ranker and `before` without it. Needs torch, and no engine or GPU.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # also runs from a bare checkout

import numpy as np
import torch
from numpy.typing import NDArray

from cases import Case, Knobs, Question, first_configs, hit_rates, read_cases
from moe_autotune.errors import describe
from moe_autotune.families.base import Floats
from moe_autotune.families.triton import TritonFamily
from moe_autotune.families.triton_features import GRID, features
from moe_autotune.families.triton_model import Tiles
from moe_autotune.families.triton_ranker import Gpu, Network, Ranker, covers, gpu_of, grid_configs
from moe_autotune.search.examples import read_folder
from moe_autotune.search.learned import RANKER
from moe_autotune.search.prior import Example

SOURCE = (
    "Learned from the brute-force timings of PipeWeave "
    "(github.com/zksainx/pipeweave, pipetuning_test/moe_dse), which are under Apache-2.0."
)
NETWORKS, WIDTHS = 2, (48, 24)
STEPS, CASES_PER_STEP, FAST_PER_CASE, SLOW_PER_CASE = 500, 32, 8, 248
UNNAMED_SHARE = 0.25
"""The share of steps in which a case hides its GPU, so that the networks can do without one."""
_DIGITS = 4
LEFT_OUT: dict[str, Callable[[Question], object]] = {
    "layer": lambda question: question.shape,
    "gpu": lambda question: gpu_of(question.limits),
}


@dataclass(frozen=True)
class Lesson:
    """One case as features: a row for each config near the best, and one for each of the rest."""

    question: Question
    fast: NDArray[np.float16]
    slow: NDArray[np.float16]


def lessons_of(cases: Sequence[Case]) -> list[Lesson]:
    configs, lessons = grid_configs(), []
    tiles, notation = Tiles.of(configs), [tuple(c[knob] for knob in GRID) for c in configs]
    for case in cases:
        q = case.question
        family = TritonFamily(q.shape, q.limits)
        worth = family.worth_compiling(configs, q.tokens)
        fast = np.array([knobs in case.near_best for knobs in notation])
        if covers(family, q.shape, q.limits) and (worth & fast).any() and (worth & ~fast).any():
            rows = features(tiles, q.shape, q.limits, q.tokens).astype(np.float16)
            lessons.append(Lesson(q, rows[worth & fast], rows[worth & ~fast]))
    return lessons


def learn(lessons: Sequence[Lesson], steps: int = STEPS) -> dict[str, Any]:
    """Returns the ranker as its file holds it. Raises ValueError if there are no lessons."""
    if not lessons:
        raise ValueError("no case is left to learn from")
    gpus = sorted({gpu_of(lesson.question.limits) for lesson in lessons})
    rows = np.concatenate([r for each in lessons for r in (each.fast, each.slow[::17])])
    sample = rows.astype(np.float64)
    networks = [_train(lessons, gpus, sample, steps, seed) for seed in range(NETWORKS)]
    return {
        "source": SOURCE,
        "gpus": gpus,
        "low": _rounded(sample.min(axis=0)),
        "high": _rounded(sample.max(axis=0)),
        "networks": [[list(map(_rounded, layer)) for layer in network] for network in networks],
    }


def _train(
    lessons: Sequence[Lesson], gpus: list[Gpu], sample: Floats, steps: int, seed: int
) -> Network:
    torch.manual_seed(seed)
    rng, (first, second) = np.random.default_rng(seed), WIDTHS
    # The GPUs' flags are scaled to about the spread of the other inputs.
    mean = np.append(sample.mean(axis=0), np.zeros(len(gpus))).astype(np.float32)
    spread = np.append(sample.std(axis=0) + 0.01, np.full(len(gpus), 0.5)).astype(np.float32)
    layers = [torch.nn.Linear(*each) for each in ((len(mean), first), WIDTHS, (second, 1))]
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.015, total_steps=steps)
    for _ in range(steps):
        chosen = rng.integers(len(lessons), size=CASES_PER_STEP)
        inputs, stand_for = zip(*(_draw(lessons[i], gpus, rng) for i in chosen), strict=True)
        scores = model(torch.from_numpy((np.stack(inputs) - mean) / spread))[..., 0]
        chances = (scores + torch.from_numpy(np.stack(stand_for))).log_softmax(1)
        # One term rewards finding any fast config, and the other finding them all.
        fast = chances[:, :FAST_PER_CASE]
        optimizer.zero_grad()
        (-(fast.logsumexp(1) + fast.mean(1)).mean() / 2).backward()
        optimizer.step()
        schedule.step()
    (weights, biases), *others = (
        (layer.weight.detach().double().numpy().T, layer.bias.detach().double().numpy())
        for layer in layers
    )
    # The first layer takes over the scaling, so that a server needs only the features.
    return [(weights / spread[:, None], biases - mean / spread @ weights), *others]


def _draw(
    lesson: Lesson, gpus: list[Gpu], rng: np.random.Generator
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns some of a case's rows, and the log of how many configs each one stands for."""
    parts = (lesson.fast, FAST_PER_CASE), (lesson.slow, SLOW_PER_CASE)
    rows = np.concatenate([part[rng.integers(len(part), size=n)] for part, n in parts])
    own = gpu_of(lesson.question.limits) if rng.random() > UNNAMED_SHARE else None
    flags = np.tile([gpu == own for gpu in gpus], (len(rows), 1))
    stand_for = np.concatenate([np.full(n, np.log(len(part) / n)) for part, n in parts])
    return np.hstack([rows, flags], dtype=np.float32), stand_for.astype(np.float32)


def _rounded(values: Floats) -> Any:
    return np.round(values, _DIGITS).tolist()


def left_out_in_turn(
    cases: Sequence[Case], examples: Sequence[Example], part_of: Callable[[Question], object]
) -> list[list[Knobs]]:
    """Returns each case's first configs, under a ranker that has seen nothing of its part."""
    lessons, questions = lessons_of(cases), [case.question for case in cases]
    firsts: dict[Question, list[Knobs]] = {}
    for part in dict.fromkeys(map(part_of, questions)):
        ranker = Ranker.from_plain(learn([e for e in lessons if part_of(e.question) != part]))
        unseen = [question for question in questions if part_of(question) == part]
        firsts |= zip(unseen, first_configs(unseen, examples, ranker), strict=True)
    return [firsts[question] for question in questions]


def compare(cases: Sequence[Case], examples: Sequence[Example], leave_out: str) -> None:
    learned = hit_rates(cases, left_out_in_turn(cases, examples, LEFT_OUT[leave_out]))
    before = hit_rates(cases, first_configs([case.question for case in cases], examples, None))
    print("before  learned")
    for device in learned:
        print(f"{before[device]:6.3f}  {learned[device]:7.3f}  {device}")
    print(json.dumps({"before": before, "learned": learned}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--leave-out", choices=LEFT_OUT)
    parser.add_argument("--prior", type=Path, help="a flat folder of engine JSON files")
    parser.add_argument("--out", type=Path, default=RANKER, help="by default, the shipped file")
    arguments = parser.parse_args()
    if arguments.prior and not (arguments.prior.is_dir() and arguments.leave_out):
        parser.error("--prior must be a folder, and is only for scoring with --leave-out")
    torch.set_num_threads(1)  # The result then does not depend on the number of cores.
    try:
        cases = read_cases(arguments.cases)
        if arguments.leave_out:
            examples = list(read_folder(arguments.prior)) if arguments.prior else []
            compare(cases, examples, arguments.leave_out)
        else:
            text = json.dumps(learn(lessons_of(cases)), separators=(",", ":"))
            size = arguments.out.write_text(f"{text}\n")
            print(f"wrote {size} bytes to {arguments.out}")
    except (OSError, ValueError) as error:
        sys.exit(describe(error))


if __name__ == "__main__":
    main()
