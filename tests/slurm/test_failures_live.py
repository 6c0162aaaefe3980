"""The hooks that slurmd runs, when a driver or a card fails. RVERIFY_SLURM_PREFIX chooses the release."""

import json
import shlex
import subprocess

import pytest
from driver_support import VERSION_MISMATCH, Hardware, NvidiaCard
from slurm_support import cancel_all, replace_dump, submit
from support import RVERIFY, write, xml

from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.hooks.failed_cards import STAYS_OUT

QUICK = "batch_sched_delay=0,sched_min_interval=0,bf_interval=1"  # only backfill starts a heterogeneous job
SOUND = (NvidiaCard(0), NvidiaCard(1))
FIRST_FAILED = (NvidiaCard(0, ecc=1), NvidiaCard(1))


class Site:
    """Two nodes under the installed hooks. Only `bad` has a driver, a stand-in, and Slurm prefers that node."""

    def __init__(self, start_cluster, hardware):
        self.hardware = hardware
        hardware.nvidia(2)
        dump = hardware.folder / "dump.xml"
        subprocess.run([RVERIFY, "dump", "-o", dump], env=hardware.env, check=True)
        self.site_prolog = write(hardware.folder / "site-prolog", "#!/bin/sh\n")
        self.site_prolog.chmod(0o755)
        self.cluster = start_cluster(
            {"bad": dump, "good": dump},
            hooks=True,
            policy={"nodes": [{"hosts": "bad", "weight": 5}]},
            settings={"Prolog": str(self.site_prolog), "PrologFlags": "Alloc", "SchedulerParameters": QUICK},
            node={"Sockets": "2", "CoresPerSocket": "1"},
        )
        self.cluster.wait_until((self.cluster.folder / "tables/bad.json").exists, "the first health check")
        # The scripts clear the environment, which is how the stand-in is found.
        variables = shlex.join(f"{name}={value}" for name, value in hardware.env.items())
        for name in ("prolog", "health-check"):
            script = self.cluster.folder / "rverify" / name
            on_bad = f'/usr/bin/env -i $([ "$SLURMD_NODENAME" = bad ] && echo {variables})'
            script.write_text(script.read_text().replace("/usr/bin/env -i", on_bad))

    def check(self, *driver_says):
        """Run the health check of `bad`, from a job, which sees the device files. Return the reason of its drain."""
        self.hardware.nvml_says(*driver_says)
        script = self.cluster.folder / "rverify/health-check"
        self.cluster.run("srun", "-wgood", "env", "SLURMD_NODENAME=bad", script)
        return self.reason()

    def reason(self):
        return self.cluster.out("sinfo", "-h", "-nbad", "--states=drain", "-o%E")

    def log(self):
        return (self.cluster.folder / "hooks.log").read_text()

    def reboot(self):
        for file in (self.cluster.folder / "tables").glob("bad.*"):
            file.unlink()

    def resume(self):
        self.cluster.run("scontrol", "update", "NodeName=bad", "State=RESUME", check=False)
        self.cluster.wait_until(lambda: "*" not in self.cluster.node_states()[0], "the node to respond")

    def start(self, *options):
        """Start a job on `bad`, and return its id once its Prolog has run."""
        job = submit(self.cluster, "-wbad", *options, wait=True)
        self.cluster.run("srun", f"--jobid={job}", "true")
        return job

    def jobs(self, fields):
        return self.cluster.out("squeue", "-hr", "-Si", f"-o{fields}").splitlines()

    def wait_for_requeue(self, job):
        """Wait until the job is pending again, and slurmd has told the controller that the Prolog failed."""
        self.cluster.wait_until(lambda: "Restarts=1" in self.cluster.out("scontrol", "show", "job", job), "the requeue")
        self.cluster.wait_until(lambda: self.cluster.out("squeue", "-ho%T", "-j", job) == "PENDING", "its Epilog")

    def wait_until_it_runs_elsewhere(self, job):
        self.wait_for_requeue(job)
        # Slurm delays it by two minutes. Within the second of its end, a node that it had would refuse it.
        self.cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+2seconds")
        self.cluster.wait_until(lambda: self.cluster.out("squeue", "-ho%T %N", "-j", job) == "RUNNING good", "its run")


