"""`default_sessions` and `session_memory` on a real Flux, and what `flux update` does with a job's GPU options."""

import json

import pytest
from flux_support import child_of
from support import RVERIFY, limits, write

from rverify import UnavailableError


def whole_gpus(flux, job):
    (group,) = flux.r(job)["execution"]["R_lite"]
    return group["children"].get("gpu")


def test_jobs_share_by_default_and_an_instance_shares_its_own_gpus_out(start):
    flux = start("two-socket", policy=limits(1, 2, 2, 2, default_sessions=1))

    tasks = flux.task_variables("-n7", "-g1")
    assert sorted(task["CUDA_VISIBLE_DEVICES"] for task in tasks) == list("0112233")

    # GPU 0 is not shared, so a job has it as under Flux alone.
    wide = flux.start("-g4")
    assert whole_gpus(flux, wide) == "0"
    assert flux.sessions() == [1, 1, 1, 1]
    whole = flux.submit("-g2", "--gpu-exclusive")
    flux.reason(whole, "gpus-busy")
    flux.end(wide)
    assert flux.started(whole)[0][1] == [0, 1]
    assert whole_gpus(flux, whole) == "0-1"
    with pytest.raises(UnavailableError, match="--gpu-exclusive takes whole GPUs; give it or --gpu-sessions"):
        flux.submit("-g1", "--gpu-exclusive", "--gpu-sessions=1")

    child = child_of(flux, "-n1", "-c4", "-g2")
    child.start("--cc=1-4", "-g1")
    assert child.sessions() == [2, 2]


def test_gpu_shared_takes_one_session_where_the_policy_has_no_default(start):
    flux = start("two-socket", policy=limits(1, 2, 2, 2))
    first = flux.start("-g4", "--gpu-shared")
    flux.start("-g3", "--gpu-shared")
    assert (flux.sessions(), whole_gpus(flux, first)) == ([1, 2, 2, 2], "0")

    flux.flux("module", "reload", "sched-rverify")
    flux.rverify("set", "--max-sessions", 3)
    assert "ok: 0 errors" in flux.flux("run", "-g4", "--gpu-shared", RVERIFY, "check")
    flux.end(first)
    flux.rverify("set", "--max-sessions", 1)
    assert "0 errors, 0 warnings" in flux.flux("run", "-g1", "--gpu-shared", RVERIFY, "check")


def test_sessions_of_memory_follow_the_policy_and_survive_a_reload(start, tmp_path):
    def policy(**settings):
        return {"nodes": [{"gpus": [{"ids": "1-3", "enabled": False}, {"memory": "16G", **settings}]}]}

    def wants(job):
        (status,) = (each for each in flux.ask("status")["jobs"] if each["id"] == job)
        return status["wants"]

    path = write(tmp_path / "policy.yaml", policy())
    flux = start("two-socket", nodes=1, options=[f"--conf=rverify.policy-file={path}"])
    first = flux.start("-g1", "--gpu-memory=6G")
    second, third, fourth = flux.submit("--cc=1-3", "-g1", "--gpu-memory=6G")
    assert "set session_memory" in flux.reason(second, "gpus-busy")
    assert "set session_memory" in flux.rverify("why", second).stdout

    write(path, policy(session_memory="1G"))
    flux.wait_until(lambda: wants(second).startswith("6 sessions"), "the new policy")
    assert flux.field(second, "state") == "SCHED"  # the first job still has its whole GPU
    flux.end(first)
    flux.started(third)
    assert flux.sessions()[0] == 12

    write(path, policy(session_memory="512M"))
    flux.flux("module", "reload", "sched-rverify")
    assert "GPU 0 has 4G of 16G free" in flux.reason(fourth, "gpu-memory")
    assert [wants(job).partition(" with")[0] for job in (second, fourth)] == ["6 sessions", "12 sessions"]

    # Flux refuses to change a GPU option, by any spelling. What it does change leaves the share alone.
    jobspec = flux.flux("job", "info", fourth, "jobspec")
    for update in ("rverify.memory=1G", "rverify.sessions=1", 'rverify={"memory":"1G"}', "gpu-memory=1G"):
        with pytest.raises(UnavailableError, match=f"update of attributes.system.{update.partition('=')[0]} not supp"):
            flux.flux("update", fourth, "duration=1h", update)
    assert json.loads(flux.flux("job", "info", fourth, "jobspec")) == json.loads(jobspec)
    flux.flux("update", "--wait", fourth, "duration=1h")
    flux.end(second)
    flux.started(fourth)
    assert flux.sessions()[0] == 18
