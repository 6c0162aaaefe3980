"""With access.private-mode, a guest sees their own jobs and nothing of anyone else's."""

import json
from typing import NamedTuple

import pytest
from flux_support import MOCK, starter
from support import limits

GUEST = {"FLUX_HANDLE_USERID": "4242", "FLUX_HANDLE_ROLEMASK": "0x2"}
SECRETS = ("--job-name=secret-name", "--gpu-job-type=secret-type", "--gpu-affinity-key=secret-key")
# An unsigned job is accepted for another user only if the instance's owner hands it in.
SUBMIT_AS_GUEST = """
import base64, sys, flux
header = base64.b64encode(b"version\\0i1\\0userid\\0i4242\\0mechanism\\0snone\\0").decode()
signed = f"{header}.{base64.b64encode(sys.argv[1].encode()).decode()}.none"
reply = flux.Flux().rpc("job-ingest.submit", {"J": signed, "urgency": 16, "flags": 0}).get()
print(flux.job.JobID(reply["id"]).f58plain)
"""


class Scene(NamedTuple):
    flux: object
    others: list  # one that runs, one that waits and has a reservation, one that is held, and one that has ended
    running: str
    waiting: str


def submit_as_guest(flux, *options):
    jobspec = flux.flux("submit", "--dry-run", "--env=-*", MOCK, *options, "true")
    as_guest = {**GUEST, "FLUX_HANDLE_ROLEMASK": "0x1"}
    return flux.run("flux", "python", "-c", f"import flux.job{SUBMIT_AS_GUEST}", jobspec, env=as_guest).stdout.strip()


@pytest.fixture(scope="module")
def scene(module_flux_instance):
    policy = limits(2, job_types={"secret-type": {}})
    options = ["--conf=access.private-mode=true", "--conf=exec.testexec.allow-guests=true"]
    flux = starter(module_flux_instance)("two-socket", nodes=1, policy=policy, options=options)
    ended = flux.start("-n1", *SECRETS)
    flux.end(ended)
    runs = flux.start("-n1", "-g2", "-t", "1h", *SECRETS)
    running = submit_as_guest(flux, "-n1", "-g1", "-t", "30m")
    flux.started(running)
    flux.rverify("drain", "--gpus", 0)
    flux.rverify("undrain", "--gpus", 0)
    waits, held = (flux.submit("-n1", "-g4", "-t", "1h", *SECRETS) for _ in range(2))
    flux.reason(held)
    flux.rverify("hold", held)
    waiting = submit_as_guest(flux, "-n1", "-g1", "-t", "5h")
    flux.reason(waiting, "reserved")
    return Scene(flux, [runs, waits, held, ended], running, waiting)


def seen_by_guest(scene, *words):
    done = scene.flux.rverify(*words, env=GUEST, check=False)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "status",
        "status --all",
        "status --json",
        "status --svg",
        "status --prometheus",
        "events",
        "why {waiting}",
        "why {waiting} --json",
        "usage --by type",
        "usage --jobs",
    ],
)
def test_no_report_names_anothers_job(scene, words):
    words = words.format(waiting=scene.waiting).split()
    marks = ["secret", *scene.others]
    assert any(mark in scene.flux.rverify(*words).stdout for mark in marks)
    seen = scene.flux.rverify(*words, env=GUEST).stdout
    assert seen
    assert [mark for mark in marks if mark in seen] == []


def test_a_guest_sees_and_counts_their_own_jobs(scene):
    status = json.loads(seen_by_guest(scene, "status", "--json"))
    assert [job["id"] for job in status["jobs"]] == [scene.running, scene.waiting]
    assert (status["queue"]["running"], status["queue"]["pending"]) == (1, 1)
    assert json.loads(seen_by_guest(scene, "why", scene.waiting, "--json"))["position"] == 1
    counts = [line for line in seen_by_guest(scene, "status", "--prometheus").split("\n") if "rverify_jobs{" in line]
    assert [float(line.split()[-1]) for line in counts] == [1, 1]
    events = [json.loads(line) for line in seen_by_guest(scene, "events").splitlines()]
    assert {event["job"] for event in events if "job" in event} == {scene.running, scene.waiting}


def test_anothers_job_looks_like_one_that_does_not_exist(scene):
    unknown = seen_by_guest(scene, "why", "f2345").replace("f2345", "JOB")
    assert "no such job" in unknown
    assert {seen_by_guest(scene, "why", job).replace(job, "JOB") for job in scene.others} == {unknown}


def test_the_reason_in_flux_jobs_names_no_other_job(scene):
    listing = ("flux", "jobs", "-no", "{sched.reason_pending}", scene.waiting)
    assert scene.flux.run(*listing, env=GUEST).stdout.strip().endswith("kept for a job that is ahead.")


def test_the_modules_job_counts_are_private(scene):
    assert scene.flux.run("flux", "module", "stats", "sched-rverify", env=GUEST, check=False).returncode


def test_private_mode_follows_the_config_at_once(start):
    flux = start("two-socket", nodes=1)
    first = flux.start("-n1", "-g4", "-t", "1h", "--job-name=secret")
    waiting = submit_as_guest(flux, "-n1", "-g4")
    assert first in flux.reason(waiting)
    assert "secret" in flux.rverify("status", env=GUEST).stdout
    config = {**json.loads(flux.flux("config", "get")), "access": {"private-mode": True}}
    flux.run("sh", "-c", 'echo "$0" | flux config load', json.dumps(config))
    assert "secret" not in flux.rverify("status", env=GUEST).stdout
    flux.wait_until(lambda: first not in flux.reason(waiting), "a reason that does not name the other job", 10)
