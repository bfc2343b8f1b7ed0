"""The folder of a comparison's logs and runs. They may hold keys and answers, so it is private."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from moe_autotune.commands.ab.run import Run
from moe_autotune.errors import InputError
from moe_autotune.store.file import replace_file
from moe_autotune.store.lock import try_lock

_RUNS = "runs.json"
_LOGS = "[0-9]*-[AB]-*.log"
_MOST_NAMED = 5


class Folder:
    """One comparison's files."""

    def __init__(self, path: Path, subject: Mapping[str, str] | None) -> None:
        """`subject` says what is compared. If it is None, the comparison is never resumed."""
        self._path, self._subject = path, subject

    def begin(self, echo: Callable[[str], None]) -> list[Run]:
        """Returns the runs to go on from. The files of any other comparison are moved aside."""
        why = ""
        with contextlib.suppress(
            FileNotFoundError, ValueError, LookupError, TypeError, AttributeError
        ):
            saved = json.loads((self._path / _RUNS).read_bytes())
            if self._subject and not saved["is_finished"]:
                changed = sorted(
                    {name for name, _ in self._subject.items() ^ saved["subject"].items()}
                )
                if not changed:
                    # The two runs of a pair must be close in time, so a half pair is made again.
                    runs = [*map(Run.from_plain, saved["runs"][: len(saved["runs"]) // 2 * 2])]
                    echo(f"going on after {len(runs)} runs in {self._path / _RUNS}")
                    return runs
                why = f"not going on, because of a change in {', '.join(changed[:_MOST_NAMED])}; "
        if files := [*self._path.glob(_RUNS), *self._path.glob(_LOGS)]:
            names = (self._path / f"earlier-{number}" for number in itertools.count(1))
            aside = next(name for name in names if not os.path.lexists(name))
            aside.mkdir(mode=0o700)
            for file in files:
                file.rename(aside / file.name)
            echo(f"{why}the files of the last comparison are now in {aside}")
        self.save([], is_finished=False)
        return []

    def log_file(self, number: int, side: str) -> Path:
        return self._private(f"{number}-{side}-server.log")

    def save(self, runs: Sequence[Run], *, is_finished: bool) -> None:
        plain = {"subject": self._subject or {}, "is_finished": is_finished}
        data = json.dumps(plain | {"runs": [dataclasses.asdict(run) for run in runs]})
        replace_file(self._private(_RUNS), data.encode())

    def _private(self, name: str) -> Path:
        (file := self._path / name).touch(mode=0o600)
        return file


@contextlib.contextmanager
def opened(path: Path, subject: Mapping[str, str] | None) -> Iterator[Folder]:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if not try_lock(descriptor, fcntl.LOCK_EX):
            raise InputError(f"another comparison is running in {path}", fix="give another --out")
        yield Folder(path, subject)
    finally:
        os.close(descriptor)
