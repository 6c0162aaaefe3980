"""Give this process a mount namespace of its own, and say why the kernel refuses one.

Root needs nothing else. Any other user first enters a user namespace, which maps just its own uid and gid, each to
itself. Python has no `mount`, and no `unshare` before 3.12, so they are called through ctypes.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from rverify.base.errors import UnavailableError
from rverify.local.system.pid_namespace import read_file

# From linux/mount.h.
MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_REMOUNT = 0x20
MS_UNBINDABLE = 0x20000
MS_PRIVATE = 0x40000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
# From linux/sched.h, linux/prctl.h and linux/capability.h.
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_PR_CAPBSET_READ = 23
_PR_CAPBSET_DROP = 24
_CAPABILITY_VERSION_3 = 0x20080522
_MAX_CAPABILITIES = 64

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_char_p)
_libc.prctl.argtypes = (ctypes.c_int, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong)


class ConfinementError(UnavailableError):
    """A job cannot be confined. The message starts in lower case, and gives the cause and then the cure."""


class _Sysctl(NamedTuple):
    """A setting by which a machine forbids a user's namespaces."""

    name: str
    forbids: str  # the value that does
    cure: str


_SYSCTLS = (
    _Sysctl("user.max_user_namespaces", "0", "Have root run: sysctl user.max_user_namespaces=15000"),
    _Sysctl("user.max_mnt_namespaces", "0", "Have root run: sysctl user.max_mnt_namespaces=15000"),
    _Sysctl("kernel.unprivileged_userns_clone", "0", "Have root run: sysctl kernel.unprivileged_userns_clone=1"),
    _Sysctl(
        "kernel.apparmor_restrict_unprivileged_userns",
        "1",
        "Have root give rverify an AppArmor profile with the rule `userns`, or set that sysctl to 0",
    ),
)


@contextlib.contextmanager
def own_mount_namespace() -> Iterator[None]:
    """Move this process into a new mount namespace for good, and let it mount there during the block.

    The process must have only one thread. Afterwards it has no capability that it did not have before. An OSError,
    also one from the block, is raised as ConfinementError.
    """
    try:
        with contextlib.ExitStack() as stack:
            if _libc.unshare(_CLONE_NEWNS) != 0:
                stack.enter_context(_same_capabilities_afterwards())
                _enter_user_namespace()
            # Later mounts of the host, such as an automounted home, arrive here. None from here reaches the host.
            mount(None, "/", _MS_REC | _MS_SLAVE)
            yield
    except OSError as error:
        raise ConfinementError(_explain(error)) from None


def mount(source: str | None, target: str, flags: int, filesystem: str | None = None, options: str = "") -> None:
    """Call mount(2). Raise OSError if it fails."""
    names = [None if name is None else os.fsencode(name) for name in (source, target, filesystem)]
    if _libc.mount(*names, flags, options.encode() or None) != 0:
        raise _last_error(f"mount on {target}")


def bind(source: str, target: str) -> None:
    """Make a file or a folder appear at `target` too, with all that is mounted below it."""
    mount(source, target, _MS_BIND | _MS_REC)


def why_sysctls_forbid() -> str | None:
    """Return the sysctl that keeps users other than root from making the namespaces, and the cure, or else None."""
    for sysctl in _SYSCTLS:
        value = read_file(f"/proc/sys/{sysctl.name.replace('.', '/')}").decode().strip()
        if value == sysctl.forbids:
            return f"this machine forbids a user's namespaces, with {sysctl.name}={value}. {sysctl.cure}"
    return None


def _enter_user_namespace() -> None:
    """Enter a new user namespace and a new mount namespace, as the same user and group."""
    uid = os.geteuid()
    gid = os.getegid()
    if _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS) != 0:
        raise _last_error("unshare")
    # The kernel takes a gid_map only once setgroups(2) is denied. The groups that the process has still count.
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        path = f"/proc/self/{name}"
        try:
            with open(path, "wb", buffering=0) as file:
                file.write(text.encode())
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"writing {path}") from None


@contextlib.contextmanager
def _same_capabilities_afterwards() -> Iterator[None]:
    """Drop the capabilities that a user namespace gives to a process which enters it in the block."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, each in two halves
    if _libc.capget(header, sets) != 0:
        raise _last_error("capget")
    # Uid 0 regains the whole bounding set at exec, and so a container's root would get more than it had.
    out_of_bounds = [each for each in range(_MAX_CAPABILITIES) if _libc.prctl(_PR_CAPBSET_READ, each, 0, 0, 0) == 0]
    yield
    for capability in out_of_bounds:
        if _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) != 0:
            raise _last_error("prctl")
    if _libc.capset(header, sets) != 0:
        raise _last_error("capset")


def _last_error(step: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code), step)


def _explain(error: OSError) -> str:
    """Return the likeliest cause of a step's failure, and the cure."""
    failure = f"{error.filename}: {error.strerror}"
    if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOSPC, errno.EINVAL, errno.ENOSYS):
        return f"its private /dev cannot be made ({failure})"
    if cause := why_sysctls_forbid():
        return cause
    if error.errno == errno.ENOSPC:
        limits = "user.max_user_namespaces, user.max_mnt_namespaces or fs.mount-max"
        return f"a limit on namespaces or mounts is reached ({failure}). Have root raise {limits}"
    if b"\nSeccomp:\t2" in read_file("/proc/self/status"):
        cure = "In a container or a service, allow unshare(2) and mount(2)"
        return f"the namespaces are refused ({failure}), and this process is under a seccomp filter. {cure}"
    causes = "a chroot, a security module such as AppArmor or SELinux, or a kernel without user namespaces"
    return f"the namespaces are refused ({failure}). Look for {causes}"
