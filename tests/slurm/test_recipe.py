"""The manual's recipe, word for word, on a running cluster that has a configuration of its own."""

import re
import site
import venv

import pytest
from slurm_restart import RestartableCluster
from slurm_support import OPENING, do_as_told, running, submit
from support import ROOT, write, xml

from rverify import SlurmCluster

# All tests share one cluster, so they go to one worker.
pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("test_recipe")]

SECTION = re.search(r"^## Set up a whole cluster\n(.*?)^## ", (ROOT / "docs/slurm.md").read_text(), re.M | re.S)[1]
DUMP, GENERATE, LINT, AUDIT = re.findall(r"^```sh\n(.*?)^```", SECTION, re.M | re.S)
(POLICY,) = re.findall(r"^```yaml\n(.*?)^```", SECTION, re.M | re.S)

# gpu1 and old1 get dumps. gpu2 shares its lines with gpu1, and cpu1 has the defaults that come last.
HOSTS = ("cpu1", "gpu1", "gpu2", "old1")
SETTINGS = """SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory,CR_LLN
TaskPlugin=task/affinity
GresTypes=gpu,nvme
Prolog={folder}/site-prolog
NodeName=DEFAULT Sockets=2 CoresPerSocket=8 ThreadsPerCore=2 RealMemory=20480
NodeName=gpu[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-7002] \\
    Gres=gpu:volta:4,nvme:800 Features=ib Weight=50 MemSpecLimit=100
NodeName=old1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7003 Gres=gpu:volta:4
NodeName=DEFAULT CPUs=4 Sockets=1 CoresPerSocket=4 ThreadsPerCore=1 Features=small TmpDisk=1 CpuBind=core Gres=nvme:800
NodeName=cpu1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7004
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""
GRES = """# The site's own.
NodeName=gpu[1-2],old1 Name=gpu Type=volta File={folder}/dev/nvidia[0-3]
NodeName=gpu[1-2],cpu1 Name=nvme Count=800
"""


class ConfiguredCluster(RestartableCluster):
    """A cluster with a site's own files."""

    def _write_config(self):
        super()._write_config()
        general = self.conf.read_text().partition("GresTypes")[0]
        write(self.conf, general + SETTINGS.format(folder=self.folder))
        write(self.folder / "gres.conf", GRES.format(folder=self.folder))
        cgroup = self.folder / "cgroup.conf"
        write(cgroup, cgroup.read_text().replace("ConstrainDevices=yes", "ConstrainDevices=no"))
        write(self.folder / "site-prolog", f"#!/bin/sh\necho $SLURM_JOB_ID >> {self.folder}/prologs\n").chmod(0o755)


