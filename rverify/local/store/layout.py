"""Say where each file of a state directory lies, and make its folders.

A private directory holds everything itself. A group's directory belongs to its admin, as do rules.json and node.json.
Members write only in three folders below it:

    queue/       ledger.json, health.json, use.json and the events. Any member can replace any file
    leases/      the jobs' pipes. Sticky, so each stays its user's
    users/UID/   one user's *home*: the records, logs and history of that user's jobs
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError
from rverify.local.store.permissions import WRITABLE_BY_OTHERS, tampering_error
from rverify.local.system.files import list_folder

_GROUP_FOLDER_BITS = stat.S_ISGID | stat.S_IWGRP


class Layout(NamedTuple):
    """The folders of one state directory. `group` is None for a private one."""

    path: Path
    owner: int
    group: int | None = None

    @classmethod
    def detect(cls, path: Path, owner: int) -> Layout:
        """Return the layout that is on disk. A setgid, group-writable queue/ or users/ marks a group's directory."""
        for name in ("queue", "users"):
            with contextlib.suppress(OSError):
                info = os.lstat(f"{path}/{name}")  # each transaction asks, and joining a Path is slow
                if info.st_mode & _GROUP_FOLDER_BITS == _GROUP_FOLDER_BITS:
                    return cls(path, owner, info.st_gid)
        return cls(path, owner)

    @property
    def is_shared(self) -> bool:
        """Return whether this is a group's directory."""
        return self.group is not None

    @property
    def is_mine(self) -> bool:
        """Return whether the caller is the directory's owner, who is a group's admin."""
        return self.owner == os.geteuid()

    @property
    def queue(self) -> Path:
        """Return the folder of ledger.json, which is the one that is locked. In a group, nothing in it is trusted."""
        return self.path / "queue" if self.is_shared else self.path

    @property
    def pipes(self) -> Path:
        """Return the folder of the jobs' pipes."""
        return self.path / "leases"

    @property
    def users(self) -> Path:
        """Return the folder of the members' homes, which only a group's directory has."""
        return self.path / "users"

    def home(self, uid: int) -> Path:
        """Return the folder that only this user writes."""
        return self.users / str(uid) if self.is_shared else self.path

    def has_home(self, uid: int) -> bool:
        """Return whether a user has a home. A folder that another member has made under that name does not count."""
        if not self.is_shared:
            return uid == self.owner
        try:
            info = self.home(uid).lstat()
        except OSError:
            return False
        return stat.S_ISDIR(info.st_mode) and info.st_uid == uid and not info.st_mode & WRITABLE_BY_OTHERS

    def users_with_homes(self) -> list[int]:
        """Return the uid of each user who can have jobs on record here."""
        if not self.is_shared:
            return [self.owner]
        uids = (int(name) for name in list_folder(self.users) if re.fullmatch("[0-9]{1,10}", name))
        return [uid for uid in uids if self.has_home(uid)]

    def make_own_folder(self, name: str) -> Path:
        """Return a folder in the caller's home. Both are made if they are missing."""
        uid = os.geteuid()
        home = self.home(uid)
        if self.is_shared:
            _make_folder(home, 0o755)
            if not self.has_home(uid):
                raise tampering_error(home, f"it is not {name_of_uid(uid)}'s alone", "Have the admin remove it")
        _make_folder(home / name, 0o755)
        return home / name

    def make_folders(self) -> None:
        """Make the folders that are missing, and open them to the group if there is one. Only the owner can."""
        if self.group is None:
            _make_folder(self.pipes, 0o700)
            return
        modes = {self.path: 0o2750, self.pipes: 0o3770, self.queue: 0o2770, self.users: 0o3770}
        for folder, mode in modes.items():
            _make_folder(folder, 0o700)
            os.chown(folder, -1, self.group)
            folder.chmod(mode)
        self.make_own_folder("jobs")


def create_private(path: Path) -> None:
    """Make a directory and any missing parent, for this user only."""
    for folder in (*reversed(path.parents), path):
        if not os.path.lexists(folder):
            try:
                folder.mkdir(mode=0o700, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot make the state directory: {error.strerror}", str(folder)) from None


def create_for_a_group(path: Path) -> None:
    """Make a directory whose missing parents anyone can enter. It is itself private until `make_folders` opens it."""
    try:
        for folder in reversed(path.parents):
            _make_folder(folder, 0o755)
    except OSError as error:
        raise InputError(f"cannot make the state directory: {error.strerror}", error.filename) from None
    create_private(path)


def _make_folder(folder: Path, mode: int) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode)
        if mode & ~folder.stat().st_mode:  # the umask took some bits away
            folder.chmod(mode)
