"""Winners as config files that an engine loads without the plugin."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from moe_autotune.commands.selection import Selection
from moe_autotune.engine.description import ConfigFiles, EngineDescription
from moe_autotune.errors import AutotuneError, CacheError
from moe_autotune.formats.documents import write_output
from moe_autotune.formats.engine_config import NAME
from moe_autotune.policy.served import Served, Source
from moe_autotune.records import INTERPRETER_NOTE, Candidate, Decision, StockRange, Traffic
from moe_autotune.settings import Settings, settings_for_command
from moe_autotune.warmup.next_start import NextStart


def export_configs(selection: Selection, engine: EngineDescription, folder: Path) -> list[str]:
    """Write a file for each layer group, and return what to tell the user."""
    cache, files, notes = selection.path, dict[Path, bytes](), list[str]()
    names = {Settings.workload, *(d.workload for d in selection.cache.read(Decision))}
    names |= {t.name for t in selection.cache.read(Traffic)}
    if (workload := selection.workload) and workload not in names:
        raise AutotuneError(f"{cache} has no workload {workload!r}; use {', '.join(sorted(names))}")
    start = NextStart(selection.cache, settings_for_command(cache, workload))
    latest_first = sorted(selection.cache.read(StockRange), key=lambda each: -each.at)
    for environment, shape in dict.fromkeys((r.environment, r.shape) for r in latest_first):
        if environment.engine != engine.name or not selection.has(environment, shape):
            continue
        stock, served = start.group(environment, shape).ranges, start.served(environment, shape)
        first = stock[0]
        winners, split = _winners(served, stock[-1].high, engine.files)
        rows = _rows(stock, winners)
        written = engine.files.write(_plain_name(first), environment.triton_version, rows)
        if (path := folder / next(iter(written))) in files:
            notes.append(
                f"left out [{first.shape}] on {engine.name} {environment.engine_version}: a later "
                "start has the same file name; choose with --device, --model or --version"
            )
            continue
        files |= {folder / place: data for place, data in written.items()}
        notes.append(f"wrote {path}, with winners at {len(winners)} token counts")
        if split:
            notes.append(
                f"  {engine.title}'s file has one config for both GEMMs, so near {split} tokens "
                "it gets the best single config that beat stock, or else stock"
            )
        if environment.interpreted:
            notes.append(f"  they were {INTERPRETER_NOTE}; no GPU's engine looks for this name")
    if not files:
        raise AutotuneError(
            f"{cache} has no matching Triton layer tuned on {engine.name}; "
            "`show` lists what it holds"
        )
    for path, data in files.items():
        # The first file of a name may be the operator's own, so it is kept. Any later one is an
        # export.
        kept = path.with_suffix(".orig")
        if path.is_file() and not kept.exists() and (before := path.read_bytes()) != data:
            write_output(kept, before)
            notes.append(f"kept the file that was there as {kept}")
        write_output(path, data)
    quoted = shlex.quote(str(folder.absolute()))
    if engine.files.hides_bundled:
        notes += _how_to_add_bundled(engine, quoted)
    return [*notes, f"serve with {engine.files.variable}={quoted}"]


def _how_to_add_bundled(engine: EngineDescription, quoted_folder: str) -> list[str]:
    """The files must be those of the engine that will serve, which may be on another host."""
    find = f'import importlib.util as u; print(u.find_spec("{engine.name}").origin)'
    package = f'$(dirname "$(python3 -c {shlex.quote(find)})")'
    return [
        f"{engine.title} reads no other folder, so its other layers would lose their tuned configs",
        "first add those, in the server's environment, and again after each upgrade:",
        f'  cp -rn "{package}/{Path(engine.files.bundled).parent}" {quoted_folder}',
    ]


def _plain_name(stock: StockRange) -> str:
    """Returns the file's name, after checking that it cannot lead out of the folder.

    The name comes from a cache that others write to. An engine may keep a slash of the device's
    name, and then opens the file in a folder.
    """
    name = stock.file_name
    if not NAME.fullmatch(name) or re.search(r"\\|/\.*/", name) or not name.isprintable():
        raise CacheError(f"the cache names a config file {name!r}, which is no plain file name")
    return name


def _winners(
    served: Served, max_tokens: int, files: ConfigFiles
) -> tuple[dict[int, Candidate], list[int]]:
    """Returns the winners by token count, and the buckets whose winner the format cannot hold."""
    winners, split = {}, set()
    sources: list[Source] = [*served.decisions.values(), *served.pinned]
    reach = max((source.high for source in sources), default=0)
    for tokens, source in served.winners(range(1, min(reach, max_tokens) + 1)).items():
        winner: Candidate | None = source.winner
        fits = files.has_down_config or files.holds_anyway(source.winner)
        if not fits and source.winner.up != source.winner.down:
            winner = source.unsplit if isinstance(source, Decision) else None
            split.add(source.tokens if isinstance(source, Decision) else source.low)
        if winner and served.rules.may_run(winner, tokens):
            winners[tokens] = winner
    return winners, sorted(split)


def _rows(stock: Sequence[StockRange], winners: Mapping[int, Candidate]) -> dict[int, Candidate]:
    """Returns the file's entries, with a key on each side of every change of config.

    The engine takes the nearest key, so every token count then gets its own config.
    """

    def served() -> Iterator[tuple[int, Candidate]]:
        """Yields only the counts beside which the config may change."""
        near = {tokens + step for tokens in winners for step in (-1, 0, 1)}
        for each in stock:
            counts = {each.low, each.high, *(t for t in near if each.low < t < each.high)}
            yield from ((t, winners.get(t, each.stock)) for t in sorted(counts))

    rows, last = dict[int, Candidate](), None
    for tokens, candidate in served():
        if last is None or candidate != last[1]:
            rows.update([last] if last else [])
            rows[tokens] = candidate
        last = tokens, candidate
    return rows
