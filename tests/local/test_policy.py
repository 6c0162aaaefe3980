"""What a run may change, and the standing policy that it may not."""

import json

import pytest
from support import RVERIFY, limits, rverify, write, xml


def stored_limits(box):
    return [gpu["max_sessions"] for gpu in box.ask("status")["gpus"]]


def test_a_refused_run_changes_nothing(box):
    box.run("--max-sessions", 5, "--", "true")
    box.do("drain", "--gpus", 0)
    before = [(box.state / name).read_bytes() for name in ("rules.json", "node.json")]
    box.run("--gpus", 1, "-g", 2, "--", "true", status=1)
    box.run("--gpus", 0, "--no-wait", "--", "true", status=75)
    box.run("--gpus", 1, "--pin", 2, "--", "true", status=2)
    box.run("--gpus", 1, "--", "no-such-command", status=127)
    rverify("run", "--state-dir", box.state, "--topology", xml("unequal"), "-g", 9, "--", "true", status=1)
    assert [(box.state / name).read_bytes() for name in ("rules.json", "node.json")] == before
    assert (stored_limits(box), box.do("events").stdout.count('"deny"')) == ([5] * 4, 2)


def test_a_run_that_replaces_the_policy_says_so(box):
    assert box.run("--max-sessions", 5, "--", "true").stderr == box.run("--max-sessions", 5, "--", "true").stderr == ""
    said = box.run("--gpus", 1, "--", "true").stderr
    assert "it had 20 sessions on GPUs 0-3 in mode load, and now has 1 session on GPU 1" in said


def test_under_a_standing_policy_flags_narrow_only_their_own_job(box):
    box.init("--gpus", "0,1,2", "--max-sessions", 2)
    box.hold("--gpus", 1)
    assert box.mask("--gpu-preference", "1,2", "--mode", "priority") == "1"
    assert box.mask("--gpu-preference", "1,2", "--mode", "priority", "--max-sessions", 1) == "2"
    assert box.mask("--policy", write(box.folder / "p", {"mode": "pack"})) == "1"
    assert box.mask() == "0"
    assert "UCX_NET_DEVICES" in box.run("--max-hca-per-gpu", 1, "--", "env").stdout
    assert "narrowed" in box.run("--gpus", 1, "--max-sessions", 1, "--no-wait", "--", "true", status=75).stderr
    box.run("--gpus", 3, "--", "true", status=1)
    box.run("--max-sessions", 9, "--sessions", 3, "--", "true", status=1)
    assert stored_limits(box) == [2, 2, 2]
    assert (
        "Leave out --topology"
        in rverify("run", "--state-dir", box.state, "--topology", xml("unequal"), "--", "true", status=2).stderr
    )


def test_a_job_with_a_limit_of_its_own_holds_up_nobody(box):
    box.init("--gpus", 0, "--max-sessions", 3)
    holder = box.hold()
    choosy = box.hold("--max-sessions", 1, name="choosy", command=("true",))
    assert (box.mask(), box.job("choosy")["state"]) == ("0", "pending")
    box.kill(holder)
    assert choosy.wait(30) == 0


@pytest.mark.parametrize("broken", ["nodes: [", "", "mdoe: pack", None])
def test_a_policy_file_is_followed_and_the_last_good_one_holds(box, broken):
    policy = write(box.folder / "policy.yaml", limits(2))
    box.init(policy, "--gpus", "0,1")
    write(policy, limits(3))
    assert stored_limits(box) == [3, 3]
    policy.unlink() if broken is None else write(policy, broken)
    assert "policy.yaml" in box.run("--", "true").stderr
    assert (stored_limits(box), "policy.yaml" in box.ask("status")["policy_error"]) == ([3, 3], True)
    write(policy, limits(4))
    assert (stored_limits(box), box.ask("status")["policy_error"]) == ([4, 4], None)
    assert box.do("events").stdout.count('"policy"') == 2


def test_init_with_bad_input_makes_nothing(box):
    for words in (["absent.yaml"], ["--gpus", 9], ["--group", "no-such-group"], [write(box.folder / "p", "mode: 3")]):
        box.do("init", "--topology", xml("two-cpu"), *words, status=2)
    assert not box.state.exists()


def test_tasks_models_fractions_and_memory(box):
    run = ("run", "--topology", xml("unequal"), "--state-dir", box.state, "--no-wait")
    rverify(*run, "--max-sessions", "18,15,22", "--", "true")
    show = ("--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert rverify(*run, "--gpu-model", "8GB", *show).stdout == "1\n"
    assert rverify(*run, "--tasks", 3, "--exclusive", *show).stdout == "0,1,2\n"
    assert "resources" in rverify(*run, "--memory", "1P", *show, status=1).stderr
    status = f"{RVERIFY} status --json --state-dir {box.state}"
    said = rverify(*run, "--gpu-fraction", "50%", "-g", 3, "--", "sh", "-c", status).stdout
    assert [gpu["sessions"] for gpu in json.loads(said)["gpus"]] == [9, 8, 11]
    assert "not both" in rverify(*run, "--gpu-fraction", 0.5, "--exclusive", *show, status=2).stderr
