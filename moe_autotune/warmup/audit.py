"""The engine's own configs: their ranges, for exported config files, and whether it has a file."""

import itertools
import os
from pathlib import Path

from moe_autotune.engine.description import known_engines
from moe_autotune.engine.group import LayerGroup
from moe_autotune.records import StockRange
from moe_autotune.server import Server

_LARGE_COUNTS = [1 << power for power in range(17)]


def stock_ranges(group: LayerGroup, at: float) -> list[StockRange]:
    """Returns stock as ranges of token counts, or nothing if the backend has no config file.

    The ranges reach past this server's largest batch, because an exported file may be used by a
    server with a larger one.
    """
    ranges = []
    if name := group.config_file():
        scope = group.environment, group.shape
        for stock, run in itertools.groupby(recorded_counts(group), group.stock):
            low, *others = run
            ranges.append(StockRange(*scope, name, low, max([low, *others]), stock, at))
    return ranges


def recorded_counts(group: LayerGroup) -> list[int]:
    """Returns the token counts at which stock is looked up for its ranges, in rising order."""
    return sorted({*range(1, group.max_tokens + 2), *_LARGE_COUNTS})


def runs_on_default(group: LayerGroup, server: Server) -> bool:
    """Whether the engine finds no config file for the group, and so logs that it uses a default."""
    engine, name = known_engines().get(group.environment.engine), group.config_file()
    if not (engine and name):
        return False
    folders = list(server.config_folders)
    if given := os.environ.get(engine.files.variable):
        # An engine may keep its files two folders down, by the version of Triton.
        folders += [Path(given), *Path(given).glob("*/*/")]
    return not any(os.path.lexists(folder / name) for folder in folders)