def install_on_made_up_hardware(folder):
    """Make a virtual environment in which rverify finds GPUs, even in the hooks, which clear their environment."""
    venv.create(folder / "venv", symlinks=True)
    hardware = write(folder / "hardware.xml", xml("two-socket").read_text().replace("Synthetic GPU", "NVIDIA A100"))
    lines = [f"import site; site.addsitedir({packages!r})" for packages in site.getsitepackages()]
    lines.append(f"import os; os.environ['HWLOC_XMLFILE'] = {str(hardware)!r}")
    write(next(folder.glob("venv/lib/python*/site-packages")) / "made-up.pth", "\n".join(lines))
    script = f"#!{folder}/venv/bin/python\nfrom rverify.cli.main import main\nraise SystemExit(main())\n"
    write(folder / "venv/bin/rverify", script).chmod(0o755)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The cluster after the recipe, what it showed of each node before, and a job that ran all the while."""
    if reason := SlurmCluster.missing(constrain_devices=True):
        pytest.skip(reason)
    home = tmp_path_factory.mktemp("admin")
    (home / "dumps").mkdir()
    write(home / "policy.yaml", POLICY)
    with ConfiguredCluster(dict.fromkeys(HOSTS, xml("two-socket")), constrain_devices=True) as cluster:
        cluster.env["PATH"] = f"{install_on_made_up_hardware(home)}:{cluster.env['PATH']}"

        def as_admin(commands, host=""):
            places = {"/etc/slurm": cluster.folder, "/shared/dumps": home / "dumps", "HOST": host}
            commands = re.sub("|".join(places), lambda found: str(places[found[0]]), commands)
            return cluster.run("sh", "-ec", f"cd {home}\n{commands}").stdout

        before = {host: shown(cluster, host) for host in HOSTS}
        job = submit(cluster, "-wgpu2", "--gres=gpu:volta:1,nvme:1", "--mem=1G", wait=True)
        for host in ("gpu1", "old1"):
            as_admin(DUMP, host)
        do_as_told(cluster.folder, as_admin(GENERATE))
        as_admin(LINT)
        assert as_admin(GENERATE) == "nothing to change\n" * 2
        cluster.restart()
        as_admin(AUDIT)
        (home / "policy.yaml").unlink()  # the nodes get only /etc/slurm
        yield cluster, before, job
        cluster.run("scancel", "--user=root")


def shown(cluster, host):
    fields = dict(re.findall(r"(\w+)=(\S*)", cluster.out("scontrol", "show", "node", host).replace("(null)", "")))
    keys = (
        "CPUTot",
        "Sockets",
        "AvailableFeatures",
        "NodeAddr",
        "Port",
        "RealMemory",
        "MemSpecLimit",
        "TmpDisk",
        "CpuBind",
    )
    return {key: fields.get(key) for key in (*keys, "Weight")} | {"Gres": re.sub(r"\(.*?\)", "", fields["Gres"])}


def test_the_nodes_change_only_in_what_the_policy_asks_for(converted):
    cluster, before, job = converted
    before["gpu1"]["Gres"] = "gpu:a100:4,nvme:800"
    before["old1"] |= {"Gres": "gpu:a100:4,shard:a100:16", "Weight": "2"}
    assert {host: shown(cluster, host) for host in HOSTS} == before
    assert set(cluster.node_states()) <= {"idle", "mixed"}
    assert cluster.out("squeue", "-ho%T", "-j", job) == "RUNNING"
    assert "specified more than once" not in re.sub(".*Prolog.*", "", cluster.log())
    assert not (cluster.folder / "var-log/rverify-slurm.log").exists()


def test_the_sites_settings_hold_and_mode_load_is_used_where_slurm_has_it(converted):
    cluster, _, _ = converted
    settings = dict(re.findall(r"^(\w+) *= (.*)", cluster.out("scontrol", "show", "config"), re.M))
    balances = {"LL_SHARED_GRES"} if cluster.version >= (23, 11) else set()
    assert set(settings["SelectTypeParameters"].split(",")) == {"CR_CORE_MEMORY", "CR_LLN", *balances}
    assert set(re.findall("affinity|cgroup", settings["TaskPlugin"])) == {"affinity", "cgroup"}


def test_memory_is_still_scheduled(converted):
    cluster, _, _ = converted
    others = running(cluster)
    jobs = [submit(cluster, "-wold1", "--gres=shard:1", "--mem=19G") for _ in range(3)]
    cluster.wait_until(lambda: "Resources" in cluster.out("squeue", "-ho%r"), "a job to wait for memory")
    assert running(cluster) == others + 1
    cluster.run("scancel", *jobs)


def test_jobs_get_their_gpus_the_sites_gres_the_sites_prolog_and_the_policys_nics(converted):
    cluster, _, _ = converted
    script = f"echo $SLURM_JOB_ID $UCX_NET_DEVICES $({OPENING} | wc -l)"
    job, nics, gpus = cluster.out("srun", "-wold1", "--gres=gpu:a100:3", "--mem=1G", "sh", "-c", script).split()
    assert (nics, gpus) == ("mlx5_1:1", "3")
    assert (cluster.folder / "prologs").read_text().split().count(job) == 1
    for host, gres in {"gpu1": "gpu:a100:4,nvme:800", "gpu2": "gpu:volta:3", "cpu1": "nvme:800"}.items():
        cluster.run("srun", f"-w{host}", f"--gres={gres}", "--mem=1G", "true")
