"""A job without GPUs, such as a workflow engine, starts jobs that have some."""

import os
import sys

import pytest
from support import RVERIFY, limits, wait_until, write

from rverify.base.errors import InputError
from rverify.local.client.outer_environment import OUTER_VARIABLE, describe_outer, outer_environment
from rverify.rspec.idset import IdSet

slow = pytest.mark.stress
SHOW = "sh -c 'echo $RVERIFY_JOB_ID $CUDA_VISIBLE_DEVICES'"
ONE_SEAT = {"nodes": [{"resources": {"seat": 1}}]}


@pytest.fixture(autouse=True)
def in_the_folder_of_the_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def states(box):
    return {job["name"]: job["state"] for job in box.ask("jobs", "--all")["jobs"]}


def test_the_outer_environment_comes_back_except_where_the_job_has_changed_it():
    before = {"KEPT": "1", "MASK": "2,3", "DROPPED": "x", "CHANGED": "a"}
    after = {"KEPT": "1", "MASK": "-1", "ADDED": "none", "CHANGED": "b"}
    within = {**after, "CHANGED": "c", OUTER_VARIABLE: describe_outer(before, after, IdSet([0, 5]))}
    assert outer_environment(within) == ({**before, "CHANGED": "c"}, IdSet([0, 5]))


@pytest.mark.parametrize("text", ["", "[]", '{"variables": {"A": [1, null]}, "cpus": null}', '{"variables": {}}'])
def test_a_damaged_outer_environment_is_named(text):
    with pytest.raises(InputError, match=OUTER_VARIABLE):
        outer_environment({OUTER_VARIABLE: text})


def test_a_child_joins_the_outer_queue_within_its_parents_mask_and_gpus(box):
    script = f"{SHOW}; {RVERIFY} run -g 2 {SHOW}; {RVERIFY} run -g 3 true"
    done = box.run("-g", 0, "--gpus", "0-2", "sh", "-c", script, env={"CUDA_VISIBLE_DEVICES": "1,2,3"}, status=1)
    assert done.stdout == "1 -1\n2 1,2\n"
    assert "whose --gpus leaves it GPUs 1-2" in done.stderr


@slow
def test_a_child_stays_within_the_gpus_of_the_job_around_its_parent(box):
    script = f"{RVERIFY} run -g 0 {RVERIFY} run -g 0 {RVERIFY} run -g 2 {SHOW}"
    assert box.run("-g", 2, "--pin", "1,3", "sh", "-c", script).stdout == "1.3 1,3\n"


@slow
def test_a_lease_within_a_job_without_gpus_gets_some(box):
    program = "import rverify\nwith rverify.lease(gpu_count=2) as held: print(held.env['CUDA_VISIBLE_DEVICES'])"
    assert box.run("-g", 0, sys.executable, "-c", program).stdout == "0,1\n"


@slow
def test_a_list_of_mixed_sizes_is_not_held_to_one_line_for_each_cpu(box):
    def one_cpu():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    text = "".join(f"{RVERIFY} run -g {size} sh -c '{box.until(f'go{n}')}'\n" for n, size in enumerate((1, 2, 1, 4)))
    runner = box.spawn("-g", 0, "--each", write(box.folder / "list", text), preexec_fn=one_cpu)
    box.await_up("go2")
    assert sum(gpu["sessions"] for gpu in box.ask("status")["gpus"]) == 4
    box.open("over")
    assert runner.wait(30) == 0


@slow
def test_children_are_cancelled_with_their_parent_and_not_retried(box):
    stubborn = write(box.folder / "stubborn.sh", f"trap '' TERM; echo x >> tries; {box.until('a')}")
    script = f"""
        {RVERIFY} run --detach --name detached sh -c '{box.until("b")}'
        {RVERIFY} run --name stubborn --retries 3 sh {stubborn} &
        until [ -e a.up ]; do sleep 0.1; done
        {RVERIFY} run --name waiting -g 4 true
    """
    parent = box.detach("-g", 0, "--name", "parent", "--grace", 0.5, script=script)
    wait_until(lambda: box.job("waiting"))
    box.do("cancel", parent)
    assert states(box) == dict.fromkeys(["parent", "detached", "stubborn", "waiting"], "cancelled")
    assert (box.folder / "tries").read_text() == "x\n"


