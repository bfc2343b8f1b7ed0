"""Fits `plan`'s estimate of the gain to a GPU's timings of one of our kernels, in FILE.

It prints the weights for `commands/plan/gain.py`. The last line is JSON, with the estimate's mean
and worst relative error when each layer is left out of its own fit.
"""

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # also runs from a bare checkout

from moe_autotune.commands.plan.gain import TOKENS, Weights, gain, terms
from moe_autotune.errors import describe
from own_timings import Layer, Row, read_layers

Point = tuple[list[float], Row]


def points_of(layer: Layer) -> list[Point]:
    """Only the range of token counts that `plan` gives an estimate for is taken."""
    counts, shape = TOKENS[layer.family.name], layer.family.shape
    rows = ((t, row) for t, row in layer.rows.items() if min(counts) <= t <= max(counts))
    return [(terms("H100", shape, tokens), row) for tokens, row in rows]


def fit(layers: Iterable[Layer]) -> Weights:
    points = [point for layer in layers for point in points_of(layer)]
    design, weights = np.array([of_layer for of_layer, _ in points]), {}
    for side in ("stock", "ours"):
        ms = np.array([getattr(row, f"{side}_us") / 1000 for _, row in points])
        weights[side] = _without_negatives(design / ms[:, None]).round(4).tolist()
    return weights


def _without_negatives(design: np.ndarray) -> np.ndarray:
    """Least squares against ones, over each subset of the terms. No term may save time."""
    subsets = np.array(list(itertools.product((0, 1), repeat=design.shape[1])))
    fits = (np.linalg.lstsq(design * used, np.ones(len(design)))[0] * used for used in subsets)
    best: np.ndarray = min(
        (each for each in fits if (each >= 0).all()), key=lambda w: ((design @ w - 1) ** 2).sum()
    )
    return np.asarray(np.abs(best))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    try:
        layers = list(read_layers(parser.parse_args().file).values())
    except (OSError, ValueError) as error:
        sys.exit(describe(error))
    if len(layers) < 2:
        sys.exit("the file needs two layers or more")
    errors = []
    for layer in layers:
        weights = fit(other for other in layers if other is not layer)
        for of_layer, row in points_of(layer):
            errors.append(abs(gain(weights, of_layer) / max(1, row.stock_us / row.ours_us) - 1))
    print(fit(layers))
    summary = {"mean_error": statistics.fmean(errors), "worst_error": max(errors)}
    print(json.dumps({"layers": len(layers)} | {k: round(v, 3) for k, v in summary.items()}))


if __name__ == "__main__":
    main()
