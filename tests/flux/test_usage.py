"""`usage` over a real Flux's own records."""

import json
from xml.etree import ElementTree

import pytest
from flux_support import WITH_GUESTS, as_guest, scheduled_by
from support import write, xml


def run_for(flux, seconds, *options, uid=None):
    """Returns the seconds for which it ran."""
    mock = f"--setattr=system.exec.test.run_duration={seconds}s"
    job = flux.submit_as(uid, mock, *options) if uid else flux.submit(mock, *options)
    flux.flux("job", "wait-event", "-t", 60, job, "clean")
    return float(flux.field(job, "runtime"))


def test_the_answer_outlives_a_reload_and_a_restart_and_replays(start, tmp_path):
    policy = {"nodes": [{"gpus": [{"max_sessions": 4}]}], "job_types": {"train": {}}}

    def instance():
        return start("two-socket", nodes=2, policy=policy, options=[f"-Sstatedir={tmp_path}"])

    def answers(flux):
        return [flux.ask("usage", "--by", by) for by in ("user", "gpu", "type")], flux.rverify("usage", "--jobs").stdout

    flux = instance()
    # One core cannot be next to three GPUs here.
    whole = run_for(flux, 0.5, "-N2", "-n2", "-g3", "--gpu-job-type=train", "--job-name=<wide>")
    shared = run_for(flux, 0.3, "-n1", "-g1", "--gpu-sessions=1", "-Spreemptible-after=5m")
    flux.end(flux.submit("--urgency=0", "-g1"))  # it never ran
    (users, gpus, types), listed = before = answers(flux)
    assert [(row["jobs"], row["local_share"]) for row in users["rows"]] == [(2, 0.5)]
    assert {row["key"]: row["gpu_seconds"] for row in types["rows"]} == pytest.approx(
        {"train": 6 * whole, None: shared / 4}, abs=0.01
    )
    cards = {(gpu["host"], gpu["id"]): gpu["pci"] for gpu in flux.ask("status")["gpus"]}
    assert len(gpus["rows"]) >= 6
    assert all(row["gpu"]["pci"] == cards[row["gpu"]["host"], row["gpu"]["id"]] for row in gpus["rows"])
    assert "train" in "".join(ElementTree.fromstring(flux.rverify("usage", "--by", "type", "--svg").stdout).itertext())
    assert flux.ask("usage", "--until", "1h")["rows"] == []

    assert [(job["gpus"], job.get("sessions"), job.get("preemptible_after")) for job in json.loads(listed)["jobs"]] == [
        (3, None, None),
        (1, 1, 300),
    ]
    files = write(tmp_path / "jobs", listed), "--policy", write(tmp_path / "policy", json.dumps(policy))
    replay = flux.ask("place", *files, "--topology", xml("two-socket"), "--nodes", 2)
    assert [(job["name"], len(job["nodes"])) for job in replay["jobs"]] == [("<wide>", 2), ("true", 1)]

    flux.flux("module", "reload", "sched-rverify")
    assert answers(flux) == before
    flux.instance.stop()
    assert answers(instance()) == before


@pytest.mark.parametrize("private", [False, True])
def test_a_guest_sees_what_flux_shows_them(start, private):
    flux = start("two-socket", nodes=1, options=[f"--conf=access.private-mode={str(private).lower()}", WITH_GUESTS])
    run_for(flux, 0.1, "-g2")
    run_for(flux, 0.1, "-g1", uid=4242)
    assert len(flux.ask("usage")["rows"]) == 2
    seen = json.loads(flux.rverify("usage", "--json", env=as_guest(4242)).stdout)
    assert [(row["key"], row["jobs"]) for row in seen["rows"]] == [("4242", 1)]
    assert ["1 job of other users" in note for note in seen["notes"]] == ([] if private else [True])


def test_jobs_of_another_scheduler_are_counted_by_their_ids(start):
    flux = start("two-socket", nodes=1, options=scheduled_by("sched-simple"))
    seconds = run_for(flux, 0.2, "-g1")
    usage = flux.ask("usage", "--by", "gpu")
    assert [(row["key"], row["gpu_seconds"]) for row in usage["rows"]] == [
        ("node0/gpu0", pytest.approx(seconds, abs=0.01))
    ]
    assert "only by their ids" in usage["notes"][0]
