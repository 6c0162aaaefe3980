"""The waiters for a state directory's lock name a holder that is stuck, and do not hold up one that is busy."""

import contextlib
import fcntl
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rverify.local.liveness.folder_locks import jobs_with_locks
from rverify.local.system.files import open_folder
from rverify.local.system.lock import LockBusyError, LockTimeouts, lock_folder
from rverify.local.system.lock_holder import find_holder

HOLDER = """
import fcntl, os
fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_EX)
print(flush=True)
input()
"""


@contextlib.contextmanager
def locked(folder):
    with open_folder(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def lookup(folder):
    with open_folder(folder) as descriptor:
        return find_holder(descriptor)


def before_each_lookup(monkeypatch, action):
    """Call `action` whenever /proc/locks is about to be read."""
    read_text = Path.read_text

    def reading(path, *args, **options):
        if path == Path("/proc/locks"):
            action()
        return read_text(path, *args, **options)

    monkeypatch.setattr(Path, "read_text", reading)


def test_a_waiter_neither_looks_up_a_holder_that_changes_the_folder_nor_gives_up(tmp_path, monkeypatch):
    lookups = []
    before_each_lookup(monkeypatch, lambda: lookups.append(time.monotonic()))
    changes = iter(range(1, 10**6))
    sleep = time.sleep

    def sleep_while_the_holder_works(seconds):
        os.utime(tmp_path, (0, next(changes)))
        sleep(seconds)

    monkeypatch.setattr(time, "sleep", sleep_while_the_holder_works)
    began = time.monotonic()
    with locked(tmp_path), pytest.raises(LockBusyError), lock_folder(tmp_path, LockTimeouts(0.1, 0.1, total=0.8)):
        pass
    assert time.monotonic() - began >= 0.8
    assert lookups == []


@pytest.mark.parametrize(("quiet_seconds", "holder"), [(0, "another process"), (7200, "process [0-9]+ ")])
def test_a_single_try_looks_up_the_holder_only_if_the_folder_is_quiet(tmp_path, quiet_seconds, holder):
    os.utime(tmp_path, (0, time.time() - quiet_seconds))
    one_try = LockTimeouts(stopped=3600, total=0)
    with locked(tmp_path), pytest.raises(LockBusyError, match=holder), lock_folder(tmp_path, one_try):
        pass


def test_waiters_take_turns_to_look_up_the_holder(tmp_path, monkeypatch):
    is_reading = threading.Event()
    may_finish = threading.Event()

    def read_slowly():
        assert not is_reading.is_set(), "two waiters read /proc/locks at once"
        is_reading.set()
        may_finish.wait(30)
        is_reading.clear()

    before_each_lookup(monkeypatch, read_slowly)
    with locked(tmp_path), ThreadPoolExecutor() as pool:
        first = pool.submit(lookup, tmp_path)
        try:
            assert is_reading.wait(30)
            assert lookup(tmp_path) is None
            assert jobs_with_locks(tmp_path) == {}  # the turn is not taken for a job's lock
        finally:
            may_finish.set()
        assert first.result() == os.getpid()
        assert lookup(tmp_path) == os.getpid()


def test_a_stuck_holder_is_named_on_one_line(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], cwd=tmp_path, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(LockBusyError) as raised, lock_folder(tmp_path, LockTimeouts(stopped=0.1, stuck=0.7)):
            pass
        holder.communicate(b"\n")
    (message,) = str(raised.value).splitlines()
    assert f"process {holder.pid} (" in message
    assert message.endswith("holds the lock and does not let go")