@slow
@pytest.mark.parametrize("is_supervised", [True, False])
def test_a_detached_child_is_cancelled_with_a_parent_that_has_returned_or_was_killed(box, is_supervised):
    script = f"{RVERIFY} run --detach sh -c '{box.until('child')}'; {box.until('go')}"
    parent = box.hold("-g", 0, command=("sh", "-c", script))
    box.await_up("child")
    box.await_up("go")
    if is_supervised:
        box.open("go")
    else:
        parent.kill()
    parent.wait(30)
    box.do("cancel", 1)
    assert states(box)["sh"] == "cancelled"


@slow
def test_a_child_that_needs_what_its_parent_holds_uses_that_or_is_denied(box):
    box.init(write(box.folder / "policy.json", limits(1, nodes=[{"resources": {"seat": 3}}])))
    parent = ("-g", 0, "--needs", "seat=2", RVERIFY, "run", "--needs")
    box.run(*parent, "seat=2", "true")
    assert "denied  deadlock" in box.run(*parent, "seat=3", "true", status=1).stderr


@slow
def test_a_job_that_waits_for_a_parent_reserves_nothing_against_its_child(box):
    box.init(write(box.folder / "policy.json", ONE_SEAT))
    parent = box.detach("-g", 0, "--needs", "seat=1", script=f"{box.until('go')}; {RVERIFY} run true")
    ahead = box.detach("-g", 4, "--needs", "seat=1", script="true")
    box.open("go")
    wait_until(lambda: not box.ask("jobs")["jobs"])
    box.do("wait", parent, ahead)


@slow
@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")
def test_a_child_is_not_bound_to_its_parents_cores(box):
    cpus = "grep Cpus_allowed_list /proc/self/status"
    script = f"{cpus}; {RVERIFY} run {cpus}; {RVERIFY} run --cores 1 {cpus}"
    said = box.run("-g", 0, "--cores", 1, "sh", "-c", script).stdout.split()[1::2]
    parent, unbound, bound = (set(IdSet.parse(text)) for text in said)
    assert unbound == os.sched_getaffinity(0)
    assert bound.isdisjoint(parent)


@slow
def test_a_child_is_denied_if_its_parent_takes_the_only_place_of_their_type(box):
    box.init(write(box.folder / "policy.json", {"job_types": {"solo": {"max_per_node": 1}}}))
    said = box.run("-g", 0, "--type", "solo", RVERIFY, "run", "--type", "solo", "true", status=1).stderr
    assert "denied  deadlock" in said


@slow
def test_a_child_that_waits_for_an_operator_or_has_a_closed_type_is_no_deadlock(box):
    box.init(write(box.folder / "policy.json", {**ONE_SEAT, "job_types": {"mine": {"users": [os.geteuid()]}}}))
    script = f"{box.until('go')}; {RVERIFY} run --name child --type mine true"
    parent = box.detach("-g", 0, "--needs", "seat=1", script=script)
    box.do("set", "--scheduling", "manual")
    box.open("go")
    wait_until(lambda: box.job("child"))
    box.do("set", "--scheduling", "automatic")
    box.do("wait", parent)


@slow
def test_parents_that_hold_everything_between_them_all_finish(box):
    box.init(write(box.folder / "policy.json", {"nodes": [{"resources": {"seat": 2}}]}))
    script = f"{box.until('go')}; {RVERIFY} run --needs seat=1 true"
    parents = [box.detach("-g", 0, "--needs", "seat=1", script=script) for _ in range(2)]
    box.open("go")
    wait_until(lambda: not box.ask("jobs")["jobs"])
    box.do("wait", *parents)
