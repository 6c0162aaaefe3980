"""Where a ledger lives, and whether that place can be trusted.

Whoever can write to a state directory decides what its callers export, and whoever can write to a folder above it
can swap it for another. Both are checked before anything in it is read.
"""

from __future__ import annotations

import grp
import os
import pwd
import re
import stat
import zlib
from collections.abc import Mapping
from pathlib import Path

from rverify.base.errors import InputError

STATE_DIR_VARIABLE = "RVERIFY_STATE_DIR"

_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


def default_state_dir(env: Mapping[str, str]) -> Path:
    """One directory for each user, or for each allocation inside a resource manager."""
    user = f"rverify-{os.geteuid()}"
    allocation = _allocation_name(env)
    # A box's drains must outlive a reboot; an allocation's ledger is litter once the job ends.
    return Path("/tmp", user, allocation) if allocation else Path("/var/tmp", user)


def _allocation_name(env: Mapping[str, str]) -> str | None:
    if env.get("FLUX_URI"):
        return f"flux-{zlib.crc32(os.fsencode(env['FLUX_URI'] + ' ' + env.get('FLUX_JOB_ID', ''))):08x}"
    if re.fullmatch(r"[0-9]{1,20}", env.get("SLURM_JOB_ID", "")):
        return f"slurm-{env['SLURM_JOB_ID']}"
    return None


def create_private(path: Path) -> None:
    """Make the directory and any missing parent, for this user only."""
    for folder in (*reversed(path.parents), path):
        if not os.path.lexists(folder):
            try:
                folder.mkdir(mode=0o700, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot make the state directory: {error.strerror}", str(folder)) from None


def trusted_owner(path: Path) -> int:
    """The user who owns the directory, once it is sure that nobody else but root can change it."""
    info = path.stat()
    if not stat.S_ISDIR(info.st_mode):
        raise InputError("a state directory was expected, and this is a file", str(path))
    require_protected(path, info.st_uid)
    # In a user namespace, root's files appear under the same stand-in id as / does.
    trusted = {0, os.stat("/").st_uid, os.geteuid(), info.st_uid}
    for step in {path, *path.parents, *path.resolve().parents}:
        above = step.lstat()
        if above.st_uid not in trusted:
            raise _refusal(path, f"{step} belongs to {user_name(above.st_uid)}", "Choose another --state-dir")
        if stat.S_ISDIR(above.st_mode) and _lets_others_rename(above):
            raise _refusal(path, f"others can write to {step}", f"Choose another --state-dir, or: chmod go-w {step}")
    return info.st_uid


def require_protected(path: Path, owner: int) -> None:
    info = path.stat()
    if info.st_uid != owner:
        raise _refusal(path, f"it belongs to {user_name(info.st_uid)}", "Remove it")
    if info.st_mode & _WRITABLE_BY_OTHERS:
        mode = stat.S_IMODE(info.st_mode)
        raise _refusal(path, f"it is writable by others (mode {mode:o})", f"Mend it with: chmod go-w {path}")


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _lets_others_rename(folder: os.stat_result) -> bool:
    if folder.st_mode & stat.S_ISVTX or not folder.st_mode & _WRITABLE_BY_OTHERS:
        return False
    return bool(folder.st_mode & stat.S_IWOTH) or not _is_private_group(folder.st_gid, folder.st_uid)


def _is_private_group(gid: int, uid: int) -> bool:
    """Many systems give each user a group of one, and make their folders writable by it."""
    try:
        group = grp.getgrgid(gid)
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {user_name(uid)}


def _refusal(path: Path, cause: str, cure: str) -> InputError:
    return InputError(f"refused, because others could tamper with the ledger: {cause}. {cure}", str(path))
