"""Which policy confines a job, and how a job that cannot be confined is refused."""

import json

import pytest
from confinement_support import (
    AS_A_USER,
    CONFINING,
    REPORTER,
    gpu_files,
    hold,
)
from driver_support import build_stand_in
from support import limits, write, xml

from rverify import Card, Machine, synthesize

stress = pytest.mark.stress


def states(host):
    return [job["state"] for job in host.ask("jobs", "--all")["jobs"]]


# Which policy decides


@stress
def test_a_callers_policy_can_only_switch_it_on(nvidia):
    off = write(nvidia.folder / "off.yaml", {"enforce": {"devices": False}})
    assert gpu_files(nvidia.report("--policy", off, "--gpus", 1)) == ["nvidia6"]
    on = write(nvidia.folder / "on.yaml", CONFINING)
    assert gpu_files(nvidia.report("--policy", on, "--gpus", 1, "--state-dir", nvidia.folder / "new")) == ["nvidia6"]
    nvidia.rverify("init")
    assert len(gpu_files(nvidia.report())) == 3
    assert gpu_files(nvidia.report("--policy", on, "--gpus", 1)) == ["nvidia6"]


@stress
@pytest.mark.parametrize("is_confined", [True, False])
def test_the_policy_at_the_start_decides(nvidia, is_confined):
    nvidia.init(enforce={"devices": not is_confined})
    with hold(nvidia, "--gpus", 1):
        job = nvidia.rverify("run", "--detach", "--gpus", 1, "--", *REPORTER).stdout.strip()
        nvidia.init(enforce={"devices": is_confined})
    nvidia.rverify("wait", job)
    report = json.loads(nvidia.rverify("logs", job).stdout)
    expected = (1, "0") if is_confined else (3, "1")
    assert (len(gpu_files(report)), report["env"]["CUDA_VISIBLE_DEVICES"]) == expected


# Jobs that cannot be confined

# The limit is that of a user namespace of the test's own, in which the caller then has no capability.
_FORBID = 'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-all "$@"'
WITHOUT_USER_NAMESPACES = ("unshare", "--map-root-user", "sh", "-ec", _FORBID, "-")


def test_where_a_sysctl_forbids_namespaces(nvidia):
    nvidia.prefix = WITHOUT_USER_NAMESPACES
    cure = "user.max_user_namespaces=0. Have root run: sysctl user.max_user_namespaces="
    assert cure in nvidia.init().stderr
    for words in (["--", "echo", "ran"], ["--each", "-"]):
        done = nvidia.rverify("run", *words, input="echo ran\n", status=2)
        assert (done.stdout, cure in done.stderr) == ("", True)
    assert states(nvidia) == []


@stress
def test_under_a_seccomp_filter(nvidia, tmp_path):
    build_stand_in("local/refuse_unshare.c", tmp_path / "refuse.so")
    with hold(nvidia, "--gpus", 0):
        nvidia.prefix = (*AS_A_USER, "env", f"LD_PRELOAD={tmp_path}/refuse.so")
        for flags in (["--gpus", 0], ["--gpus", 1], ["--detach"]):  # one would wait, and one starts at once
            done = nvidia.rverify("run", *flags, "--", "echo", "ran", status=2)
            assert (done.stdout, "under a seccomp filter" in done.stderr) == ("", True)
        assert states(nvidia) == ["running", "failed", "failed"]
        assert [len(gpu["jobs"]) for gpu in nvidia.ask("status")["gpus"]] == [1, 0, 0]


def test_a_gpu_whose_files_are_not_known(host):
    assert "no driver names the device files of GPU 0" in host.init("--topology", xml("two-cpu")).stderr
    done = host.rverify("run", "--", "echo", "ran", status=2)
    assert (done.stdout, "no driver names the device files of GPU 0" in done.stderr) == ("", True)
    assert "GPU 0" not in host.init(nodes=[{"gpus": [{"ids": 0, "enabled": False}]}]).stderr


@stress
def test_a_dump_of_another_machine_and_a_policy_that_comes_during_the_wait(host, tmp_path):
    dump = write(tmp_path / "dump.xml", synthesize(Machine(1, 2, cards=[Card(0, "nvidia", "A100", mig=["1g.5gb"])])))
    host.add_devices("nvidia0")
    host.rverify("init", write(tmp_path / "free.yaml", limits(1)), "--topology", dump)
    with hold(host):
        job = host.rverify("run", "--detach", "--", "echo", "ran").stdout.strip()
        host.init()
    host.rverify("wait", job, status=2)
    log = host.rverify("logs", job).stdout
    assert f"job {job} does not start" in log
    assert "this machine has no /dev/nvidia-caps/nvidia-cap12 for GPU 0" in log
    assert "ran" not in log.split()
    assert host.ask("status")["jobs"] == []