@pytest.fixture(scope="module")
def shared_site(module_slurm_cluster, tmp_path_factory, stand_in_nvml):
    return Site(module_slurm_cluster, Hardware(tmp_path_factory.mktemp("hardware"), stand_in_nvml))


@pytest.fixture
def site(shared_site):
    yield shared_site
    cancel_all(shared_site.cluster)
    shared_site.hardware.nvidia(2)
    shared_site.site_prolog.write_text("#!/bin/sh\n")
    shared_site.resume()
    shared_site.reboot()


def test_after_a_driver_upgrade_the_job_runs_elsewhere_and_the_node_returns_once_the_driver_answers(site):
    site.hardware.nvml_says(f"refuse {VERSION_MISMATCH}")
    site.wait_until_it_runs_elsewhere(submit(site.cluster, "--gres=gpu:1"))
    assert site.reason().startswith("rverify: driver-failed: the nvidia driver refused to start: there is a version")
    site.reboot()
    assert "driver-failed" in site.check("refuse 9")  # the module is not loaded yet
    assert site.check(*SOUND) == ""
    assert "driver-failed" in site.check("refuse 999")
    assert site.check(*SOUND) == ""  # only a card stays out


def test_a_driver_that_hangs_twice_running_drains_the_node(site):
    script = site.cluster.folder / "rverify/health-check"
    patient = script.read_text()
    script.write_text(patient.replace("PATH=/usr/bin:/bin", "PATH=/usr/bin:/bin RVERIFY_DRIVER_TIMEOUT=0.2"))
    reasons = [site.check("hang"), site.check("hang")]
    script.write_text(patient)
    assert reasons[0] == ""
    assert reasons[1].startswith("rverify: driver-failed: the nvidia driver did not answer in 0.2 s, and not the time")
    assert site.check(*SOUND) == ""


def test_a_card_that_fails_again_stays_out_through_reboots_until_an_admin_resumes(site):
    assert STAYS_OUT not in site.check(*FIRST_FAILED)
    site.reboot()
    assert site.check(*SOUND) == ""
    assert STAYS_OUT not in site.check(NvidiaCard(0), NvidiaCard(1, ecc=1))  # another card
    assert site.check(*SOUND) == ""
    assert site.check(*FIRST_FAILED).endswith(STAYS_OUT)
    site.reboot()
    assert site.check(*FIRST_FAILED).endswith(STAYS_OUT)
    assert site.check(*SOUND).endswith(STAYS_OUT)
    site.resume()
    assert site.check(*SOUND) == ""
    assert site.check(*FIRST_FAILED).endswith(STAYS_OUT)  # after the admin's resume too


def test_the_jobs_that_held_the_card_are_named_also_if_the_fault_has_ended_them(site):
    ended = site.start("--gres=gpu:1")
    site.start("--gres=gpu:1")  # it has the other card
    site.hardware.nvml_says(*FIRST_FAILED)
    site.cluster.run("scancel", ended)
    stopped = submit(site.cluster, "-wbad", "--gres=gpu:1")
    site.wait_for_requeue(stopped)
    sentence = f"GPU 0 was held by job {ended} (root)."
    assert site.reason().endswith(sentence)
    assert sentence in site.log()
    report = json.loads(site.cluster.run(RVERIFY, "slurm", "audit", "--json", check=False).stdout)
    assert sentence in next(each["message"] for each in report["findings"] if each["code"] == "node-drained")
    site.reboot()
    assert site.check(*FIRST_FAILED).endswith(sentence)


def test_only_the_arrays_task_that_was_given_the_card_is_requeued(site):
    site.hardware.nvml_says(NvidiaCard(0), NvidiaCard(1, ecc=1))
    array = submit(site.cluster, "--array=0-1", "--gres=gpu:1")  # the last task has the array's own id
    site.wait_until_it_runs_elsewhere(f"{array}_1")
    assert site.jobs("%T %N") == ["RUNNING bad", "RUNNING good"]
    assert "Restarts=0" in site.cluster.out("scontrol", "show", "job", f"{array}_0")


