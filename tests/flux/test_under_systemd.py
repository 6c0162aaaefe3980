"""Real jobs in real device cgroups: Flux's sdexec under a private systemd, on device files that lead to no driver."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from device_cgroup_support import reconfigure
from flux_support import Flux
from support import RVERIFY, SYSTEMD, limits, write, xml

from rverify import load_topology

MACHINE = "l3-scrambled"  # its tree order is not the order of its GPU ids

# The simulated node's CPUs do not exist here, so only devices are constrained.
SITE_MAPPER = """
from flux.sdexec.map import HwlocMapper, ResourceMapper

class Mapper(HwlocMapper):
    def map_cores(self, cores):
        return {"DevicePolicy": "closed"}

    def _discover_gpu_devices(self, address):
        return [f"/dev/shm/card-{address} rw"]

class Unrelated(ResourceMapper):
    def __init__(self, xml, rank):
        super().__init__(rank)

    def map_cores(self, cores):
        return {"DevicePolicy": "closed"}
"""
UNITS = {
    "default.target": "[Unit]\nWants=dbus.service\n",
    "basic.target": "[Unit]\n",
    "dbus.socket": "[Unit]\nDefaultDependencies=no\n[Socket]\nListenStream=/run/bus\n",
    "dbus.service": "[Unit]\nRequires=dbus.socket\n[Service]\n"
    f"ExecStart={shutil.which('dbus-daemon')} --session --address=systemd: --nofork --nopidfile\n",
}
# The first process of the namespaces. Its arguments are `flux start`.
BOOT = """
mount -t tmpfs none /run; mkdir -p /run/systemd/system
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs -o dev none /dev/shm
ip link set lo up
minor=0
for address in {addresses}; do mknod /dev/shm/card-$address c 240 $minor; minor=$((minor + 1)); done
export XDG_RUNTIME_DIR=/run DBUS_SESSION_BUS_ADDRESS=unix:path=/run/bus DBUS_SYSTEM_BUS_ADDRESS=unix:path=/run/bus
SYSTEMD_UNIT_PATH={units} SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none \\
    {systemd} --user --log-target=console < /dev/null >&2 &
