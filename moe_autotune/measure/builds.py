"""What is known about a compiled kernel, and the notes that keep it from one start to the next.

A note lies in Triton's own cache folder, beside the kernel. With it, a start whose kernels are all
in that cache needs no compiler process, each of which takes seconds to begin.
"""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Build:
    """The outcome of compiling one variant of a kernel."""

    shared_bytes: int = 0
    stack_bytes: int = 0
    files: Sequence[str] = ()
    """The kernel's files in Triton's cache."""
    compiled: bool = False
    """This is False if the kernel was found in Triton's cache or came from another rank."""
    error: str = ""


def note_of(job: str, triton_cache: str) -> Path:
    return Path(triton_cache, "moe-autotune", hashlib.sha256(job.encode()).hexdigest())


def remember(note: Path, build: Build) -> None:
    with contextlib.suppress(OSError):
        note.parent.mkdir(exist_ok=True)
        note.write_text(json.dumps([build.shared_bytes, build.stack_bytes, build.files]))


def recall(note: Path) -> Build | None:
    """Returns None unless the note is whole and all of the kernel's files are still there."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        shared_bytes, stack_bytes, files = json.loads(note.read_bytes())
        if files and all(Path(file).is_file() for file in files):
            return Build(int(shared_bytes), int(stack_bytes), files)
    return None
