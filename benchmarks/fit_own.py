"""Fits the cost models of our own kernels to a GPU's timings, and writes `families/fitted.py`."""

import argparse
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # also runs from a bare checkout

from moe_autotune.families import fitted
from moe_autotune.families.base import GEMMS
from own_timings import Layer, read_layers

_RIDGE = 0.05
_NEAR_BEST = 0.2
"""A config that is this far behind the best, in log units, counts half as much in the fit."""
_HEADER = '''"""Our kernels' fitted cost models. `benchmarks/fit_own.py` writes this file."""

# fmt: off
COEFFICIENTS: dict[str, dict[str, list[float]]] = {
'''


def fit(layers: Iterable[Layer]) -> dict[str, list[float]]:
    """Returns each GEMM's coefficients. Only the differences within a row are fitted."""
    layers, coefficients = list(layers), {}
    for gemm in GEMMS:
        terms, times = [], []
        for layer in layers:
            for tokens, row in layer.rows.items():
                own = np.array([layer.family.features(gemm, c, tokens) for c in row.times[gemm]])
                logs = np.log(list(row.times[gemm].values()))
                weights = 1 / (1 + (logs - logs.min()) / _NEAR_BEST)
                terms.append((own - np.average(own, 0, weights)) * weights[:, None])
                times.append((logs - np.average(logs, 0, weights)) * weights)
        x, y = np.concatenate(terms), np.concatenate(times)
        solved = np.linalg.solve(x.T @ x + _RIDGE * np.eye(x.shape[1]), x.T @ y)
        coefficients[gemm] = solved.round(3).tolist()
    return coefficients


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="the timings of every kernel")
    layers = [layer for path in parser.parse_args().files for layer in read_layers(path).values()]
    lines = []
    for name in sorted({*fitted.COEFFICIENTS, *(layer.family.name for layer in layers)}):
        own = [layer for layer in layers if layer.family.name == name]
        lines.append(f'    "{name}": {{')
        for gemm, values in (fit(own) if own else fitted.COEFFICIENTS[name]).items():
            rows = textwrap.wrap("".join(f"{value}, " for value in values), 88)
            lines += [f'        "{gemm}": [', *(" " * 12 + row for row in rows), "        ],"]
        lines.append("    },")
    Path(fitted.__file__).write_text(_HEADER + "\n".join([*lines, "}\n"]))


if __name__ == "__main__":
    main()
