"""The `import` command: logs and tactic caches become traffic, and config files candidates."""

import dataclasses
import hashlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.devices import platform_of
from moe_autotune.errors import AutotuneError, InputError, describe
from moe_autotune.families import triton_knobs
from moe_autotune.formats.documents import KINDS, read_document, with_folders_opened
from moe_autotune.formats.engine_config import (
    NAME,
    ConfigFile,
    layer_of,
    read_config_file,
    twins,
    why_another_kernels,
)
from moe_autotune.formats.model_config import Model
from moe_autotune.formats.shape_log import ShapeLog
from moe_autotune.formats.sizes import Sizes
from moe_autotune.formats.tactics import TacticCache
from moe_autotune.quantization import is_tunable
from moe_autotune.records import (
    Candidate,
    Config,
    ImportedConfig,
    ImportedTraffic,
    Knob,
    LayerShape,
    Record,
    StepCount,
)
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache

Counts = dict[Sizes, Counter[int]]
_MOST_RANKS = 1024
_UNGROUPED: dict[str, Knob] = {triton_knobs.GROUP_M: 1}
"""The group size for files that leave it out, as some of vLLM's for XPU do."""
_AMD_KNOBS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}


class _NoLayerError(InputError):
    """A sound log or tactic cache that has nothing for us."""


@dataclass(frozen=True)
class Imported:
    """The files that were imported, and those that were refused."""

    taken: list[str]
    refused: list[str]
    """Each entry of both lists is a line that names a file."""


def import_into(
    cache: Path, paths: Sequence[Path], model: Model | None, workload: str, *, skip_bad: bool
) -> Imported:
    """Without `skip_bad`, one bad file leaves the cache as it was."""
    changes, imported, now = Cache(), Imported([], []), 0.0
    # A server would set a damaged cache aside. Reading it first makes that an error here.
    known = {dataclasses.replace(each, at=0) for each in read_cache(cache).read(ImportedConfig)}
    without_layers: list[str] = []
    for path in with_folders_opened(paths, (ConfigFile, ShapeLog, TacticCache)):
        # A race tells imported files apart by their dates, so no two files get the same.
        now = max(time.time(), math.nextafter(now, math.inf))
        try:
            records, what = _records(path, model, workload, now)
        except _NoLayerError as error:
            # FlashInfer keeps the tactics of other ops in files beside those of the MoE layers.
            (imported.refused if path in paths else without_layers).append(describe(error))
        except AutotuneError as error:
            imported.refused.append(describe(error))
        else:
            # A new date on candidates that are already known would have them all raced again.
            if not all(dataclasses.replace(record, at=0) in known for record in records):
                changes.add(records)
            imported.taken.append(f"{path}: {what}")
    is_stopped = not imported.taken or (bool(imported.refused) and not skip_bad)
    imported.refused.extend(without_layers)
    if imported.refused and is_stopped:
        others = f" (and {len(imported.refused) - 1} more)" if len(imported.refused) > 1 else ""
        hint = "; nothing was imported, and --skip-bad takes the rest" if imported.taken else ""
        raise InputError(imported.refused[0] + others + hint)
    update_cache(cache, changes)
    return imported


def _records(
    path: Path, model: Model | None, workload: str, now: float
) -> tuple[Sequence[Record], str]:
    if refusal := why_another_kernels(path):
        raise refusal
    document = read_document(path)
    if isinstance(document, ConfigFile):
        configs = _as_candidates(path, document, now)
        return configs, f"candidates at {len(configs)} token counts {_for_layer(configs[0])}"
    if not isinstance(document, ShapeLog | TacticCache):
        hint = "`cache merge` takes it" if isinstance(document, Cache) else "`compare` takes it"
        raise InputError(f"{path} is {KINDS[type(document)]}, which cannot be imported; {hint}")
    layers, others = _counts(document)
    if not layers:
        raise _NoLayerError(f"{path} has no call of a MoE layer whose sizes can be told")
    if model:
        layers = _of_model(path, layers, model)
    what = "; ".join(f"{len(counts)} token counts for {sizes}" for sizes, counts in layers.items())
    records = [_as_traffic(workload, sizes, counts, now) for sizes, counts in layers.items()]
    return records, f"{what}; passed over {others} entries of other ops" if others else what


