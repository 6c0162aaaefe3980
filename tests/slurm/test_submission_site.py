"""A running cluster with scripts of its own gets the submission plugin by the commands, changes, and loses it again."""

import os
import re
import time

import pytest
from slurm_restart import RestartableCluster
from slurm_support import do_as_told, submit
from support import RVERIFY, write

from rverify import Card, Machine, SlurmCluster, synthesize

pytestmark = pytest.mark.slurm

SETTINGS = """SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu,nvme
JobSubmitPlugins=require_timelimit,lua
CliFilterPlugins=lua
NodeName=node0 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=8 Gres=gpu:2,nvme:800
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""
GRES = "NodeName=node0 Name=gpu File={folder}/dev/nvidia[0-1]\nNodeName=node0 Name=nvme Count=800\n"
JOB_SUBMIT = """\
function slurm_job_submit(job, partitions, uid)
    if job.name == "buggy" then error("a fault of the site's") end
    return job.name == "banned" and slurm.ESLURM_ACCESS_DENIED or slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm_job_submit(job, partitions, uid) end
return slurm.SUCCESS"""
CLI_FILTER = """\
function slurm_cli_setup_defaults(options) options.time = "5" return slurm.SUCCESS end
function slurm_cli_pre_submit(options) return slurm.SUCCESS end
function slurm_cli_post_submit() return slurm.SUCCESS end
"""
# It runs as a job, where /run is the cluster's own, since such a client looks for munge only in the usual place.
CONFIGLESS_CLIENT = """
mkdir /run/munge
ln -s "$PWD/munge.socket" /run/munge/munge.socket.2
env -i PATH="$PATH" SLURM_CONF_SERVER=127.0.0.1 salloc --gres=vram:9G srun "$1" printenv SLURM_SHARDS_ON_NODE
"""
SHARDS = ["printenv", "SLURM_SHARDS_ON_NODE"]


class SiteCluster(RestartableCluster):
    def _write_config(self):
        super()._write_config()
        write(self.conf, self.conf.read_text().partition("GresTypes")[0] + SETTINGS)
        write(self.folder / "gres.conf", GRES.format(folder=self.folder))
        write(self.folder / "job_submit.lua", JOB_SUBMIT)
        write(self.folder / "cli_filter.lua", CLI_FILTER)

    def generate(self, session_memory):
        policy = write(self.folder / "policy.yaml", {"nodes": [{"gpus": [{"session_memory": session_memory}]}]})
        said = self.out(RVERIFY, "slurm", "gres-conf", "xml", "--policy", policy, "--output-dir", self.folder)
        do_as_told(self.folder, said)
        # These nodes have no cgroups, and cannot bind to cores that they only claim to have.
        write(self.conf, re.sub("TaskPlugin=.*", "", self.conf.read_text()))

    def install(self, *flags):
        do_as_told(self.folder, self.out(RVERIFY, "slurm", "install", "--topology=xml", "--warn-only", *flags))

    def error_of(self, *options):
        return self.run("sbatch", "--hold", *options, "--wrap=true", check=False).stderr

    def lint(self):
        return self.run(RVERIFY, "slurm", "lint", check=False).stdout


@pytest.fixture
def dump(tmp_path):
    return write(tmp_path / "node.xml", synthesize(Machine(1, 8, cards=[Card(memory=24 << 30)] * 2)))


@pytest.mark.skipif(os.path.exists("/etc/slurm/slurm.conf"), reason="a client would read this machine's slurm.conf")
def test_a_configless_client_gets_all_that_it_needs_from_the_controller(dump):
    policy = {"nodes": [{"gpus": [{"session_memory": "1G"}]}]}
    settings = {"SlurmctldParameters": "enable_configless"}
    with RestartableCluster(dump, nodes=1, policy=policy, settings=settings, job_submit=True) as cluster:
        # An older client would not get cli_filter.lua, so its job must run without that.
        step = "--gres=vram:3G" if cluster.version >= (23, 2) else "--gres=shard:3"
        assert cluster.out("srun", "sh", "-ec", CONFIGLESS_CLIENT, "sh", step) == "3"


@pytest.mark.parametrize("flags", [[], ["--include"]])
def test_from_installation_to_removal(dump, flags):
    with SiteCluster(dump, nodes=1) as cluster:
        cluster.generate("1G")
        cluster.install("--job-submit", *flags)
        cluster.restart()
        assert "submission plugin" not in cluster.lint()
        assert cluster.out("srun", "--gres=nvme:10,vram:20G", *SHARDS) == "20"
        assert "no GPU in partition all has more than 24" in cluster.error_of("--gres=shard:25")

        # The site's scripts and plugins work as they did. An error in its script refuses nothing, and skips nothing.
        assert "Access/permission denied" in cluster.error_of("-Jbanned")
        assert "more than 24" in cluster.error_of("-Jbuggy", "--gres=shard:25")
        job = submit(cluster, "--hold", "-Jbuggy", "--gres=vram:2G")
        assert re.fullmatch("gres[:/]shard:2 5:00", cluster.out("squeue", "-ho%b %l", "-j", job))
        assert "a fault of the site's" in cluster.log()
        assert cluster.run("scontrol", "update", f"JobId={job}", "Name=banned", check=False).returncode
        cluster.run("scancel", job)

        # The shards get smaller. Until the plugin is made again, it refuses no job by its old table.
        cluster.generate("512M")
        cluster.restart()
        cluster.run("scontrol", "update", "NodeName=node0", "State=RESUME", check=False)
        assert cluster.out("srun", "--gres=shard:40", *SHARDS) == "40"
        assert "submit-plugin-stale" in cluster.lint()
        cluster.install("--job-submit", *flags)
        reload_job_submit(cluster, seconds_ahead=5)
        assert cluster.out("srun", "--gres=vram:20G", *SHARDS) == "40"
        assert "more than 48" in cluster.error_of("--gres=shard:49")

        # With a damaged table, jobs go through as they are, and the site's script still has its say.
        script = cluster.folder / "job_submit.lua"
        write(script, script.read_text().replace("    groups = {", "    damaged = {"))
        reload_job_submit(cluster, seconds_ahead=10)
        assert cluster.error_of("--gres=shard:49") == ""
        assert "Access/permission denied" in cluster.error_of("-Jbanned")
        assert "the submission plugin failed" in cluster.log()
        cluster.run("scancel", "--user=root")

        cluster.install("--uninstall")
        cluster.restart()
        assert (script.read_text(), (cluster.folder / "cli_filter.lua").read_text()) == (JOB_SUBMIT, CLI_FILTER)
        assert "Access/permission denied" in cluster.error_of("-Jbanned")
        assert cluster.out("srun", "--gres=shard:2", *SHARDS) == "2"


def test_no_job_is_refused_that_a_dynamic_node_might_run(dump):
    policy = {"nodes": [{"gpus": [{"session_memory": "1G"}]}]}
    with SlurmCluster(dump, nodes=1, policy=policy, settings={"MaxNodeCount": "4"}, job_submit=True) as cluster:
        request = ["sbatch", "--hold", "--gres=vram:40G", "--wrap=true"]
        assert "could never run" in cluster.run(*request, check=False).stderr
        cluster.run("scontrol", "create", "NodeName=new1", "CPUs=8", "State=CLOUD")
        assert "could never run" not in cluster.run(*request, check=False).stderr
        assert "the submission plugin failed" not in cluster.log()


def reload_job_submit(cluster, seconds_ahead):
    """Slurm loads the script again only if its time is at least a second later than before."""
    later = time.time() + seconds_ahead
    os.utime(cluster.folder / "job_submit.lua", (later, later))
