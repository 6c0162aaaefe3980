"""Pipelines and an operator's control, in a real Flux."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import ROOT, RVERIFY, limits

SHARE = ("-n1", "-g1", "--gpu-sessions=1")
WHOLE_NODE = ("-n1", "-g4")
STAGES = {"pc1": {}, "pc2": {"priority": 1}, "commit": {}}


def queue(flux):
    return [job["type"] for job in flux.ask("status")["jobs"] if job["state"] != "running"]


def test_queue_orders(start):
    flux = start("two-socket", nodes=1, policy={"job_types": STAGES})
    flux.rverify("pause")
    jobs = [flux.submit(*WHOLE_NODE, f"--gpu-job-type={stage}") for stage in ("commit", "pc1", "pc1", "pc2")]
    flux.reason(jobs[-1], "paused")
    assert queue(flux) == ["pc2", "commit", "pc1", "pc1"]
    flux.rverify("set", "--order", "backlog")
    assert queue(flux) == ["pc1", "pc2", "commit", "pc1"]
    flux.rverify("set", "--order", "latest-stage")
    assert queue(flux) == ["commit", "pc2", "pc1", "pc1"]
    flux.rverify("resume")
    flux.started(jobs[0])


def test_weights_groups_affinity_types_and_counted_resources(start):
    rules = [
        {"resources": {"scratch": "1T"}},
        {"hosts": "node0", "weight": 9, "job_types": ["pc2"]},
        {"hosts": "node[2-3]", "group": "rack", "weight": 1},
    ]
    flux = start("two-socket", nodes=4, policy={"nodes": rules, "job_types": {**STAGES, "pc1": {"max_per_node": 1}}})
    first = flux.start("-n1", "-g1", "--gpu-job-type=pc1", "--gpu-affinity-key=sector")
    assert flux.where(first)[0][0] == "node2"
    assert flux.where(flux.start("-n1", "--gpu-job-type=pc1"))[0][0] == "node3"
    second = ("-n1", "--gpu-job-type=pc2", "--gpu-affinity-key=sector", "--gpu-needs=scratch=600G")
    after = flux.submit(*second, f"--dependency=afterany:{first}")
    assert "waits for" in flux.ask("why", after)["reason"]["message"]
    flux.end(first)
    assert flux.started(after)[0][0] == "node2"
    assert flux.where(flux.start(*second))[0][0] == "node3"
    assert "424G of 1T scratch" in flux.reason(flux.submit(*second, "--gpu-affinity-required"), "resources")
    assert flux.where(flux.start(*second))[0][0] == "node0"


def test_drain_why_status_and_set(start):
    flux = start("two-socket", nodes=2, policy=limits(1))
    running = flux.start("-N2", "-n2", "-g3", "-t", "1h")
    assert "which should take" in flux.rverify("drain", "node0", "--gpus", "0,3", "--reason", "ECC").stdout
    flux.rverify("drain", "node1")
    waiting = flux.submit(*SHARE)
    flux.reason(waiting, "drained")
    why = flux.ask("why", waiting)
    assert [(row["hosts"], row["code"]) for row in why["classes"]] == [("node0", "drained"), ("node1", "drained")]
    assert why["estimated_start"] == pytest.approx(flux.r(running)["execution"]["expiration"])
    assert "draining: ECC" in flux.rverify("status").stdout
    assert 'rverify_gpu_up{gpu="3",host="node0",rank="0"} 0' in flux.rverify("status", "--prometheus").stdout
    assert running in "".join(ElementTree.fromstring(flux.rverify("status", "node1", "--svg").stdout).itertext())
    with subprocess.Popen(
        [RVERIFY, "drain", "node1", "--wait"], env=flux.instance.env, stderr=subprocess.PIPE
    ) as drain:
        drain.stderr.readline()
        flux.end(running)
        assert drain.wait(30) == 0
    assert flux.started(waiting) == [("node0", [1])]
    flux.rverify("set", "node0", "--gpus", 1, "--max-sessions", 3, "--mode", "pack")
    assert flux.where(flux.start(*SHARE)) == [("node0", [1])]


def test_status_is_short_at_10000_nodes(start):
    flux = start("two-socket", nodes=10_000)
    flux.start("--cc=1-30", "-n1", "-g3")
    text = flux.rverify("status").stdout
    assert "node[30-9999]  9,970  idle" in text
    assert len(text.split("\n")) < 40


def test_hold_pin_move_and_an_outside_scheduler(start):
    flux = start("two-socket", nodes=2)
    flux.rverify("set", "--scheduling", "semi-automatic")
    one, two = flux.submit(*SHARE), flux.submit(*SHARE)
    flux.reason(two, "semi-automatic")
    flux.rverify("hold", two)
    flux.reason(two, "held")
    flux.rverify("pin", one, "node1", "--gpus", 2)
    assert flux.started(one) == [("node1", [2])]
    assert "refused (session-limit)" in flux.rverify("pin", two, "node1", "--gpus", 2, check=False).stderr
    flux.rverify("release", two)
    assert flux.started(two) == [("node1", [3])]  # which is linked to GPU 2, so the other pairs stay whole

    assert "refused" in flux.rverify("pin", one, "node1", "--gpus", 3, "--move", check=False).stderr
    assert flux.field(one, "state") == "RUN"
    copy = flux.ask("pin", one, "node0", "--gpus", 3, "--move")["job"]
    assert flux.started(copy) == [("node0", [3])]
    flux.flux("job", "wait-event", "-t", 30, one, "clean")

    flux.end(two, copy)
    with subprocess.Popen([sys.executable, ROOT / "examples/round_robin.py"], env=flux.instance.env) as outside:
        try:
            flux.wait_until(lambda: flux.ask("status")["queue"]["scheduling"] == "manual")
            jobs = [flux.start(*SHARE) for _ in range(2)]
            flux.flux("module", "reload", "sched-rverify")
            jobs.append(flux.start(*SHARE))
        finally:
            outside.terminate()
    assert [flux.where(job)[0][1] for job in jobs] == [[0], [1], [2]]
    events = [json.loads(line)["event"] for line in flux.rverify("events").stdout.splitlines()]
    assert events == ["submit", "pin", "start"]


@pytest.mark.parametrize("ending", ["shutdown", "kill"])
def test_controls_survive_a_reload_and_a_restart(start, tmp_path, ending):
    def instance():
        return start("two-socket", nodes=2, options=[f"-Sstatedir={tmp_path}"], env={"FLUX_DISABLE_JOB_CLEANUP": "1"})

    def controls(flux):
        flux.wait_until(lambda: flux.ask("status")["jobs"])
        status = flux.ask("status")
        return status["gpus"], status["nodes"], status["queue"], [(job["id"], job["pin"]) for job in status["jobs"]]

    flux = instance()
    flux.rverify("pause")
    job = flux.submit(*SHARE)
    flux.reason(job, "paused")
    flux.rverify("drain", "node0", "--gpus", 1, "--reason", "fan")
    flux.rverify("set", "node1", "--weight", 3, "--max-sessions", 5)
    flux.rverify("pin", job, "node1", "--gpus", 3)
    before = controls(flux)
    flux.flux("module", "reload", "sched-rverify")
    assert controls(flux) == before
    if ending == "kill":
        flux.run("kill", "-9", flux.flux("getattr", "broker.pid"))
    flux.instance.stop()
    flux = instance()
    flux.flux("queue", "start", "--all")
    assert controls(flux) == before
    flux.rverify("resume")
    assert flux.started(job) == [("node1", [3])]


def test_only_the_owner_can_change_anything(start):
    flux = start("two-socket", nodes=1)
    guest = {"FLUX_HANDLE_USERID": "4242", "FLUX_HANDLE_ROLEMASK": "0x2"}
    assert "4 GPUs" in flux.rverify("status", env=guest).stdout
    for command in (["drain"], ["pause"], ["set", "--mode", "pack"], ["hold", "f1"], ["pin", "f1"]):
        done = flux.rverify(*command, env=guest, check=False)
        assert (done.returncode, "only the owner" in done.stderr) == (2, True)
    assert {gpu["state"] for gpu in flux.ask("status")["gpus"]} == {"up"}
