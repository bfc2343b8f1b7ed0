"""What a start knows about the server that it tunes for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.records import DEFAULT_BACKEND

Progress = Callable[[str, float, int], None]
"""A callback that gets a stage's name, the amount done, and the total amount."""
Option = Callable[[str], Any]
"""A function that returns one of an engine's options by its name in Python, or None if unset."""


def unwatched(stage: str, done: float, whole: int) -> None:
    """Ignore progress. A server uses this, because its log tells enough."""


@dataclass(frozen=True)
class Deployment:
    """What a server's options mean for the advice on its backend."""

    backend: str = DEFAULT_BACKEND
    """The value of the engine's backend flag."""
    largest_batch: int = 0
    requests: int = 0
    """The most requests that it decodes at once. This and `largest_batch` are 0 if not known."""
    has_draft: bool = False
    """Whether it has a draft model without a backend of its own."""
    why_fixed: str = ""
    """Why no other backend may be advised, whatever a race finds."""


@dataclass(frozen=True)
class Server:
    """The model, graph sizes and options of the server that a start tunes for."""

    model: str = ""
    capture_sizes: Sequence[int] = ()
    config_folders: Sequence[Path] = ()
    """The folders of the engine's own config files."""
    token_counts: Sequence[int] = ()
    """If any are given, these token counts are raced in place of the planned buckets."""
    inference_mode: bool = True
    """Whether the engine serves in `torch.inference_mode`.

    A start uses the same mode, so that what the engine allocates or compiles on first use is fit
    for serving.
    """
    ahead: bool = False
    """Whether this is `tune`, running ahead of the server.

    The server's limits are then not known, and the run does not count towards settling.
    """
    progress: Progress = unwatched
    deployment: Deployment = Deployment()
