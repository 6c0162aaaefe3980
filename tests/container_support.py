"""Namespaces of a test's own, in which it runs commands as a container would."""

import contextlib
import json
import os
import signal
import subprocess

import pytest
from support import RVERIFY, wait_until, xml

PIDS = ("--pid", "--mount-proc")
_ENTERED_BY = {"--pid": "pid_for_children", "--mount-proc": "mnt", "--mount": "mnt", "--net": "net"}


class Container:
    """New namespaces, held open by a shell that has run `setup` in them. `flags` are those of unshare(1)."""

    def __init__(self, *flags, setup="true"):
        script = f"{setup}; echo ready; while :; do sleep 1; done"
        words = ["unshare", *flags, "--fork", "--kill-child", "sh", "-ec", script]
        self._holder = subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True)
        if not self._holder.stdout.readline():
            self.kill()
            pytest.skip(f"needs the right to `unshare {' '.join(flags)}`")
        self.enter = ["nsenter"]
        for flag in flags:
            self.enter.append(f"{flag.removesuffix('-proc')}=/proc/{self._holder.pid}/ns/{_ENTERED_BY[flag]}")

    def run(self, *words, status=0):
        done = subprocess.run([*self.enter, *map(str, words)], capture_output=True, text=True, timeout=60)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def kill(self):
        """End the namespaces. With --pid, that kills all that runs in them."""
        if self._holder.returncode is None:
            with self._holder:
                os.killpg(self._holder.pid, signal.SIGKILL)


class Side:
    """A box as seen from inside a container, or from the host if there is none."""

    def __init__(self, box, container=None):
        self.box = box
        self.container = container

    def do(self, command, *args, status=0):
        done = self._run(RVERIFY, command, "--state-dir", self.box.state, *args)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def detach(self, *flags, script="exec sleep 300"):
        """Queue a job, and return its id."""
        return self.do("run", "--detach", *flags, "--", "sh", "-c", script).stdout.strip()

    def start(self, *flags, script="exec sleep 300"):
        """Start a job, and return its id once its command runs."""
        job = self.detach(*flags, script=f"touch {self.box.folder}/up.$RVERIFY_JOB_ID; {script}")
        wait_until((self.box.folder / f"up.{job}").exists)
        return job

    def supervisor_of(self, job):
        """Return the pid that a job's `run` has on its own side."""
        head = self.box.state.joinpath(f"jobs/{job}.json").read_text().splitlines()[0]
        return json.loads(head)["supervisor"].split()[0]

    def signal(self, pid, name):
        """Send a signal. After KILL, wait until the process is gone."""
        self._run("sh", "-c", f"kill -{name} {pid}").check_returncode()
        if name == "KILL":
            wait_until(lambda: self._run("sh", "-c", f"kill -0 {pid}").returncode)

    def has_room(self):
        done = self.do("run", "--topology", xml("two-cpu"), "--no-wait", "--", "true", status=None)
        assert done.returncode in (0, 75), done.stderr
        return done.returncode == 0

    def _run(self, *words):
        enter = self.container.enter if self.container else []
        return subprocess.run([*enter, *map(str, words)], capture_output=True, text=True, timeout=60)


@contextlib.contextmanager
def containers():
    """Yield a function that makes a Container, and end all that it has made."""
    made = []

    def make(*flags, **options):
        made.append(Container(*flags, **options))
        return made[-1]

    try:
        yield make
    finally:
        for container in made:
            container.kill()
