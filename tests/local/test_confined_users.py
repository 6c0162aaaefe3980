"""Confined jobs of real Unix users, who see one another as `nobody` from within."""

import json
import os
import shlex
import subprocess

import pytest
from confinement_support import CONFINING, REPORT, Host
from support import write
from watchdog import TAG_VARIABLE

from rverify import Card, Machine, synthesize

RENDER_GROUP = 61200


class ConfinedLab:
    """A group's state directory under `enforce.devices`, on a host whose three whole GPUs only a group may open."""

    def __init__(self, lab):
        self.lab = lab
        self.host = Host(lab.folder)
        self.host.add_devices("nvidia0", "nvidia1", "nvidia2", mode=0o660, group=RENDER_GROUP)
        self.rverify = f"{lab.python.path} -m rverify"
        self.reporter = shlex.join([lab.python.path, "-c", REPORT])
        # Only the dump of a machine with MIG has device files.
        cards = [*[Card(0, "nvidia", "A100")] * 3, Card(0, "nvidia", "A100", mig=["1g.5gb"])]
        dump = write(lab.folder / "dump.xml", synthesize(Machine(1, 2, cards=cards)))
        write(lab.policy, {**CONFINING, "nodes": [{"gpus": [{"ids": 3, "enabled": False}]}]}).chmod(0o644)
        self.shell(lab.admin, f"{self.rverify} init {lab.policy} --topology {dump} --group {lab.group}")

    def start(self, uid, script):
        lab = self.lab
        env = {"PATH": "/usr/bin:/bin", "RVERIFY_STATE_DIR": str(lab.state), TAG_VARIABLE: os.environ[TAG_VARIABLE]}
        as_user = ["setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={lab.group},{RENDER_GROUP}"]
        words = [*self.host.enter, *as_user, "sh", "-ec", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        lab.callers.append(subprocess.Popen(words, env=env | lab.python.env, start_new_session=True, **pipes))
        return lab.callers[-1]

    def shell(self, uid, script):
        caller = self.start(uid, script)
        said, _ = caller.communicate(timeout=120)
        assert caller.returncode == 0, said
        return said

    def in_job(self, flags, script):
        """Return the line that runs a script as a job."""
        return f"exec {self.rverify} run {flags} -- sh -ec {shlex.quote(script)}"

    def hold(self, uid, script):
        """Start a script, and return once it has printed a line."""
        caller = self.start(uid, script)
        assert caller.stdout.readline()
        return caller


@pytest.fixture
def confined(lab):
    confined = ConfinedLab(lab)
    yield confined
    confined.host.kill()


def test_a_member_keeps_their_ids_and_groups_and_gains_nothing(confined, lab):
    script = f"""
        id -u; id -g; grep -E '^Cap(Prm|Eff|Amb)' /proc/self/status | grep -cv '0000000000000000$' || true
        umount -l /dev 2>/dev/null || true; test ! -e /proc/$PPID/root/dev/nvidia0
        {lab.python.path} -c 'import os; os.openpty()'; {confined.rverify} check >/dev/null; {confined.reporter}
    """
    *ids_and_capabilities, report = confined.shell(lab.user1, confined.in_job("--gpus 1", script)).splitlines()
    assert ids_and_capabilities == [str(lab.user1), str(lab.user1), "0"]
    assert json.loads(report)["opens"] == ["nvidia1"]


@pytest.mark.stress
def test_a_members_child_takes_the_gpu_that_others_leave(confined, lab):
    confined.hold(lab.user1, confined.in_job("--gpus 0", "echo up; exec cat"))
    confined.hold(lab.admin, confined.in_job("--gpus 2", "echo up; exec cat"))
    child = f"{confined.rverify} run -- {confined.reporter}"
    assert json.loads(confined.shell(lab.user2, confined.in_job("-g 0", child)))["opens"] == ["nvidia1"]
    jobs = json.loads(confined.shell(lab.admin, f"{confined.rverify} status --json"))["jobs"]
    assert [job["user"] for job in jobs] == [lab.user1, lab.admin]
