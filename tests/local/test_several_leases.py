"""To end one lease does not end the others in its process."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support import wait_until

import rverify

pytestmark = pytest.mark.filterwarnings("ignore:rverify:RuntimeWarning", "ignore:.*multi-threaded:DeprecationWarning")


@pytest.fixture
def lease(box):
    """Leases in this very process, which records a SIGTERM as a failure."""
    box.init("--gpus", "0,1")
    signals = []
    earlier = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    yield partial(rverify.lease, state_dir=box.state)
    signal.signal(signal.SIGTERM, earlier)
    assert not signals


def states(box, *leases):
    return [box.ask("why", held.id)["state"] for held in leases]


def test_cancel_ends_the_children_of_that_lease_alone(box, lease):
    with lease() as kept, subprocess.Popen(["sleep", "300"], env=kept.env) as child, ThreadPoolExecutor() as threads:
        with lease() as ended, subprocess.Popen(["sleep", "300"], env=ended.env) as other_child:
            cancel = threads.submit(box.do, "cancel", ended.id, env={})
            assert other_child.wait(30) == -signal.SIGTERM
            assert (ended.ending, ended.env["CUDA_VISIBLE_DEVICES"]) == ("cancelled", "-1")
        cancel.result()
        assert (child.poll(), kept.ending, states(box, kept, ended)) == (None, None, ["running", "cancelled"])
        child.kill()
    assert states(box, kept) == ["done"]


def test_a_block_that_goes_on_loses_its_gpu_after_the_grace_period(box, lease):
    with lease(preemptible_after=0, grace=0) as ended, lease() as kept:
        env = dict(ended.env)
        with lease(priority=20) as urgent:
            assert (urgent.gpus, ended.ending) == (ended.gpus, "preempted")
            assert subprocess.run(["sleep", "300"], env=env).returncode == -signal.SIGKILL
    assert states(box, ended, kept, urgent) == ["preempted", "done", "done"]


def test_a_lease_at_its_time_limit_ends_with_those_within_it(box, lease, monkeypatch):
    with lease() as kept, lease(time_limit="1s") as outer, monkeypatch.context() as patch:
        patch.setattr(os, "environ", outer.env.copy())
        with pytest.raises(rverify.NotPlacedError, match="is cancelled"), lease(), lease():
            pass  # the second waits for the GPU that the first has
    assert (outer.ending, states(box, outer, kept)) == ("timed-out", ["timed-out", "done"])


def test_a_lease_after_a_job_that_failed_is_cancelled(lease):
    with pytest.raises(KeyError), lease() as failed:
        raise KeyError
    with pytest.raises(rverify.NotPlacedError, match=f"because job {failed.id} failed"), lease(after=failed.id):
        pass


@pytest.mark.stress
def test_the_process_ends_with_the_last_of_its_leases(box):
    box.init()
    lease = f"rverify.lease(state_dir='{box.state}')"
    script = f"import rverify, time\nwith {lease}, {lease}: time.sleep(300)"
    with subprocess.Popen([sys.executable, "-c", script]) as holder:
        wait_until(lambda: len(box.ask("status")["jobs"]) == 2)
        box.do("cancel", 1, 2)
    assert holder.returncode == -signal.SIGTERM
    assert [box.ask("why", job)["state"] for job in (1, 2)] == ["cancelled", "cancelled"]
