"""What `run --uri` makes of its options and its command. None of this needs Flux."""

import errno
import os
import signal
import subprocess

import click
import pytest
from support import rverify_in_process

from rverify.base.errors import InputError, UnavailableError
from rverify.cli.commands.run import run_command
from rverify.formats.batch_options import BatchOptions
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.plugins.fluxcore.queue import records
from rverify.plugins.fluxcore.queue.connection import Reply
from rverify.plugins.fluxcore.queue.flux_jobs import FluxJob
from rverify.plugins.fluxcore.queue.instance import Abilities
from rverify.plugins.fluxcore.queue.jobspecs import run_jobspec
from rverify.plugins.fluxcore.queue.request import FluxRequest, template_of

OURS = Abilities("sched-rverify", has_plugins=True, is_owner=True, max_grace=24)
PLAIN = FluxRequest(1, 0, 1, None, {}, priority=16, preemptible_after=None, batch=BatchOptions())
REFUSED = {
    "--policy": "policy.yaml",
    "--max-sessions": 2,
    "--gpu-preference": "1,0",
    "--mode": "pack",
    "--gpus": 0,
    "--pin": 0,
    "--topology": "node.xml",
    "--duration": "1h",
    "--state-dir": "state",
}
PASSED_ON = """--gpu-count --sessions --gpu-fraction --exclusive --gpu-memory --cores --memory --tasks --needs
    --gpu-model --resource --max-hca-per-gpu --priority --type --preemptible-after --no-wait --after --retries --requeue
    --time-limit --grace --name --detach --each --uri"""


def jobspec_of(argv, request=PLAIN):
    record = records.Record(records.RUN, argv=[records.encode_word(word) for word in argv])
    return run_jobspec(template_of(request, "name", OURS), record, detached=False)


def test_a_new_option_of_run_must_be_passed_on_to_flux_or_refused():
    options = [param for param in run_command.params if isinstance(param, click.Option) and not param.hidden]
    assert {max(option.opts, key=len) for option in options} == {*REFUSED, *PASSED_ON.split()}


@pytest.mark.parametrize("flag", REFUSED)
def test_an_option_for_one_box_is_refused_by_name(flag, tmp_path):
    said = rverify_in_process("run", "--uri", f"local://{tmp_path}/none", flag, REFUSED[flag], "true", status=2).stderr
    assert f"{flag} has no meaning with --uri" in said or f"give {flag} or --uri" in said


def test_an_empty_uri_is_not_taken_for_this_machine():
    assert "--uri is empty" in rverify_in_process("cancel", "--uri", "", "--all", status=2).stderr


def test_the_scheduler_reads_from_the_jobspec_what_was_asked_for():
    options = {"sessions": 2, "memory": "2G", "model": ["A100"], "job_type": "encode", "resources": {"licence": 1}}
    batch = BatchOptions(time_limit=60)
    request = PLAIN._replace(cores=2, tasks=3, memory=1 << 30, gpu_options=options, preemptible_after=5, batch=batch)
    job = job_from_jobspec("", jobspec_of(["true"], request))
    need = job.request.need
    assert (job.request.min_count, need.slots, need.cores, need.gpus, need.memory) == (1, 3, 6, 3, 3 << 30)
    assert (need.sessions, need.gpu_memory, need.models, need.type) == (2, 2 << 30, ("A100",), "encode")
    assert (need.resources, job.duration, job.preemptible_after) == ((("licence", 1),), 60, 5)


def test_a_job_that_names_no_share_leaves_it_to_the_policy_as_on_one_box():
    need = job_from_jobspec("", jobspec_of(["true"])).request.need
    assert (need.sessions, need.fallback_sessions) == (1, 1)


@pytest.mark.parametrize("priority", [0, 32])
def test_a_priority_that_is_no_urgency_is_refused(priority):
    with pytest.raises(InputError, match="--priority"):
        template_of(PLAIN._replace(priority=priority), "name", OURS)


@pytest.mark.parametrize("words", [[b"a b", b"", b"'$x\n"], [b"{{id}}", b"{{{", b"", b"\xff\n", b"%s '\\ \xc3\xa9"]])
def test_arguments_reach_the_command_byte_for_byte(words):
    command = jobspec_of(["printf", "%s|", *words])["tasks"][0]["command"]
    assert not any("{{" in word for word in command)
    assert subprocess.check_output(command) == b"|".join(words) + b"|"


def test_one_argument_with_braces_does_not_make_a_long_command_too_long():
    words = ["{{x}}" + "é" * 40_000, *[f"data/{number:0100}" for number in range(2000)]]
    command = jobspec_of(["printf", "%s|", *(word.encode() for word in words)])["tasks"][0]["command"]
    assert subprocess.check_output(command).decode() == "|".join(words) + "|"


def test_a_request_that_no_module_serves_is_put_down_to_a_shutdown():
    with pytest.raises(UnavailableError, match="is shutting down"):
        Reply(errno.ENOSYS, "Function not implemented").get()


def test_the_command_is_killed_when_flux_kills_the_task_outright():
    request = PLAIN._replace(batch=BatchOptions(grace=20))
    command = jobspec_of(["sh", "-c", "echo up; sleep 30; echo survived"], request)["tasks"][0]["command"]
    env = {**os.environ, "FLUX_JOB_ID": "", "PATH": "/usr/bin:/bin"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env) as task:
        assert task.stdout.readline() == b"up\n"
        task.send_signal(signal.SIGKILL)
        assert task.stdout.read() == b""


@pytest.mark.parametrize(
    ("exception", "note", "memos", "expected"),
    [
        ("cancel", "", {}, ("cancelled", 143)),
        ("cancel", "", {records.SHUTDOWN_MEMO: True}, ("interrupted", None)),
        ("cancel", "cancelled through rverify", {records.SHUTDOWN_MEMO: True}, ("cancelled", 143)),
        ("exec", "node failure on box3 (rank 2)", {}, ("interrupted", None)),
        ("exec", "task 0: start failed", {}, ("failed", 1)),
        ("alloc", "unsatisfiable request", {}, ("failed", 1)),
    ],
)
def test_the_state_of_a_job_that_an_exception_ended(exception, note, memos, expected):
    entry = {"state": 64, "exception_severity": 0, "exception_type": exception, "exception_note": note}
    assert FluxJob({**entry, "annotations": {"user": memos}}).outcome == expected


def test_a_record_of_a_later_release_is_refused():
    jobspec = jobspec_of(["true"])
    assert records.read_record(jobspec).argv == ("true",)
    jobspec["attributes"]["user"]["rverify"]["version"] = 2
    with pytest.raises(InputError, match="version 2"):
        records.read_record(jobspec)
