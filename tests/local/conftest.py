import contextlib
import os
import signal
import subprocess

import pytest
from support import RVERIFY, reported, rverify, wait_until, xml


class Box:
    """A state directory on a fixture topology, and the callers that a test leaves running in it."""

    def __init__(self, folder):
        self.folder, self.state = folder, folder / "state"
        self.callers = []

    def words(self, *args):
        return ["run", "--topology", xml("two-cpu"), "--state-dir", self.state, *args]

    def run(self, *args, **options):
        return rverify(*self.words(*args), **options)

    def mask(self, *flags, **options):
        return self.run(*flags, "--", "printenv", "CUDA_VISIBLE_DEVICES", **options).stdout.strip()

    def spawn(self, *args):
        self.callers.append(subprocess.Popen([RVERIFY, *map(str, self.words(*args))], start_new_session=True))
        return self.callers[-1]

    def hold(self, *flags, name="holder", command=("sleep", "300")):
        """Start a caller, and return it once the ledger knows it."""
        caller = self.spawn("--name", name, *flags, "--", *command)
        wait_until(lambda: (self.state / "ledger.json").exists() and self.job(name))
        return caller

    def ask(self, *args, **options):
        return reported(*args, "--state-dir", self.state, **options)

    def do(self, *args, **options):
        return rverify(*args, "--state-dir", self.state, **options)

    def job(self, name):
        return next((job for job in self.ask("status")["jobs"] if job["name"] == name), None)

    def kill(self, caller):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(caller.pid, signal.SIGKILL)
        caller.wait()


@pytest.fixture
def box(tmp_path):
    box = Box(tmp_path)
    yield box
    for caller in box.callers:
        if caller.returncode is None:
            box.kill(caller)
