"""`rverify calibrate`, driven from outside, with commands that fail as a full GPU makes them."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from driver_support import G
from support import ROOT, RVERIFY, limits, rverify, wait_until, write, xml

from rverify import Card, Machine, load_policy, synthesize
from rverify.local.system.marks import mark_of, marked_processes

stress = pytest.mark.stress
ONE_COPY = ("--max-copies", 1)
# Two copies hang, with children that have left their session. One ends at once.
HANGS_IN_PAIRS = "[ $RVERIFY_COPY = 2 ] || exit 0; env -i setsid sleep 300 & touch up; exec sleep 300"


@pytest.fixture(autouse=True)
def _in_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(box, *flags, script, topology="two-cpu"):
    machine = topology if isinstance(topology, Path) else xml(topology)
    return ["calibrate", "--topology", machine, "--state-dir", box.state, *flags, "--", "sh", "-c", script]


def calibrate(box, *flags, script="true", topology="two-cpu", **options):
    return rverify(*words(box, *flags, script=script, topology=topology), **options)


def gpus_of(box, *flags, **options):
    return json.loads(calibrate(box, "--json", *flags, **options).stdout)["gpus"]


def limits_of(box, *flags, **options):
    return [gpu["max_sessions"] for gpu in gpus_of(box, *flags, **options)]


def start(box, *flags, script):
    """Start a calibration in a session of its own. Its standard error goes to the file `progress`."""
    with open("progress", "w") as progress:
        argv = [RVERIFY, *map(str, words(box, *flags, script=script))]
        box.callers.append(subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=progress, start_new_session=True))
    return box.callers[-1]


def await_progress(text):
    wait_until(lambda: text in Path("progress").read_text(), 60)


def rules_of(text):
    return re.findall(r"- \{(.*)\}", text)


def processes_left(box, job="1"):
    """Return the processes of a job, and any that have the state directory among their arguments."""
    forks = [each for each in psutil.process_iter(["cmdline"]) if str(box.state) in (each.info["cmdline"] or ())]
    return [*marked_processes({mark_of(box.state, job)}), *forks]


# What it finds


@stress
def test_run_fills_the_fastest_gpu_first_and_each_to_the_limit_that_was_found(box):
    script = """case $CUDA_VISIBLE_DEVICES in 0) slots=3 time=2 ;; 1) slots=2 time=0.6 ;; esac
    for slot in $(seq $slots); do flock -n slot.$slot sleep $time && exit; done; exit 1"""
    done = calibrate(box, "--gpus", "0,1", "-o", "found.yaml", script=script)
    assert done.stdout == ""
    assert rules_of(Path("found.yaml").read_text()) == [
        "ids: 1, max_sessions: 2, priority: 2",
        "ids: 0, max_sessions: 3, priority: 1",
    ]
    assert box.mask("--policy", "found.yaml") == "1"
    box.init("found.yaml")
    for number in range(6):
        box.hold(name=str(number))
    assert [box.job(str(number))["nodes"][0]["gpus"] for number in range(6)] == [[1], [1], [0], [0], [0], [2]]


def test_copies_have_the_environment_of_a_job_and_share_neither_input_nor_output(box):
    write(Path("select.py"), "raise SystemExit('imported from the working directory')")
    env = {"LC_ALL": "", "LC_CTYPE": "", "LANG": "C", "ODD": "a=b\nc"}
    script = "env -0 > env.$RVERIFY_COPY; cat >> input; echo 'mode: pack'; echo noise >&2; sleep 0.4"
    done = calibrate(box, "--gpus", 1, "--max-copies", 2, script=script, stdin="typed", env=env)
    assert Path("input").read_text() == ""
    assert "noise" not in done.stderr
    assert load_policy(write(Path("policy.yaml"), done.stdout)).mode == "priority"
    assert rules_of(done.stdout) == ["ids: 1, max_sessions: 2, priority: 1"]
    assert "--max-copies allows no more, so the true limit may be higher" in done.stderr
    of_a_job = set(box.run("--exclusive", "--gpus", 1, "--", "sh", "-c", "env -0", env=env).stdout.split("\0"))
    of_a_copy = set(Path("env.2").read_text().split("\0"))
    assert (of_a_copy - of_a_job, of_a_job - of_a_copy) == (
        {"RVERIFY_COPY=2", "RVERIFY_JOB_ID=1"},
        {"RVERIFY_JOB_ID=2"},
    )


def test_a_command_too_short_to_overlap_gets_only_the_limit_that_was_seen(box):
    done = calibrate(box, "--gpus", 0)
    assert rules_of(done.stdout) == ["ids: 0, max_sessions: 1, priority: 1"]
    assert "too short to show that more copies run at once" in done.stderr


def test_a_gpu_that_fails_alone_is_disabled_and_the_error_is_shown(box):
    script = r"[ $CUDA_VISIBLE_DEVICES = 0 ] || { seq 100000; printf 'no \033[2Jencoder \351\n'; exit 3; } >&2"
    done = calibrate(box, "--gpus", "0,1", *ONE_COPY, script=script, status=1)
    assert rules_of(done.stdout) == ["ids: 0, max_sessions: 1, priority: 1", "ids: 1, enabled: false"]
    assert "GPU 1: it cannot run the command: even alone copy 1 exited 3" in done.stderr
    assert done.stderr.endswith("  | 100000\n  | no \\x1b[2Jencoder \\xe9\n")


@pytest.mark.parametrize(
    ("flags", "script", "bound"),
    [
        ((), "mkdir output", "failed"),  # the second time
        pytest.param((), "kill 0", "failed", marks=stress),
        (("--within", "0.2s"), "trap 'exit 0' TERM; sleep 300 & wait", "too-slow"),
    ],
)
def test_no_policy_is_written_if_no_gpu_gets_a_limit(box, flags, script, bound):
    policy = write(Path("policy.yaml"), "mode: pack\n")
    gpu = gpus_of(box, "--gpus", 0, "-o", policy, *flags, script=script, status=1)[0]
    assert (gpu["max_sessions"], gpu["priority"], gpu["bound"]) == (None, None, bound)
    assert policy.read_text() == "mode: pack\n"
    assert processes_left(box) == []


@stress
def test_within_bounds_copies_that_take_turns(box):
    gpu = gpus_of(box, "--gpus", 0, "--within", "4.4s", script="flock engine sleep 1.5")[0]
    assert (gpu["max_sessions"], gpu["bound"], gpu["may_be_higher"]) == (2, "too-slow", False)


@stress
def test_copies_that_hang_are_ended_without_within_even_if_they_ignore_sigterm(box):
    gpu = gpus_of(box, "--gpus", 0, script=f"trap '' TERM; {HANGS_IN_PAIRS}")[0]
    assert (gpu["max_sessions"], gpu["bound"]) == (1, "hung")
    assert processes_left(box) == []


def test_what_a_copy_leaves_running_is_gone_before_the_next_trial(box):
    script = "exec 9> session; flock -n 9 || exit 1; env -i setsid sleep 300 &"
    assert limits_of(box, "--gpus", 0, *ONE_COPY, script=script)[0] == 1
    assert processes_left(box) == []


@stress
def test_copies_are_not_killed_because_another_has_failed(box):
    script = "for slot in 1 2 3; do mkdir $slot.slot && { sleep 0.6; rmdir $slot.slot; exit; }; done; exit 1"
    assert limits_of(box, "--gpus", 0, script=script)[0] == 3


@stress
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting over /proc/meminfo needs root")
@pytest.mark.parametrize("is_sudden", [False, True])
def test_the_copies_do_not_use_up_the_hosts_memory(box, is_sudden):
    def meminfo(megabytes):
        return re.sub("MemAvailable:.*", f"MemAvailable: {megabytes * 1024:9} kB", Path("/proc/meminfo").read_text())

    write(Path("meminfo"), meminfo(1000))
    write(Path("little"), meminfo(50))
    script = f"{sys.executable} -c 'import time; held = b\"x\" * (200 << 20); time.sleep(1)'"
    if is_sudden:
        script = "[ $RVERIFY_COPY != 4 ] || { cat little 1<> meminfo; exec sleep 300; }; sleep 0.6"
    argv = [RVERIFY, *map(str, words(box, "--gpus", 0, "--json", script=script))]
    mounted = ["unshare", "--mount", "sh", "-ec", 'mount --bind meminfo /proc/meminfo; exec "$@"', "-", *argv]
    with subprocess.Popen(mounted, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as caller:
        progress = caller.stderr.read()
        gpu = json.load(caller.stdout)["gpus"][0]
    if is_sudden:  # the memory stays low, so only the limit that was confirmed before is left
        assert "4 copies: the host had 50M of memory left" in progress
        assert (gpu["max_sessions"], gpu["bound"]) == (1, "host-memory")
    else:
        assert (gpu["max_sessions"], gpu["bound"], gpu["may_be_higher"]) == (3, "host-memory", True)
        assert max(trial["copies"] for trial in gpu["trials"]) == 3
    assert processes_left(box) == []


@stress
def test_the_manuals_example_for_ffmpeg(box):
    (recipe,) = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/calibrate.md").read_text(), re.M | re.S)
    write(Path("ffmpeg"), "#!/bin/sh\nsleep 0.5; [ $RVERIFY_COPY -le 2 ]\n").chmod(0o755)
    write(Path("node.xml"), synthesize(Machine(1, 1, cards=[Card(0, "nvidia", "Stand-in")])))
    path = f"{box.folder}:{os.path.dirname(RVERIFY)}:{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "RVERIFY_STATE_DIR": str(box.state), "HWLOC_XMLFILE": f"{box.folder}/node.xml"}
    said = subprocess.check_output(["sh", "-ec", recipe], env=env, text=True)
    assert "2 sessions on GPU 0 in mode priority" in said


# Which GPUs it takes


@stress
def test_it_measures_idle_gpus_first_and_waits_for_a_running_job_without_preempting_it(box):
    box.init("--max-sessions", 4)
    rules = (box.state / "rules.json").read_text()
    standby = ("--priority", 1, "--preemptible-after", 0)
    holder = box.hold("--gpus", 0, *standby, command=("sh", "-c", box.until("holder")))
    caller = start(box, "--gpus", "0,1", *ONE_COPY, script="echo $CUDA_VISIBLE_DEVICES >> used")
    await_progress("GPU 0: job 3 waits: ")
    waiting = box.job("calibrate")
    assert (waiting["state"], waiting["request"]["sessions"]) == ("pending", 0)
    assert waiting["command"].startswith("rverify calibrate -- sh -c ")
    assert Path("used").read_text().split() == list("111")
    box.open("holder")
    assert (holder.wait(), caller.wait()) == (0, 0)
    assert Path("used").read_text().split() == list("111000")
    assert (box.state / "rules.json").read_text() == rules


def test_drained_and_disabled_gpus_are_skipped(box):
    box.init("--gpus", "0,1")
    box.do("drain", "--gpus", 1, "--reason", "bad fan")
    done = calibrate(box, *ONE_COPY)
    assert "GPU 1: not measured, because it is drained: bad fan" in done.stderr
    assert "GPU 2: not measured, because the policy in force disables it" in done.stderr
    assert rules_of(done.stdout)[:2] == ["ids: 0, max_sessions: 1, priority: 1", "ids: 2, enabled: false"]
    assert calibrate(box, "--gpus", "1,2", status=1).stdout == ""


@stress
@pytest.mark.parametrize("how", ["drained", "disables"])
def test_a_gpu_that_leaves_service_is_no_longer_waited_for(box, how):
    policy = write(Path("standing.yaml"), limits(1))
    box.init(policy)
    box.hold("--gpus", 0)
    caller = start(box, "--gpus", "0,1", *ONE_COPY, script="true")
    await_progress("waits")
    if how == "drained":
        box.do("drain", "--gpus", 0)
    else:
        write(policy, {"nodes": [{"gpus": [{"ids": 0, "enabled": False}]}]})
    assert caller.wait(60) == 1
    assert how in Path("progress").read_text()
    assert "ids: 1, max_sessions: 1, priority: 1" in rules_of(caller.stdout.read().decode())
    assert box.job("calibrate") is None


@stress
def test_an_unhealthy_gpu_is_skipped_and_other_programs_are_noted(hardware):
    hardware.nvidia(2, gpu0={"ecc": 2}, gpu1={"used": 2 * G, "processes": [(os.getpid(), 2 * G)]})
    done = rverify("calibrate", *ONE_COPY, "--", "true")
    assert "GPU 0: not measured, because it is drained: gpu-unhealthy" in done.stderr
    assert "GPU 1: other programs hold 2G of its memory" in done.stderr
    assert rules_of(done.stdout) == ["ids: 1, max_sessions: 1, priority: 1"]


@stress
def test_a_gpu_that_is_kept_for_a_job_type_needs_that_type(box):
    box.init(write(Path("standing.yaml"), {"nodes": [{"gpus": [{"ids": 0, "job_types": ["encode"]}]}]}))
    refused, other = gpus_of(box, "--gpus", "0,1", *ONE_COPY, status=1)[:2]
    assert ("job-type" in refused["summary"], other["max_sessions"]) == (True, 1)
    assert limits_of(box, "--gpus", 0, "--type", "encode", *ONE_COPY)[0] == 1


def test_it_keeps_to_an_inherited_mask(box):
    mask = {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    done = calibrate(box, *ONE_COPY, env=mask)
    assert rules_of(done.stdout) == ["ids: 1, max_sessions: 1, priority: 1"]
    assert "CUDA_VISIBLE_DEVICES=1 leaves this process GPU 1" in done.stderr


@stress
def test_within_a_job_it_measures_only_the_gpus_that_the_job_has_whole(box):
    box.init("--max-sessions", 4)
    inner = [RVERIFY, "calibrate", *ONE_COPY, "--", "sh", "-c", "echo $RVERIFY_JOB_ID > job"]
    done = box.run("--exclusive", "--gpus", 1, "--", *inner)
    assert rules_of(done.stdout) == ["ids: 1, max_sessions: 1, priority: 1"]
    assert Path("job").read_text() == "1.1\n"
    assert "holds only a share of it" in box.run("--", *inner, status=1).stderr
    assert len(rules_of(box.run("-g", 0, "--", *inner).stdout)) == len(box.ask("status")["gpus"])


@stress
def test_a_member_of_a_group_can_calibrate(lab):
    lab.init(limits(3))
    done = lab.do(lab.user1, "calibrate", "--gpus", 1, *ONE_COPY, "--", "true")
    assert rules_of(done.stdout) == ["ids: 1, max_sessions: 1, priority: 1"]


@stress
@pytest.mark.parametrize("topology", ["mig", "mixed-vendor", "partitions"])
def test_each_kind_of_gpu_gets_the_mask_of_run_and_a_rule_that_names_it(box, topology):
    script = "env | grep -E 'VISIBLE_DEVICES|ZE_AFFINITY' | sort | xargs >> $0"
    calibrate(box, *ONE_COPY, "-o", "found.yaml", script=script.replace("$0", "copies"), topology=topology)
    assert box.do("init", "found.yaml", "--topology", xml(topology)).stderr == ""
    gpus = box.ask("status")["gpus"]
    assert all(gpu["priority"] for gpu in gpus)
    for gpu in gpus:
        rverify("run", "--state-dir", box.state, "--exclusive", "--gpus", gpu["id"], "--", "sh", "-c", script, "jobs")
    assert Path("copies").read_text().splitlines()[::3] == Path("jobs").read_text().splitlines()


@stress
def test_mig_instances_that_share_their_memory_are_left_alone(box):
    card = Card(0, mig=("1c.2g.10gb", "1c.2g.10gb", "1g.5gb"))
    machine = write(box.folder / "node.xml", synthesize(Machine(1, 8, cards=[card])))
    gpus = gpus_of(box, *ONE_COPY, topology=machine, status=1)
    assert [gpu["max_sessions"] for gpu in gpus] == [None, None, 1]
    assert gpus[0]["summary"] == "not measured, because it shares its memory with GPU 1"


@stress
def test_a_display_only_gpu_is_measured_and_enabled_only_if_it_is_named(box):
    cards = [Card(0, "nvidia", "NVIDIA A100-SXM4-80GB"), Card(0, "nvidia", "NVIDIA DGX Display")]
    machine = write(box.folder / "node.xml", synthesize(Machine(1, 4, cards=cards)))
    assert limits_of(box, *ONE_COPY, topology=machine) == [1, None]
    done = calibrate(box, "--gpus", 1, *ONE_COPY, topology=machine)
    assert rules_of(done.stdout) == ["ids: 1, max_sessions: 1, priority: 1, enabled: true"]


# Interrupts


def worker_of(box):
    return psutil.Process(box.job("calibrate")["pid"])


INTERRUPTS = {
    "ctrl-c": (lambda box, caller: os.killpg(caller.pid, signal.SIGINT), 130),
    "cancel": (lambda box, caller: box.do("cancel", 1), 143),
    "sigkill-group": (lambda box, caller: os.killpg(caller.pid, signal.SIGKILL), -9),
    "sigterm": (lambda box, caller: caller.terminate(), 143),
    "sighup": (lambda box, caller: caller.send_signal(signal.SIGHUP), 129),
    "sigkill": (lambda box, caller: caller.kill(), -9),
    "sigkill-worker": (lambda box, caller: worker_of(box).kill(), 137),
    "sigkill-supervisor": (lambda box, caller: worker_of(box).parent().kill(), 137),
}
QUICK_INTERRUPTS = ("ctrl-c", "sigkill-group")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK_INTERRUPTS else stress) for name in INTERRUPTS]
)
def test_an_interrupt_leaves_no_process_job_or_file(box, name, monkeypatch):
    interrupt, status = INTERRUPTS[name]
    Path("out").mkdir()
    monkeypatch.setenv("TMPDIR", str(box.folder / "out"))
    policy = write(Path("out/policy.yaml"), "mode: pack\n")
    caller = start(box, "--within", "1h", "-o", policy, script=HANGS_IN_PAIRS)
    wait_until(Path("up").exists)
    assert box.ask("status")["gpus"][0]["whole"]
    interrupt(box, caller)
    assert caller.wait(60) == status
    if name in ("sigkill", "sigkill-group"):  # others clean up after it
        wait_until(lambda: not processes_left(box))
    assert processes_left(box) == []
    assert box.ask("status")["jobs"] == []
    assert (os.listdir("out"), policy.read_text()) == (["policy.yaml"], "mode: pack\n")
    assert "Traceback" not in Path("progress").read_text()


@stress
@pytest.mark.parametrize("name", ["ctrl-c", "sigkill-group", "cancel"])
def test_an_interrupt_in_the_queue_leaves_the_running_job_alone(box, name):
    box.hold("--gpus", 0)
    caller = start(box, "--gpus", 0, script="touch ran")
    await_progress("job 2 waits")
    interrupt, status = INTERRUPTS[name]
    if name == "cancel":
        box.do("cancel", 2)
    else:
        interrupt(box, caller)
    assert caller.wait(60) == status
    wait_until(lambda: [job["state"] for job in box.ask("jobs", "--all")["jobs"]] == ["running", "cancelled"])
    assert not Path("ran").exists()


@stress
def test_ctrl_c_on_a_real_terminal(box):
    terminal, line = pty.openpty()
    argv = ["setsid", "--ctty", RVERIFY, *map(str, words(box, "--within", "1h", script=HANGS_IN_PAIRS))]
    box.callers.append(subprocess.Popen(argv, stdin=line, stdout=line, stderr=line))
    os.close(line)
    wait_until(Path("up").exists)
    os.write(terminal, b"\x03")
    assert box.callers[-1].wait(60) == 130
    os.close(terminal)
    assert processes_left(box) == []


# Bad input, and the file


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-o", "absent/policy.yaml"), "No such file or directory"),
        (("--within", 0), "above 0"),
        pytest.param(("-o", "."), "not of a folder", marks=stress),
        pytest.param(("-o", ""), "not of a folder", marks=stress),
        pytest.param(("--gpus", 9), "--gpus names GPU 9", marks=stress),
    ],
)
def test_bad_input_is_refused_before_anything_runs(box, flags, message):
    assert message in calibrate(box, *flags, script="touch ran", status=2).stderr
    assert os.listdir() == []


def test_a_missing_command_fails_at_once(box):
    assert "command not found" in rverify("calibrate", "--state-dir", box.state, "--", "no-such", status=127).stderr
    assert os.listdir() == []


def test_a_file_that_is_replaced_is_kept_and_the_standing_policy_is_never_written(box):
    policy = write(Path("policy.yaml"), "mode: pack\n")
    done = calibrate(box, "--gpus", 0, *ONE_COPY, "-o", policy)
    assert "with a copy of the old one in policy.yaml.rverify-1.bak" in done.stderr
    assert Path("policy.yaml.rverify-1.bak").read_text() == "mode: pack\n"
    assert load_policy(policy).mode == "priority"
    box.init(policy)
    Path("link").symlink_to(policy)
    assert "it is the standing policy" in calibrate(box, "-o", "link", status=2).stderr


@stress
def test_the_measurements_are_printed_if_the_file_cannot_be_written_after_all(box):
    Path("out").mkdir()
    done = calibrate(box, "--gpus", 0, *ONE_COPY, "-o", "out/policy.yaml", script="rm -rf out", status=2)
    assert rules_of(done.stdout) == ["ids: 0, max_sessions: 1, priority: 1"]
    assert "The policy is on standard output instead" in done.stderr


@stress
def test_it_works_with_its_input_and_its_standard_error_closed(box):
    argv = [RVERIFY, *map(str, words(box, "--gpus", 0, *ONE_COPY, script="true"))]
    said = subprocess.check_output(["sh", "-c", 'exec "$@" <&- 2>&-', "-", *argv], text=True)
    assert rules_of(said) == ["ids: 0, max_sessions: 1, priority: 1"]
