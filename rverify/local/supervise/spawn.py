"""Run a command as if it had been started directly: same descriptors, same signals, same exit status."""

from __future__ import annotations

import errno
import os
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from rverify.base.errors import RverifyError

FORWARDED_SIGNALS = frozenset(
    {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
)
KEYBOARD_SIGNALS = frozenset({signal.SIGINT, signal.SIGQUIT})

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SI_KERNEL = 0x80


class CommandError(RverifyError):
    """The command could not be started. `status` is what a shell exits with: 127 if it is absent, else 126."""

    def __init__(self, command: str, code: int) -> None:
        is_absent = code == errno.ENOENT
        super().__init__(f"{command}: {'command not found' if is_absent else os.strerror(code)}")
        self.status = 127 if is_absent else 126


class PreparationError(RverifyError):
    """The command was not started, because the step that was to go before it failed."""


class Exit(NamedTuple):
    """The way in which a command ended."""

    status: int  # 128 + N after signal N
    interrupted: bool = False  # by Ctrl-C, which should also stop a calling shell's loop


def find_command(name: str) -> str:
    """Return a program's path, or raise CommandError. Call it early, so that a typo fails before the job queues."""
    path = shutil.which(name)
    if path is None:
        is_not_executable = os.sep in name and os.path.exists(name)
        raise CommandError(name, errno.EACCES if is_not_executable else errno.ENOENT)
    return path


def run_forwarding_signals(argv: Sequence[str], env: Mapping[str, str]) -> Exit:
    """Run a command to its end. The signals that are forwarded stay blocked, so that the caller can clean up."""
    watched = FORWARDED_SIGNALS | {signal.SIGCHLD}
    pid = spawn(argv, env, block_signals(watched))
    saw_keyboard = False
    while True:
        # A GPU driver's thread may take SIGCHLD in our place, hence the time-out.
        received = signal.sigtimedwait(watched, 1)
        if received and is_from_keyboard(received):
            saw_keyboard = True
        elif received and received.si_signo != signal.SIGCHLD:
            os.kill(pid, received.si_signo)
        ended_pid, wait_status = os.waitpid(pid, os.WNOHANG)
        if ended_pid:
            return exit_of(wait_status, saw_keyboard)


def block_signals(signals: frozenset[signal.Signals]) -> list[int]:
    """Block signals in order to wait for them, and return the earlier mask, which commands are to inherit."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the kernel would discard exit statuses
    return [int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, signals)]


def is_from_keyboard(received: signal.struct_siginfo) -> bool:
    """Return whether the terminal sent a signal. It signals its whole process group, so a command has it already."""
    return received.si_code == _SI_KERNEL and received.si_signo in KEYBOARD_SIGNALS


def exit_of(wait_status: int, saw_keyboard: bool) -> Exit:
    """Return a status of waitpid(2) as a shell reports it. `saw_keyboard` says that the terminal sent a signal."""
    code = os.waitstatus_to_exitcode(wait_status)  # -N after signal N
    if code >= 0:
        return Exit(code)
    return Exit(128 - code, interrupted=saw_keyboard and code == -signal.SIGINT)


def spawn(
    argv: Sequence[str | bytes],
    env: Mapping[str, str],
    mask: Sequence[int],
    *,
    own_group: bool = False,
    log: int | None = None,
) -> int:
    """Start a command with this signal mask, perhaps in a process group of its own, and return its pid.

    Its output and its errors go to the descriptor `log`, if there is one.
    """
    name = os.fsdecode(argv[0])
    path = find_command(name)
    extras: dict[str, Any] = {"setpgroup": 0} if own_group else {}
    if log is not None:
        extras["file_actions"] = [(os.POSIX_SPAWN_DUP2, log, stream) for stream in (1, 2)]
    try:
        return os.posix_spawn(path, list(argv), env, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON, **extras)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line
            return spawn(["/bin/sh", path, *argv[1:]], env, mask, own_group=own_group, log=log)
        raise CommandError(name, error.errno or errno.EACCES) from None


def spawn_prepared(
    argv: Sequence[str | bytes],
    env: Mapping[str, str],
    mask: Sequence[int],
    prepare: Callable[[], None],
    *,
    own_group: bool = False,
    log: int | None = None,
) -> int:
    """Start a command as `spawn` does, in a fork that first calls `prepare`. Raise PreparationError if that fails.

    The fork reports through a pipe that exec closes: nothing, an errno of exec, or the message of another error.
    """
    name = os.fsdecode(argv[0])
    path = find_command(name)
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        try:
            pid = os.fork()
            if pid == 0:
                _become_command(path, argv, env, mask, prepare, own_group=own_group, log=log, report=writer)
        except OSError as error:
            raise CommandError(name, error.errno or errno.EAGAIN) from None
        finally:
            os.close(writer)
        failure = os.fsdecode(pipe.read())
    if not failure:
        return pid
    os.waitpid(pid, 0)
    raise CommandError(name, int(failure)) if failure.isdigit() else PreparationError(failure)


def _become_command(
    path: str,
    argv: Sequence[str | bytes],
    env: Mapping[str, str],
    mask: Sequence[int],
    prepare: Callable[[], None],
    *,
    own_group: bool,
    log: int | None,
    report: int,
) -> NoReturn:
    """In a fork, do what posix_spawn does, and call `prepare` before the exec. A failure is written to `report`."""
    try:
        if own_group:
            os.setpgid(0, 0)
        prepare()
        if log is not None:
            for stream in (1, 2):
                os.dup2(log, stream)
        # A signal that is pending must act as it would on the command, and not run a handler of this program.
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)) or number in _IGNORED_BY_PYTHON:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.write(report, b"%d" % _exec(path, argv, env))
    except Exception as error:
        os.write(report, os.fsencode(str(error) or repr(error)))
    finally:
        os._exit(1)


def _exec(path: str, argv: Sequence[str | bytes], env: Mapping[str, str]) -> int:
    """Replace this process with a command. Return the errno if that fails."""
    try:
        os.execve(path, list(argv), env)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line
            return _exec("/bin/sh", ["/bin/sh", path, *argv[1:]], env)
        return error.errno or errno.EACCES