def test_a_heterogeneous_job_is_requeued_whole_and_not_held(site):
    site.hardware.nvml_says(*FIRST_FAILED)
    submit(site.cluster, "-wgood", ":", "-wbad", "--gres=gpu:2")
    site.cluster.wait_until(lambda: site.reason() and site.jobs("%T") == ["PENDING"] * 2, "the requeue")
    assert "0" not in site.jobs("%Q")


def test_a_job_stays_held_if_the_sites_prolog_fails_too(site):
    site.hardware.nvml_says(*FIRST_FAILED)
    site.site_prolog.write_text("#!/bin/sh\nexit 1\n")
    site.wait_for_requeue(submit(site.cluster, "--gres=gpu:2"))
    assert site.jobs("%Q %r") == ["0 launch failed requeued held"]


def test_an_admins_hold_and_a_users_no_requeue_stand(site):
    site.hardware.nvml_says(*FIRST_FAILED)
    hold = f"SLURM_CONF={site.cluster.conf} scontrol hold $SLURM_JOB_ID"
    site.site_prolog.write_text(f"#!/bin/sh\nPATH={site.cluster.env['PATH']} {hold}\n")
    site.wait_for_requeue(submit(site.cluster, "--gres=gpu:2"))
    assert site.jobs("%Q") == ["0"]
    cancel_all(site.cluster)
    site.site_prolog.write_text("#!/bin/sh\n")
    site.resume()
    job = submit(site.cluster, "--gres=gpu:2", "--no-requeue")
    site.cluster.wait_until(lambda: not site.jobs("%i"), "the job to end")
    assert f"job {job} was given GPU 0, so it does not start. It cannot be requeued" in site.log()


@pytest.mark.parametrize("forced", [False, True], ids=["defaults", "ForceRequeueOnFail"])
def test_a_job_is_not_held_under_other_prolog_flags(slurm_cluster, forced):
    cluster = slurm_cluster(xml("two-socket"), hooks=True, nodes=1)
    if forced:
        if cluster.version < Release(23, 2):
            pytest.skip("this release has no ForceRequeueOnFail")
        cluster = slurm_cluster(xml("two-socket"), hooks=True, nodes=1, settings={"PrologFlags": "ForceRequeueOnFail"})
    cluster.wait_until((cluster.folder / "tables/node0.json").exists, "the first health check")
    replace_dump(cluster, "node0", xml("unequal").read_text())
    job = submit(cluster, "--gres=gpu:4", "--no-requeue" if forced else "--requeue")
    cluster.wait_until(lambda: "Restarts=1" in cluster.out("scontrol", "show", "job", job), "the requeue")
    cluster.wait_until(lambda: cluster.out("squeue", "-ho%T") == "PENDING", "its Epilog")
    assert cluster.out("squeue", "-ho%Q") != "0"
    assert f"Requeue={int(not forced)} " in cluster.out("scontrol", "show", "job", job)


def test_the_prolog_stops_its_job_in_time_although_the_controller_does_not_answer(slurm_cluster):
    cluster = slurm_cluster(xml("two-socket"), hooks=True, nodes=1)
    cluster.wait_until((cluster.folder / "tables/node0.json").exists, "the first health check")
    settings = cluster.folder / "rverify/hooks.json"
    write(settings, {**json.loads(settings.read_text()), "timeout": 1})  # the script's own limit stays
    cluster.run("ip", "link", "set", "lo", "down")  # in the cluster's own network
    # Outside the daemons' mount namespace, the device files are missing.
    job = {"SLURMD_NODENAME": "node0", "SLURM_JOB_ID": "5", "SLURM_JOB_GPUS": "0"}
    assert cluster.run(cluster.folder / "rverify/prolog", env=job, check=False).returncode == 1
    log = (cluster.folder / "hooks.log").read_text()
    assert "could not be drained" in log
    assert "If Slurm holds it, run: scontrol release 5" in log
