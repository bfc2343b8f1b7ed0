"""Writes the cache's tactics as a file that FlashInfer's tuner loads."""

from pathlib import Path

from moe_autotune.commands.selection import Selection
from moe_autotune.errors import AutotuneError
from moe_autotune.formats.documents import write_file
from moe_autotune.formats.tuned_tactics import as_file
from moe_autotune.records import TunedTactic


def export_tactics(selection: Selection, output: Path | None) -> list[str]:
    tactics = [
        t for t in selection.cache.read(TunedTactic) if selection.has(t.environment, t.shape)
    ]
    if not tactics:
        raise AutotuneError(
            f"{selection.path} has no FlashInfer tactics that match; a start or `tune` records "
            "them when the model runs on FlashInfer"
        )
    # A file describes one GPU and one set of libraries, and FlashInfer loads it only on those.
    places = {tactic.environment for tactic in tactics}
    if len({(each.engine, each.engine_version, each.device) for each in places}) > 1:
        names = sorted({f"{e.engine} {e.engine_version} on {e.device}" for e in places})
        raise AutotuneError(
            f"the tactics come from {' and '.join(names)}; "
            "choose one with --engine, --version or --device"
        )
    libraries = max(tactics, key=lambda tactic: tactic.at).libraries
    latest = [tactic for tactic in tactics if tactic.libraries == libraries]
    write_file(output, as_file(latest))
    notes = [f"wrote {len({tactic.op for tactic in latest})} tactics to {output}"] if output else []
    if older := len(tactics) - len(latest):
        notes.append(f"left out {older} tactics that were tuned earlier, with other libraries")
    return notes
