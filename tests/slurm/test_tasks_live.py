"""Tasks that a real slurmd binds get the GPU and the NIC next to their cores."""

import json
import shutil

import pytest
from slurm_support import cancel_all, submit
from support import REAL, RVERIFY, codes, xml

from rverify import SlurmCluster, load_topology
from rverify.harness.slurm_binding import BLOCK_DISTRIBUTION, binding_cluster, without_rverify

pytestmark = [pytest.mark.slurm, pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")]

FAR_CODES = {"tasks-far-from-gpus", "task-prolog-missing"}
MACHINES = [xml("l3-scrambled"), xml("two-socket"), REAL / "tioga-mi250x-v2.xml", REAL / "lassen-v100-v2.xml"]


def start(dump, constrained, **options):
    if reason := SlurmCluster.missing(constrained) or (not dump.exists() and f"there is no {dump}"):
        pytest.skip(reason)
    return binding_cluster(dump, constrain_devices=constrained, **options)


def far_findings(bound, dump):
    done = bound.cluster.run(RVERIFY, "slurm", "audit", "--topology", dump, "--json", check=False)
    return FAR_CODES & set(codes(json.loads(done.stdout), "warning"))


@pytest.mark.parametrize("constrained", [False, True], ids=["open", "constrained"])
@pytest.mark.parametrize("dump", MACHINES, ids=lambda path: path.stem)
def test_every_task_is_next_to_its_gpu_and_nic(dump, constrained):
    # Only a task's own cgroup keeps the TaskProlog from choosing, so only there is the advice needed.
    with start(dump, constrained, hooks=True, settings=BLOCK_DISTRIBUTION if constrained else {}) as bound:
        count = len(bound.node.gpus)
        for gpus in (["--gpus-per-task=1"], [f"--gres=gpu:{count}", "-mblock:cyclic"]):
            tasks = bound.run_step(*bound.task_options(count), *gpus)
            assert (bound.near_gpu(tasks), bound.near_nic(tasks)) == (count, count), gpus
        assert len({tuple(task.visible) for task in tasks}) == 1
        assert len(tasks[0].visible) == count
        assert far_findings(bound, dump) == set()


def test_audit_reports_the_cluster_whose_tasks_are_far():
    dump = xml("l3-scrambled")
    with start(dump, True, **without_rverify(load_topology(dump))) as bound:
        for gpus in ("--gpus-per-task=1", "--gres=gpu:8"):
            assert bound.near_gpu(bound.run_step(*bound.task_options(8), gpus)) == 2
        assert far_findings(bound, dump) == FAR_CODES


@pytest.mark.parametrize("constrained", [False, True], ids=["open", "constrained"])
def test_tasks_stay_within_their_step_and_their_users_wishes(constrained):
    dump = xml("l3-scrambled")
    with start(dump, constrained, hooks=True, **without_rverify(load_topology(dump))) as bound:

        def gpus(*options, **env):
            return [task.gpu for task in bound.run_step(*options, env=env)]

        eight = bound.task_options(8)
        assert gpus(*eight, "--gres=gpu:8", "--gpu-bind=map_gpu:3,2,1,0") == [3, 2, 1, 0] * 2
        assert gpus(*eight, "--gres=gpu:8", RVERIFY_KEEP_GPU_ORDER="1") == list(range(8))
        assert gpus(*eight, "--gres=gpu:8", "--cpu-bind=none") == list(range(8))
        assert gpus(*eight, "--gpus-per-task=1", "--gpu-bind=none") == [4, 5, 2, 3, 6, 7, 0, 1]
        assert gpus("-n2", "-c32", "--gres=gpu:8", "--cpu-bind=map_cpu:63,0")[0] == 1

        # Another job has GPU 0 and the first 8 cores. The next gets GPUs 1 to 5, and the cores of 5, 2, 3, 6 and 7.
        submit(bound.cluster, *bound.task_options(1), "--gres=gpu:1", wait=True)
        five = bound.task_options(5)
        assert gpus(*five, "--gres=gpu:5")[:3] == [5, 2, 3]
        tasks = bound.run_step(*five, "--gpus-per-task=1")
        assert sorted(task.gpu for task in tasks) == [1, 2, 3, 4, 5]
        assert all(task.gpu in task.openable for task in tasks)
        assert tasks[0].gpu == (1 if constrained else 5)

        check = (RVERIFY, "check", "--topology", dump, "--json")
        said = bound.cluster.run("srun", *five, "--gres=gpu:5", "sh", "-c", '"$@" > check.$SLURM_LOCALID', "-", *check)
        reports = [json.loads(path.read_text()) for path in bound.cluster.folder.glob("check.*")]
        assert [codes(report) for report in reports] == [{}] * 5, said
        cancel_all(bound.cluster)
