"""Permissions, so that servers and commands that run as different users can share one cache."""

import contextlib
import os
import stat
from pathlib import Path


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


def _give(descriptor: int, owner: int, group: int, mode: int) -> None:
    # Only root may give a file away, only a member may set its group, and some mounts refuse.
    for user in (owner, -1):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, user, group)
    with contextlib.suppress(PermissionError):
        os.fchmod(descriptor, mode)
