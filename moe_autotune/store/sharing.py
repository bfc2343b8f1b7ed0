"""Permissions, so that servers and commands that run as different users can share one cache."""

import contextlib
import os
import stat
from pathlib import Path
from typing import TextIO


def copy_permissions(old: os.stat_result, descriptor: int) -> None:
    _give(descriptor, old.st_uid, old.st_gid, old.st_mode & 0o777)


def share(descriptor: int, cache: Path) -> None:
    """Open the lock, the journal or one of its files to every user who may save to the cache.

    Those are the users whom the cache's own permissions name, and those who may write in its
    folder, since a save replaces the file. No permission is ever taken away.
    """
    ours, folder = os.fstat(descriptor), cache.parent.stat()
    is_folder = stat.S_ISDIR(ours.st_mode)
    # A file with a second name may be any file on the disk, which is not ours to give away.
    if not is_folder and ours.st_nlink > 1:
        return
    try:
        model = cache.stat()
        mode = model.st_mode & 0o666
    except FileNotFoundError:
        model, mode = ours, 0
    owner, group = ours.st_uid or model.st_uid, model.st_gid
    # In a sticky folder, such as /tmp, others may create files but may not replace the cache.
    if not folder.st_mode & stat.S_ISVTX:
        writers = folder.st_mode & 0o222
        mode |= writers | writers << 1
        owner = owner or folder.st_uid
        group = folder.st_gid if writers & stat.S_IWGRP else group
    if is_folder:
        mode |= (mode & 0o444) >> 2
    _give(descriptor, owner, group, stat.S_IMODE(ours.st_mode) | mode)


def make_folders(folder: Path) -> None:
    """Open each new folder to those who may write in the one above it, even if root makes it."""
    for missing in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
        missing.mkdir(exist_ok=True)
        share_folder(missing, missing)


def share_folder(folder: Path, cache: Path) -> None:
    # An operator may have made the folder a link, whose target keeps its permissions.
    if not folder.is_symlink():
        descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            share(descriptor, cache)
        finally:
            os.close(descriptor)


def create_shared(path: Path, cache: Path) -> TextIO:
    """Create a file, and its folder if need be, for all who may save to the cache."""
    make_folders(path.parent)
    share_folder(path.parent, cache)
    file = path.open("x")
    share(file.fileno(), cache)
    return file


def open_for_all(path: Path) -> TextIO:
    """Open a file that replicas of any user append to or lock. NFS locks only what is writable."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    file = os.fdopen(os.open(path, flags, 0o666), "a")
    with contextlib.suppress(PermissionError):
        os.fchmod(file.fileno(), 0o666)
    return file


def _give(descriptor: int, owner: int, group: int, mode: int) -> None:
    # Only root may give a file away, only a member may set its group, and some mounts refuse.
    for user in (owner, -1):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, user, group)
    with contextlib.suppress(PermissionError):
        os.fchmod(descriptor, mode)