def _for_layer(config: ImportedConfig) -> str:
    """Says what the file's name was taken to mean, so that a name that was misread shows."""
    sizes = Sizes(config.local_experts, 0, config.sharded_intermediate)
    weights = config.quantization or "16-bit"
    unused = (
        "" if is_tunable(config.quantization) else "; no such weights are tuned, so none is raced"
    )
    return f"for {sizes}, {weights} weights, on {config.device or 'any device'}{unused}"


def _counts(document: ShapeLog | TacticCache) -> tuple[Counts, int]:
    """Returns the calls by layer sizes, and the number of entries that are of other ops."""
    if isinstance(document, ShapeLog):
        entries = [(call.decoded(), count) for call, count in document.counts.items()]
    else:
        # A tactic cache does not say how often a token count came, so each counts once.
        decoded = [tactic.decoded() for tactic in document.tactics]
        entries = [(each, 1) for each in decoded if not each]
        entries += [(each, 1) for each in dict.fromkeys(decoded) if each]
    layers: Counts = defaultdict(Counter)
    for call, count in entries:
        if call:
            layers[call[1]][call[0]] += count
    return layers, sum(not call for call, _ in entries)


def _of_model(path: Path, layers: Counts, model: Model) -> Counts:
    """Keep the sizes that fit this model in some layout, and fill in its hidden size and top-k."""
    fitting = dict[Sizes, Counter[int]]()
    for sizes, counts in layers.items():
        if shape := next((shape for shape in model.shapes if _fits(sizes, shape)), None):
            whole = sizes._replace(hidden_size=shape.hidden_size, topk=shape.topk)
            fitting.setdefault(whole, Counter()).update(counts)
    if not fitting:
        sizes = next(iter(layers))
        raise InputError(f"{path} is for {sizes}, and {model.name} has [{model.shape}]")
    return fitting


def _fits(sizes: Sizes, shape: LayerShape) -> bool:
    # If the ranks do not divide the experts, some hold one more than the others.
    shares = (
        shape.num_experts / ranks for ranks in range(1, min(shape.num_experts, _MOST_RANKS) + 1)
    )
    return (
        sizes.hidden_size in (0, shape.hidden_size)
        and sizes.topk in (0, shape.topk)
        and sizes.num_experts in (0, *map(math.ceil, shares))
        and shape.inter_size % (sizes.sharded_intermediate or 1) == 0
    )


def _as_traffic(workload: str, sizes: Sizes, calls: Counter[int], now: float) -> ImportedTraffic:
    # A log counts each layer's call, and we count steps.
    layers = math.gcd(*calls.values())
    counts = tuple(StepCount(t, t, calls[t] // layers) for t in sorted(calls))
    source = hashlib.sha256(repr((tuple(sizes), sorted(calls.items()))).encode()).hexdigest()[:16]
    return ImportedTraffic(workload, source, counts, now, *sizes)


def _as_candidates(path: Path, file: ConfigFile, now: float) -> list[ImportedConfig]:
    """Returns the file's entries, with the down GEMM's configs from a `_down` file beside it."""
    name = NAME.fullmatch(path.name)
    if name is None:
        raise InputError(
            f"{path}: only its name tells its layer; keep the engine's, E=...,N=...,device_name=..."
        )
    up_path, down_path = twins(path, name)
    if not up_path.exists():
        raise InputError(f"{path} is for the down GEMM alone, and needs {up_path.name} beside it")
    ups = read_config_file(up_path) if name["down"] else file
    downs = read_config_file(down_path) if down_path.exists() else ups
    entries = []
    for tokens, knobs in ups.configs.items():
        up = _as_launched(knobs, name["device"])
        if faults := triton_knobs.faults_of(up):
            raise InputError(
                f"{up_path}, at {tokens} tokens: not a config of the Triton kernel, "
                f"as {' and '.join(faults)}"
            )
        shared = {triton_knobs.BLOCK_M: up[triton_knobs.BLOCK_M]}
        down = _as_launched(downs.at(tokens) | shared, name["device"])
        candidate = Candidate(triton_knobs.NAME, up, down if triton_knobs.is_complete(down) else up)
        entries.append(ImportedConfig(*layer_of(name), tokens, candidate, now))
    return entries


def _as_launched(knobs: dict[str, Knob], device: str) -> Config:
    platform = "hip" if knobs.keys() & _AMD_KNOBS else platform_of(device)
    # Before Triton 3.2, 0 stages switched on AMD's pipelining, which 2 stages do now.
    if platform == "hip" and knobs.get(triton_knobs.STAGES) == 0:
        knobs = knobs | {triton_knobs.STAGES: 2}
    return triton_knobs.as_launched(_UNGROUPED | knobs, platform)
