"""Winners as config files that an engine loads without the plugin."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from moe_autotune.errors import AutotuneError, CacheError
from moe_autotune.formats.engine_config import NAME, ConfigFile
from moe_autotune.formats.text import write_output
from moe_autotune.interchange.selection import Selection
from moe_autotune.records import Candidate, Decision, Knob, StockRange, Workload
from moe_autotune.settings import Settings
from moe_autotune.warmup.served import Served
from moe_autotune.warmup.verdict import INTERPRETER_NOTE

_VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}


def export_configs(selection: Selection, cache: Path, engine: str, folder: Path) -> list[str]:
    """Returns what to tell the user."""
    files, notes = dict[Path, bytes](), list[str]()
    pools = {Settings.workload, *(d.workload for d in selection.cache.read(Decision))}
    pools |= {w.name for w in selection.cache.read(Workload)}
    if (pool := selection.filters.workload) and pool not in pools:
        raise AutotuneError(f"{cache} has no workload {pool!r}; use {', '.join(sorted(pools))}")
    for stock in _layers(selection, engine):
        first = stock[0]
        path = folder / _place(first)
        if path in files:
            notes.append(
                f"left out [{first.shape}] on {engine} {first.environment.engine_version}: a later "
                "start has the same file name; choose with --model or --version"
            )
            continue
        winners, split = _winners(selection, cache, stock)
        rows = _rows(stock, winners)
        if engine == "vllm":
            configs = {tokens: _one_config(candidate) for tokens, candidate in rows.items()}
            files[path] = ConfigFile(configs, first.environment.triton_version).to_bytes()
        else:
            for file, gemm in ((path, "up"), (path.with_stem(f"{path.stem}_down"), "down")):
                configs = {tokens: getattr(row, gemm).to_dict() for tokens, row in rows.items()}
                files[file] = ConfigFile(configs).to_bytes()
        notes.append(f"wrote {path}, with winners at {len(winners)} token counts")
        if split:
            notes.append(
                f"  vLLM's file has one config for both GEMMs, so near {split} tokens it gets the "
                "best single config that beat stock, or else stock"
            )
        if first.environment.interpreted:
            notes.append(f"  they were {INTERPRETER_NOTE}; no GPU's engine looks for this name")
    if not files:
        raise AutotuneError(
            f"{cache} has no matching Triton layer tuned on {engine}; `show` lists what it holds"
        )
    for path, data in files.items():
        # The first file of a name may be the operator's own. Any later one is an export.
        kept = path.with_suffix(".orig")
        if path.is_file() and not kept.exists() and (before := path.read_bytes()) != data:
            write_output(kept, before)
            notes.append(f"kept the file that was there as {kept}")
        write_output(path, data)
    notes.append(f"serve with {_VARIABLES[engine]}={shlex.quote(str(folder.absolute()))}")
    if engine == "sglang":
        notes.append("that folder takes the place of SGLang's own, for every other model too")
    return notes


def _layers(selection: Selection, engine: str) -> list[list[StockRange]]:
    """Each layer's stock as of its last start. The latest layer comes first."""
    starts: dict[object, list[StockRange]] = defaultdict(list)
    for each in sorted(selection.cache.read(StockRange), key=lambda r: (-r.at, r.low)):
        if each.environment.engine == engine and selection.has(each.environment, each.shape):
            ranges = starts[each.environment, each.shape]
            if not ranges or ranges[0].at == each.at:
                ranges.append(each)
    return list(starts.values())


def _place(stock: StockRange) -> Path:
    """Names come from a cache that others write to, and must not lead out of the folder."""
    name, version = stock.file_name, stock.environment.triton_version
    if not NAME.fullmatch(name) or re.search(r"[/\\]", name) or not name.isprintable():
        raise CacheError(f"the cache names a config file {name!r}, which is no plain file name")
    if stock.environment.engine == "vllm":
        return Path(name)
    return Path("configs", "triton_" + "_".join(re.findall(r"\d+", version)[:3]), name)


def _winners(
    selection: Selection, cache: Path, stock: Sequence[StockRange]
) -> tuple[dict[int, Candidate], list[int]]:
    """By token count, as the next start would serve them, and the buckets that had to yield."""
    winners, split = {}, set()
    served = Served(selection.cache, cache, stock[0].environment, stock[0].shape)
    for tokens, decision in served.table(selection.filters.workload or Settings.workload).items():
        winner = None if decision.stock_won else decision.winner
        if winner and stock[0].environment.engine == "vllm" and winner.up != winner.down:
            winner = decision.unsplit
            split.add(decision.tokens)
        if winner and served.may_run(winner, tokens):
            winners[tokens] = winner
    return winners, sorted(split)


def _rows(stock: Sequence[StockRange], winners: Mapping[int, Candidate]) -> dict[int, Candidate]:
    """The nearest key wins, so a key on each side of every change gives each count its own."""

    def served() -> Iterator[tuple[int, Candidate]]:
        for each in stock:
            yield from ((t, winners.get(t, each.stock)) for t in range(each.low, each.high + 1))

    rows, last = dict[int, Candidate](), None
    for tokens, candidate in served():
        if last is None or candidate != last[1]:
            rows.update([last] if last else [])
            rows[tokens] = candidate
        last = tokens, candidate
    return rows


def _one_config(candidate: Candidate) -> dict[str, Knob]:
    """Stock's GEMMs differ only in a tile that vLLM adds by itself where a config has none."""
    shared = {knob: value for knob, value in candidate.up.items() if candidate.down[knob] == value}
    return shared | {"SPLIT_K": 1}
