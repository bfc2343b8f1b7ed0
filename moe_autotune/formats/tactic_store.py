"""FlashInfer's managed store: a folder with a manifest, and a file for each tactic."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moe_autotune.errors import InputError
from moe_autotune.formats.tactics import Dialect, TacticCache, read_json
from moe_autotune.formats.text import read_object

_MANIFEST, _ENTRIES = "manifest.json", "entries"


def is_store(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file() and (folder / _ENTRIES).is_dir()


def is_entry(content: Mapping[str, Any]) -> bool:
    return {"key", "runner", "tactic"} <= content.keys()


def read_store(folder: Path) -> TacticCache:
    return _read(folder, sorted((folder / _ENTRIES).glob("[!.]*.json")))


def read_entry(path: Path) -> TacticCache:
    """Returns one entry, with its store's manifest if it still lies in the store."""
    return _read(path.absolute().parent.parent, [path])


def _read(folder: Path, entries: Iterable[Path]) -> TacticCache:
    """Returns the entries in the form of FlashInfer's single file, whose keys are the same."""
    metadata = read_object(folder / _MANIFEST) if is_store(folder) else {}
    tactics, content = [], dict[str, Any](_metadata=metadata)
    for path in entries:
        if not is_entry(entry := read_object(path)):
            raise InputError(f"{path} lacks the key, the runner or the tactic of a store's entry")
        one = {str(entry["key"]): [entry["runner"], entry["tactic"]]}
        tactics += read_json(path, "", one, Dialect.FLASHINFER).tactics
        content |= one
    tactics.sort(key=lambda tactic: (tactic.op, tactic.shapes))
    return TacticCache(Dialect.FLASHINFER, tactics, metadata, content)
