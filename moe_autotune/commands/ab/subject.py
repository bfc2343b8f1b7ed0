"""What makes two comparisons the same, so that one may go on from the other's runs."""

import hashlib
import importlib.metadata
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from moe_autotune import __version__
from moe_autotune.offline.server_command import ServerCommand

_OF_THE_TERMINAL = re.compile(
    r"_|SHLVL|OLDPWD|COLUMNS|LINES|COLORTERM|LS_COLORS|DISPLAY|STY|WINDOW\w*|TERM\w*|TMUX\w*"
    r"|(SSH|XDG_SESSION|DBUS|VSCODE|GPG)_\w+"
)
"""These variables differ between two logins. Any other might change what a server does."""
_MOST_READ_BYTES = 1 << 20


def subject_of(server: ServerCommand, others: Mapping[str, object]) -> dict[str, str]:
    """Returns a digest of each thing that shapes the runs, by its name. Some hold secrets."""
    variables = {**os.environ, **server.variables}
    parts: dict[str, object] = {
        "the command": list(server.words),
        "the host": socket.gethostname(),
        "the versions": (importlib.metadata.version(server.engine.name), __version__),
        "the model's files": _files(sorted(Path(server.flags.model).glob("*"))),
        "a file that the command names": _files(
            [Path(part) for word in server.words for part in (word, word.partition("=")[2])]
        ),
        **{n: value for n, value in variables.items() if not _OF_THE_TERMINAL.fullmatch(n)},
        **others,
    }
    return {name: hashlib.sha256(ascii(part).encode()).hexdigest() for name, part in parts.items()}


def _files(paths: Sequence[Path]) -> list[object]:
    """Returns the contents of those paths that are files, or a large one's size and date."""
    # Unlike a path's own method, this is False for a word that is too long to be a name.
    stats = {path: path.stat() for path in paths if os.path.isfile(path)}  # noqa: PTH113
    return [
        path.read_bytes() if s.st_size <= _MOST_READ_BYTES else (s.st_size, s.st_mtime_ns)
        for path, s in stats.items()
    ]
