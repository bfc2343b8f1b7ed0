"""Scores the production prior on cases whose fastest configs are known. Needs no engine or GPU.

The last line is JSON: `first`, the eight configs that the prior ranks first in each case, and
`hit_rate`, the share of cases in which one of them is near the best.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # also runs from a bare checkout

from cases import first_configs, hit_rates, read_cases
from moe_autotune.errors import describe
from moe_autotune.search.examples import read_folder
from moe_autotune.search.learned import shipped_ranker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--prior", type=Path, help="a flat folder of engine JSON files")
    arguments = parser.parse_args()
    if arguments.prior and not arguments.prior.is_dir():
        parser.error(f"--prior: {arguments.prior} is not a folder")
    try:
        cases = read_cases(arguments.cases)
    except (OSError, ValueError) as error:
        sys.exit(describe(error))

    examples = list(read_folder(arguments.prior)) if arguments.prior else []
    firsts = first_configs([case.question for case in cases], examples, shipped_ranker())
    rates = hit_rates(cases, firsts)
    for device, rate in rates.items():
        print(f"{rate:.3f}  {device}")
    print(json.dumps({"first": firsts, "hit_rate": rates["all"]}))


if __name__ == "__main__":
    main()