until busctl --user status org.freedesktop.systemd1 > /dev/null 2>&1; do sleep 0.1; done
"$@"
"""
# A task's view: the cards that the kernel lets it open, and its mask. `access` consults the device cgroup.
REPORT = """
import glob, json, os
opens = [path.partition("card-")[2] for path in glob.glob("/dev/shm/card-*") if os.access(path, os.R_OK | os.W_OK)]
print(json.dumps([int(os.environ["FLUX_TASK_RANK"]), opens, os.environ.get("ROCR_VISIBLE_DEVICES")]) + "\\n", end="")
"""


def sdbus_environment():
    """The variables with which Flux finds an sdbus module that can talk to systemd."""
    if folder := os.environ.get("RVERIFY_FLUX_SDBUS"):
        return {"FLUX_MODULE_PATH_PREPEND": folder}
    if "+systemd" not in subprocess.check_output(["flux", "version"], text=True):
        pytest.skip(
            "Flux was built without systemd, and RVERIFY_FLUX_SDBUS names no folder with an sdbus.so that has it"
        )
    return {}


@pytest.fixture
def start_confined(cgroup, flux_instance, tmp_path):
    """Start an instance whose jobs run in device cgroups. It ends before `cgroup` is removed."""
    if not all(map(shutil.which, ("dbus-daemon", "busctl", "ip"))):
        pytest.skip("needs dbus-daemon, busctl and ip")
    (tmp_path / "units").mkdir()
    for name, text in UNITS.items():
        write(tmp_path / "units" / name, text)
    write(tmp_path / "site_mapper.py", SITE_MAPPER)
    addresses = " ".join(gpu.pci for gpu in load_topology(xml(MACHINE)).gpus)
    boot = BOOT.format(addresses=addresses, units=tmp_path / "units", systemd=SYSTEMD)
    enter_cgroup = ["sh", "-ec", f'echo $$ > {cgroup}/cgroup.procs; exec "$@"', "sh"]
    unshare = ["unshare", "--cgroup", "--mount", "--net", "--pid", "--kill-child", "--mount-proc"]
    settings = [
        "systemd.enable=true",
        "exec.service=sdexec",
        "exec.sdexec-constrain-resources=true",
        "sdexec.mapper=site_mapper.Mapper",
        f"sdexec.mapper-searchpath={tmp_path}",
    ]

    def start(**options):
        instance = flux_instance(
            xml(MACHINE),
            launcher=[*enter_cgroup, *unshare, "sh", "-ec", boot, "sh"],
            options=[f"--conf={setting}" for setting in settings],
            env=sdbus_environment(),
            **options,
        )
        return Flux(instance)

    return start


def views(flux, *command):
    """For each task of a job: the GPUs that it can open, and those that its mask selects among them."""
    id_of = {gpu.pci: gpu.id for gpu in load_topology(xml(MACHINE)).gpus}
    tasks = []
    for _, addresses, mask in sorted(map(json.loads, flux.flux(*command, sys.executable, "-c", REPORT).splitlines())):
        opens = sorted(id_of[address] for address in addresses)
        tasks.append((opens, [opens[int(entry)] for entry in mask.split(",") if entry.isdigit()]))
    return tasks


def test_a_job_can_open_exactly_its_gpus_whether_shared_or_whole(start_confined):
    flux = start_confined(policy=limits(2))
    flux.rverify("drain", "--gpus", "0-2,4,7")
    assert views(flux, "run") == [([], [])]
    assert views(flux, "run", "-g3") == [([3, 5, 6], [3, 5, 6])]
    assert views(flux, "run", "-g3", "--gpu-sessions=1") == [([3, 5, 6], [3, 5, 6])]

    # Each task selects only the GPU that was booked for it.
    tasks = views(flux, "run", "-n6", "-g1", "--gpu-sessions=1")
    assert [opens for opens, _ in tasks] == [[3, 5, 6]] * 6
    assert sorted(selected for _, selected in tasks) == [[3], [3], [5], [5], [6], [6]]
    flux.flux("run", "-n3", "-g1", "--gpu-sessions=2", RVERIFY, "check")

    # Two jobs on one card at once.
    flux.rverify("drain", "--gpus", "3,6")
    neighbour = flux.flux("submit", "--wait-event=start", "-g1", "--gpu-sessions=1", "sleep", 600)
    assert views(flux, "run", "-g1", "--gpu-fraction=0.5") == [([5], [5])]
    assert views(flux, "run") == [([], [])]
    assert views(flux, "alloc", "-n1", "-g1", "--gpu-sessions=1", "flux", "run", "-g1") == [([5], [5])]
    flux.end(neighbour)


def test_each_node_opens_its_own_shared_gpu(start_confined):
    flux = start_confined(policy=limits(2), brokers=2)
    flux.rverify("drain", "node0", "--gpus", "0-5,7")
    flux.rverify("drain", "node1", "--gpus", "0,2-7")
    assert views(flux, "run", "-N2", "-n2", "-g1", "--gpu-sessions=1") == [([6], [6]), ([1], [1])]


def test_a_job_that_waited_while_the_mapper_was_replaced_does_not_start_blind(start_confined):
    flux = start_confined(policy=limits(2))
    flux.rverify("drain", "--gpus", "0-7")
    job = flux.flux("submit", "-g1", "--gpu-sessions=1", "touch", "ran")
    flux.reason(job)
    reconfigure(flux, "sdexec", mapper="site_mapper.Unrelated")
    flux.rverify("undrain", "--gpus", "0-7")
    assert "site_mapper.Unrelated does not derive from" in flux.run("flux", "job", "attach", job, check=False).stderr
    assert not (flux.instance.folder / "ran").exists()
    assert views(flux, "run") == [([], [])]
