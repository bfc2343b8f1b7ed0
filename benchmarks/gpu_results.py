"""The folder in which `gpu.py` keeps its results, and the archive that takes it to another host."""

import contextlib
import json
import tarfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

Row = dict[str, Any]
"""The results at one token count."""
Report = dict[str, Any]
"""One shape's results, as its JSON file holds them. It has a row for each token count."""

_PROGRESS = "progress.json"
"""The file that counts the runs so far, and each step's attempts that did not end well."""
_MOST_DEATHS = 2
_AMPLE_S = 300
"""A step that is stopped after this long is taken to hang, and not merely to be out of time."""


class Stopped(BaseException):
    """Raised in the measuring process when the run must end."""


class OtherResultsError(Exception):
    """The results at hand are not those of this visit, so it must not add to them."""


@dataclass(frozen=True)
class Results:
    """A visit's files. Each shape has a report, a cache and a sweep, which bear its name."""

    folder: Path

    def path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{name}.{suffix}"

    def report(self, name: str) -> Report:
        """It is empty until the shape has been compared."""
        return _read(self.path(name, "json"))

    def save(self, name: str, report: Report) -> None:
        _write(self.path(name, "json"), report)

    @contextlib.contextmanager
    def attempt(self, step: str) -> Iterator[None]:
        """Count a death unless the block ends well, so that a bad step does not cost the rest."""
        began = time.monotonic()
        self._count(step, 1)
        try:
            yield
        except (Stopped, OtherResultsError):
            if time.monotonic() - began < _AMPLE_S:
                self._count(step, -1)
            raise
        self._count(step, -1)

    def has_given_up(self, step: str) -> bool:
        return bool(_read(self.folder / _PROGRESS).get(step, 0) >= _MOST_DEATHS)

    def count_run(self) -> None:
        self._count("runs", 1)

    def pack(self, archive: Path) -> None:
        """An earlier archive is replaced only once the new one is whole."""
        archive.parent.mkdir(parents=True, exist_ok=True)
        unfinished = archive.with_name(f"{archive.name}.tmp")
        paths = sorted(set(self.folder.rglob("*")) - {archive, unfinished})
        with tarfile.open(unfinished, "w:gz", compresslevel=6) as file:
            for path in paths:
                file.add(path, path.relative_to(self.folder.parent), recursive=False)
        unfinished.replace(archive)

    def resume_from(self, archive: Path) -> bool:
        """Take the archive's files if it has seen more runs than the folder. Returns whether so."""
        if not archive.exists():
            return False
        files = _files_in(archive)
        if Path(_PROGRESS) not in files:
            raise OtherResultsError(f"{archive} holds no results of this benchmark")
        packed_runs = json.loads(files[Path(_PROGRESS)])["runs"]
        if packed_runs <= _read(self.folder / _PROGRESS).get("runs", 0):
            return False
        # The count of runs goes last, so that a resumption which is cut short is made again.
        for name in sorted(files, key=Path(_PROGRESS).__eq__):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(files[name])
        return True

    def _count(self, key: str, change: int) -> None:
        counts = _read(self.folder / _PROGRESS)
        counts[key] = counts.get(key, 0) + change
        _write(self.folder / _PROGRESS, {key: count for key, count in counts.items() if count})


def _files_in(archive: Path) -> dict[Path, bytes]:
    """Returns the contents of the archive's plain files, by their paths below its top folder."""
    files = {}
    try:
        with tarfile.open(archive) as file:
            for member in file:
                parts = PurePosixPath(member.name).parts[1:]
                content = file.extractfile(member) if member.isfile() else None
                if content and parts and ".." not in parts:
                    files[Path(*parts)] = content.read()
    except (tarfile.TarError, OSError, EOFError) as error:
        raise OtherResultsError(f"{archive} cannot be read as an archive") from error
    return files


def _read(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    return content


def _write(path: Path, content: dict[str, Any]) -> None:
    path.with_suffix(".tmp").write_text(json.dumps(content, indent=1))
    path.with_suffix(".tmp").replace(path)
