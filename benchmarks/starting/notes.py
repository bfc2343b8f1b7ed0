"""What an engine's processes observe during a start, gathered in one file of JSON lines."""

import json
import os
import time
from pathlib import Path
from typing import Any

VARIABLE = "START_NOTES"
"""Names the file."""

Note = dict[str, Any]


def write(kind: str, **facts: object) -> None:
    line = json.dumps({"kind": kind, "at": time.time(), "process": os.getpid(), **facts})
    with Path(os.environ[VARIABLE]).open("a") as file:
        file.write(line + "\n")


class Notes:
    def __init__(self, path: Path) -> None:
        self._all: list[Note] = [json.loads(line) for line in path.read_text().splitlines()]

    def of(self, kind: str) -> list[Note]:
        return [note for note in self._all if note["kind"] == kind]

    def while_serving(self, kind: str) -> list[Note]:
        (started,) = self.of("started")
        return [note for note in self.of(kind) if note["at"] > started["at"]]
