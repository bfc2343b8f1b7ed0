"""What a warmup knows of the server that it is for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

Progress = Callable[[str, float, int], None]
"""Is given a stage's name, how much of it is done, and its whole."""


def unwatched(stage: str, done: float, whole: int) -> None:
    """A `Progress` for a server, whose log tells enough."""


@dataclass(frozen=True)
class Server:
    model: str = ""
    capture_sizes: Sequence[int] = ()
    config_folders: Sequence[Path] = ()
    """The engine's own config files."""
    token_counts: Sequence[int] = ()
    """If given, race at these instead of planning."""
    inference_mode: bool = True
    """As the engine serves. What it allocates or compiles on first use must be of its own kind."""
    ahead: bool = False
    """If it is yet to start. Its limits are then not known, and the search never settles."""
    progress: Progress = unwatched
