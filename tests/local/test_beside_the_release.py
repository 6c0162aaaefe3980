"""The first release and this one in one state directory. `RVERIFY_RELEASED` names its command."""

import os
import subprocess

import pytest
from support import wait_until, xml

RELEASED = os.environ.get("RVERIFY_RELEASED")
pytestmark = pytest.mark.skipif(not RELEASED, reason="set RVERIFY_RELEASED")


def released(box, command, *args):
    return subprocess.run([RELEASED, command, "--state-dir", box.state, *map(str, args)], timeout=60).returncode


def test_neither_passes_a_limit_that_the_other_has_reached(box):
    assert released(box, "run", "--topology", xml("two-cpu"), "--gpus", 0, "--max-sessions", 4, "--", "true") == 0
    holder = box.hold("--gpu-fraction", "75%", "--preemptible-after", "1h", command=("sh", "-c", box.until("go")))
    assert released(box, "run", "--sessions", 2, "--no-wait", "--", "true") == 75
    waiter = box.hold("--gpu-fraction", "50%", name="waiter", command=("true",))
    # It rewrites the ledger without the fractions, and offers the waiter the one session that is free.
    assert released(box, "set", "--mode", "pack") == 0
    wait_until(lambda: box.job("holder")["preemptible_after"] == 3600 and "50%" in box.job("waiter")["wants"])
    status = box.ask("status")
    assert (status["gpus"][0]["sessions"], status["queue"]["mode"], waiter.poll()) == (3, "pack", None)
    box.open("go")
    assert (holder.wait(30), waiter.wait(30)) == (0, 0)


def test_its_job_ends_well_after_ours_has_stored_more_of_the_node(box):
    words = map(str, box.words("--", "sh", "-c", box.until("go") + "; exit 7"))
    with subprocess.Popen([RELEASED, *words]) as early:
        box.await_up("go")
        assert box.mask() == "1"
        box.open("go")
    assert (early.returncode, "topology_2" in (box.state / "node.json").read_text()) == (7, True)


def test_it_does_not_replace_a_standing_policy(box):
    box.init("--max-sessions", 5)
    assert released(box, "run", "--gpus", 1, "--", "true") == 0
    assert [gpu["max_sessions"] for gpu in box.ask("status")["gpus"]] == [5] * 4
