"""Under `enforce.devices`, a job can open only its own GPUs' device files, and all else works as before."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from confinement_support import AS_A_USER, CONFINING, REPORTER, Host
from driver_support import Instance, NvidiaCard, build_stand_in, pci, uuid
from flux_support import Flux
from runtime_support import amd_cards, intel_cards, mps_daemon
from support import RVERIFY, codes, limits, wait_until, write, xml

from rverify import Card, Machine, synthesize

stress = pytest.mark.stress
as_both = pytest.mark.parametrize("prefix", [pytest.param((), marks=stress), AS_A_USER], ids=["root", "user"])
CONTROL_FILES = ["nvidia-uvm", "nvidia-uvm-tools", "nvidiactl"]
REPORT_LINE = shlex.join(REPORTER)


@pytest.fixture
def prefix():
    return AS_A_USER


@pytest.fixture
def host(hardware, tmp_path, prefix):
    host = Host(tmp_path)
    host.prefix = prefix
    yield host
    host.kill()


@pytest.fixture
def nvidia(host, hardware):
    """Three NVIDIA cards, whose minors are 7, 6 and 5, under a policy that confines."""
    hardware.nvidia(3)
    host.add_devices("nvidia7", "nvidia6", "nvidia5", *CONTROL_FILES)
    host.init()
    return host


def gpu_files(report):
    return [path for path in report["opens"] if path not in (*CONTROL_FILES, "kfd")]


def add_drm_nodes(host, hardware, card, number):
    for name in (f"card{number}", f"renderD{128 + number}"):
        hardware.write(f"sys/bus/pci/devices/{pci(card)}/drm/{name}/dev")
        host.add_devices(f"dri/{name}")


def hold(host, *flags):
    """Start a job that runs until its input is closed."""
    words = host.words("run", *flags, "--", "sh", "-c", "echo up; exec cat")
    holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout.readline() == b"up\n"
    return holder


def states(host):
    return [job["state"] for job in host.ask("jobs", "--all")["jobs"]]


# Which files a job has, and its masks


@as_both
def test_nvidia(nvidia, hardware):
    for card in range(3):
        add_drm_nodes(nvidia, hardware, card, card)
        nvidia.add_link(f"dri/by-path/pci-{pci(card)}-render", f"../renderD{128 + card}")
        nvidia.add_link(f"char/195:{7 - card}", f"../nvidia{7 - card}")
    nvidia.add_devices("nvidia0", "dri/card9")  # cards that the topology does not have
    nvidia.add_devices("video/first", same_as="nvidia7")
    nvidia.add_devices("video/second", same_as="nvidia6")
    nvidia.add_devices("infiniband/uverbs0", "fuse")
    listed, report = nvidia.shell(f"ls /dev/dri/by-path; {REPORT_LINE}", "--gpus", 1).splitlines()
    assert listed == f"pci-{pci(1)}-render"
    report = json.loads(report)
    own = ["char/195:6", f"dri/by-path/{listed}", "dri/card1", "dri/renderD129", "nvidia6", "video/second"]
    assert report["opens"] == sorted([*own, *CONTROL_FILES, "infiniband/uverbs0", "fuse"])
    assert report["env"] == {"CUDA_VISIBLE_DEVICES": "0", "NVIDIA_VISIBLE_DEVICES": uuid(1)}


def test_several_gpus_and_none(nvidia):
    report = nvidia.report("-g", 2, "--gpus", "0,2")
    assert (gpu_files(report), report["env"]["CUDA_VISIBLE_DEVICES"]) == (["nvidia5", "nvidia7"], "0,1")
    report = nvidia.report("-g", 0)
    assert (gpu_files(report), report["env"]["CUDA_VISIBLE_DEVICES"]) == ([], "-1")


@stress
def test_indexes_keep_the_order_of_the_tasks(host, hardware):
    amd_cards(hardware, 4)
    hardware.kfd_has((2, 0), (3, 0), (0, 0), (1, 0))  # ROCr counts the second socket's cards first
    host.rverify("init")
    flags = ("--tasks", 2, "--cores", 1, "--gpus", "1,3")
    assert host.report(*flags)["env"]["ROCR_VISIBLE_DEVICES"] == "3,1"
    host.init()
    assert host.report(*flags)["env"]["ROCR_VISIBLE_DEVICES"] == "1,0"


@stress
def test_jobs_that_share_a_gpu_and_a_gpu_that_is_disabled(nvidia):
    nvidia.init(nodes=[{"gpus": [{"enabled": False}, {"ids": 2, "enabled": True, "max_sessions": 2}]}])
    with hold(nvidia):
        report = nvidia.report("--gpu-memory", "1G")
    assert gpu_files(report) == ["nvidia5"]
    assert report["env"]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=1024M"


def test_mig(host, hardware):
    instances = (Instance(1, "1g.5gb"), Instance(2, "1g.5gb"))
    hardware.nvidia(2, gpu0={"mig": instances})
    add_drm_nodes(host, hardware, 0, 0)
    host.add_devices("nvidia7", "nvidia6", *(f"nvidia-caps/nvidia-cap{minor}" for minor in (1, 2, 957, 958, 966, 967)))
    host.init()
    # As the real one does, NVML lists only the instance that the job can open.
    own_view = write(host.folder / "own-view", "\n".join(NvidiaCard(0, mig=instances[1:]).lines()) + "\n")
    inside = f"export STAND_IN_NVML={own_view}; {REPORT_LINE}; {RVERIFY} check --json; {RVERIFY} status >/dev/null"
    report, checked = host.shell(inside, "--gpus", 1).split("\n", 1)
    report = json.loads(report)
    assert report["opens"] == ["nvidia-caps/nvidia-cap966", "nvidia-caps/nvidia-cap967", "nvidia7"]
    assert report["env"]["CUDA_VISIBLE_DEVICES"] == instances[1].uuid(0)
    assert codes(json.loads(checked)) == {}
    assert "gpu-lost" not in host.rverify("events").stdout


def test_amd_partitions(host, hardware):
    amd_cards(hardware, 2, partitions=2)
    for number in range(4):
        host.add_devices(f"dri/card{number}", f"dri/renderD{128 + number}")
        hardware.write(f"sys/class/drm/renderD{128 + number}/device/drm/card{number}/dev")
    host.add_devices("kfd")
    host.init()
    report, checked = host.shell(f"{REPORT_LINE}; {RVERIFY} check --json", "--gpus", 3).split("\n", 1)
    report = json.loads(report)
    assert report["opens"] == ["dri/card3", "dri/renderD131", "kfd"]
    assert report["env"] == {"ROCR_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "0", "AMD_VISIBLE_DEVICES": "3"}
    assert codes(json.loads(checked)) == {}


def test_intels_tiles_share_a_file(host, hardware):
    intel_cards(hardware, 2, tiles=2)
    for card in range(2):
        add_drm_nodes(host, hardware, card, card)
    host.init()
    report, checked = host.shell(f"{REPORT_LINE}; {RVERIFY} check --json", "--gpus", 3).split("\n", 1)
    report = json.loads(report)
    assert (report["opens"], report["env"]) == (["dri/card1", "dri/renderD129"], {"ZE_AFFINITY_MASK": "1"})
    assert codes(json.loads(checked)) == {}


@stress
def test_mixed_vendors(host, hardware):
    cards = [Card(0, vendor, "Bare", bare=True) for vendor in ("nvidia", "amd", "amd")]
    write(hardware.folder / "hwloc.xml", synthesize(Machine(1, 2, cards=cards)))
    hardware.nvml_says(NvidiaCard(0))
    hardware.kfd_has((1, 0), (2, 0))
    for card in (1, 2):
        hardware.on_bus(card, "0x1002", "amdgpu")
        add_drm_nodes(host, hardware, card, card - 1)
    host.add_devices("nvidia7")
    host.init()
    assert gpu_files(host.report("--resource", "nvidia")) == ["nvidia7"]
    (last_amd,) = (gpu["id"] for gpu in host.ask("show")["gpus"] if gpu["pci"] == pci(2))
    report = host.report("--gpus", last_amd)
    assert gpu_files(report) == ["dri/card1", "dri/renderD129"]
    assert (report["env"]["ROCR_VISIBLE_DEVICES"], report["env"]["CUDA_VISIBLE_DEVICES"]) == ("0", "-1")


@stress
def test_a_jetson(host, hardware):
    hardware.hwloc_sees(0)
    hardware.write("dev/nvgpu/igpu0/ctrl")
    files = ["dri/renderD128", "nvgpu/igpu0/as", "nvgpu/igpu0/ctrl", "nvhost-gpu"]
    host.add_devices(*files, "nvmap")
    host.init()
    assert host.report()["opens"] == [*files, "nvmap"]
    assert host.report("-g", 0)["opens"] == ["nvmap"]


@stress
def test_the_minor_of_this_boot_counts_and_not_a_dumps(nvidia, hardware):
    dump = write(nvidia.folder / "dump.xml", nvidia.rverify("dump").stdout.replace("/dev/nvidia6", "/dev/nvidia5"))
    nvidia.init("--topology", dump)
    assert gpu_files(nvidia.report("--gpus", 1)) == ["nvidia6"]


@stress
@pytest.mark.parametrize(("served", "is_client"), [(None, True), ("1,2", True), ("0", False)])
def test_under_an_mps_daemon(nvidia, monkeypatch, served, is_client):
    nvidia.prefix = ()  # a user in a namespace could not read the daemon's mask
    with mps_daemon(nvidia.folder / "mps", served) as variables:
        monkeypatch.setenv(*variables.popitem())
        env = nvidia.report("--gpus", 1)["env"]
    assert env["CUDA_VISIBLE_DEVICES"] == uuid(1)
    assert (env["CUDA_MPS_PIPE_DIRECTORY"] != "/nonexistent") == is_client


@stress
def test_within_a_job_a_daemons_mask_still_counts_the_whole_node(nvidia, monkeypatch):
    nvidia.prefix = ()
    with mps_daemon(nvidia.folder / "mps", "2") as variables:
        monkeypatch.setenv(*variables.popitem())
        env = nvidia.report("--gpus", 2, "--", RVERIFY, "run")["env"]
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_MPS_PIPE_DIRECTORY"]) == (uuid(2), str(nvidia.folder / "mps"))


@stress
def test_nvidia_uvm_is_made_before_the_job_starts(nvidia, monkeypatch):
    os.unlink(f"{nvidia.dev}/nvidia-uvm")
    write(nvidia.folder / "nvidia-modprobe", '#!/bin/sh\necho "$@" > /dev/nvidia-uvm').chmod(0o755)
    monkeypatch.setenv("PATH", str(nvidia.folder), prepend=":")
    assert nvidia.shell("cat /dev/nvidia-uvm") == "-u -c 0\n"


# The rest of the job's surroundings


@as_both
def test_the_rest_of_the_process_is_as_without_confinement(nvidia):
    script = """
        id -u; id -g; umask; pwd; ulimit -a | grep -v locks; grep -E '^(Cap|SigBlk|Cpus_allowed:)' /proc/self/status
        grep SigIgn /proc/self/status | tail -c 8  # without the two signals of glibc's own
        ls /proc/self/fd; head -c 3 /dev/zero | wc -c; echo piped | cat /dev/stdin; cat /dev/shm/before
        grep -c 'locks  *[0-9]\\{19\\}' /proc/self/limits; "$0" -Sc 'import os; os.openpty()'
    """
    write(Path(nvidia.dev, "shm/before"), "shared")
    words = ("run", "--cores", 1, "--", "sh", "-ec", script, sys.executable)
    confined = nvidia.rverify(*words).stdout
    nvidia.rverify("init")
    assert confined == nvidia.rverify(*words).stdout
    assert "shared" in confined


@stress
def test_a_containers_root_gains_no_capability(nvidia):
    nvidia.prefix = ("setpriv", "--bounding-set=-sys_admin,-mknod")
    outside = nvidia.run(*nvidia.prefix, "grep", "^Cap", "/proc/self/status").stdout
    assert nvidia.shell("grep ^Cap /proc/self/status; test ! -e /dev/nvidia7", "--gpus", 1) == outside


@as_both
def test_mounts_come_in_and_none_goes_out(nvidia, prefix):
    before = nvidia.run("cat", "/proc/self/mountinfo").stdout
    later = nvidia.folder / "later"
    later.mkdir()
    script = f"readlink /proc/self/ns/user; read _; cat {later}/file"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(nvidia.words("run", "--", "sh", "-ec", script), **pipes) as job:
        is_in_first_namespace = job.stdout.readline().strip() == os.readlink("/proc/self/ns/user")
        assert is_in_first_namespace == (prefix == ())
        assert nvidia.run("cat", "/proc/self/mountinfo").stdout == before
        nvidia.run("sh", "-ec", f"mount -t tmpfs tmpfs {later}; echo mounted > {later}/file")
        assert job.communicate("\n")[0] == "mounted\n"


@as_both
def test_no_other_path_in_dev_leads_to_another_gpu(nvidia):
    nvidia.add_devices("dri/renderD128")
    nvidia.enter.append("--wd=" + nvidia.dev)
    script = """
        for path in nvidia7 /dev/.rverify/outer/nvidia7 /dev/.rverify/outer/dri/renderD128; do test ! -c $path; done
        mknod /dev/nvidia7 c 60 0 || true; test ! -e /dev/nvidia7; test -c nvidia6
    """
    nvidia.shell(script, "--gpus", 1)


def test_commands_that_cannot_run(nvidia):
    script = write(nvidia.folder / "script", "echo no interpreter; test ! -e /dev/nvidia7; exit $((7 + $?))")
    script.chmod(0o755)
    assert nvidia.rverify("run", "--gpus", 1, "--", script, status=7).stdout == "no interpreter\n"
    write(script, "#!/nonexistent\n")
    assert "command not found" in nvidia.rverify("run", "--", script, status=127).stderr
    write(script, f"#!{nvidia.folder}\n")
    assert "Permission denied" in nvidia.rverify("run", "--", script, status=126).stderr


@as_both
def test_the_terminal_and_its_signals(nvidia):
    script = "import os, time; os.open('/dev/tty', 0); print(os.ttyname(0), flush=True); time.sleep(300)"
    master, slave = pty.openpty()
    words = ["setsid", "--ctty", *nvidia.words("run", "--", sys.executable, "-c", script)]
    with subprocess.Popen(words, stdin=slave, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        assert run.stdout.readline().decode().strip() == os.ttyname(slave)
        os.write(master, b"\x03")
        assert run.wait(60) == -signal.SIGINT
    os.close(master)
    os.close(slave)


@stress
def test_ctrl_z_stops_the_lines_of_a_list(nvidia):
    lines = write(nvidia.folder / "lines", "echo $$ $PPID; exec sleep 300\n")
    master, slave = pty.openpty()
    shell = ["setsid", "--ctty", "bash", "-mc", f"{shlex.join(nvidia.words('run', '--each', lines))}; read; fg"]
    with subprocess.Popen(shell, stdin=slave, stdout=subprocess.PIPE, stderr=slave) as bash:
        line, run = map(int, bash.stdout.readline().split())

        def is_stopped():
            return Path(f"/proc/{line}/stat").read_text().rpartition(")")[2].split()[0] == "T"

        assert os.getpgid(line) == line
        os.write(master, b"\x1a")
        wait_until(is_stopped)
        os.write(master, b"\n")
        wait_until(lambda: not is_stopped())
        os.kill(run, signal.SIGTERM)
        assert bash.wait(60) == 143
    os.close(master)
    os.close(slave)


@stress
def test_signals_are_passed_on_and_cancel_finds_an_orphan(nvidia):
    with hold(nvidia) as holder:
        holder.terminate()
        assert holder.wait(60) == 143
    orphan = int(nvidia.shell("setsid env -i sleep 300 <&- >&- 2>&- & echo $!"))
    (job,) = nvidia.ask("status")["jobs"]
    nvidia.rverify("cancel", job["id"])
    wait_until(lambda: not nvidia.ask("status")["jobs"])
    assert not os.path.exists(f"/proc/{orphan}/cwd")


@stress
def test_detached_jobs_lists_retries_and_reruns(nvidia):
    job = nvidia.shell("echo /dev/nvidia?; false", "--detach", "--retries", 1, "--gpus", 1).strip()
    nvidia.rverify("wait", job, status=1)
    assert nvidia.rverify("logs", job).stdout.split().count("/dev/nvidia6") == 2
    again = nvidia.rverify("rerun", job).stdout.strip()
    nvidia.rverify("wait", again, status=1)
    assert nvidia.rverify("logs", again).stdout.startswith("/dev/nvidia6\n")
    gate = nvidia.folder / "gate"
    line = (
        f"echo /dev/nvidia? $CUDA_VISIBLE_DEVICES | tee -a {gate}; until [ $(wc -l < {gate}) = 3 ]; do sleep 0.1; done"
    )
    said = nvidia.rverify("run", "--each", "-", input=f"{line}\n" * 3).stdout
    assert sorted(said.splitlines()) == [f"/dev/nvidia{minor} 0" for minor in (5, 6, 7)]


# Which policy decides


@stress
def test_a_callers_policy_can_only_switch_it_on(nvidia):
    off = write(nvidia.folder / "off.yaml", {"enforce": {"devices": False}})
    assert gpu_files(nvidia.report("--policy", off, "--gpus", 1)) == ["nvidia6"]
    on = write(nvidia.folder / "on.yaml", CONFINING)
    assert gpu_files(nvidia.report("--policy", on, "--gpus", 1, "--state-dir", nvidia.folder / "new")) == ["nvidia6"]
    nvidia.rverify("init")
    assert len(gpu_files(nvidia.report())) == 3
    assert gpu_files(nvidia.report("--policy", on, "--gpus", 1)) == ["nvidia6"]


@stress
@pytest.mark.parametrize("is_confined", [True, False])
def test_the_policy_at_the_start_decides(nvidia, is_confined):
    nvidia.init(enforce={"devices": not is_confined})
    with hold(nvidia, "--gpus", 1):
        job = nvidia.rverify("run", "--detach", "--gpus", 1, "--", *REPORTER).stdout.strip()
        nvidia.init(enforce={"devices": is_confined})
    nvidia.rverify("wait", job)
    report = json.loads(nvidia.rverify("logs", job).stdout)
    expected = (1, "0") if is_confined else (3, "1")
    assert (len(gpu_files(report)), report["env"]["CUDA_VISIBLE_DEVICES"]) == expected


LEASE = """
import json, os, subprocess, sys, rverify
with rverify.lease(gpus=int(sys.argv[1])) as held:
    print(json.dumps(held.gpus), flush=True)
    subprocess.run(sys.argv[2:], env=held.env, check=True)
"""


def lease_report(output):
    """Return a lease's GPUs, the GPUs' files that its child opens, and that child's mask."""
    held, report = map(json.loads, output.splitlines())
    return (held, gpu_files(report), report["env"]["CUDA_VISIBLE_DEVICES"])


@stress
def test_a_lease_is_not_confined(nvidia):
    said = nvidia.run(sys.executable, "-c", LEASE, 1, *REPORTER).stdout
    assert lease_report(said) == ([1], ["nvidia5", "nvidia6", "nvidia7"], "1")


# Commands within a job


@as_both
def test_a_run_within_a_job(nvidia):
    inner = (RVERIFY, "run", "--gpus", 2, "--", "sh", "-ec", f"{REPORT_LINE}; {RVERIFY} check --json")
    report, checked = nvidia.rverify("run", "-g", 2, "--gpus", "1,2", "--", *inner).stdout.split("\n", 1)
    report = json.loads(report)
    assert (report["job"], gpu_files(report), report["env"]["CUDA_VISIBLE_DEVICES"]) == ("1.1", ["nvidia5"], "0")
    checked = json.loads(checked)
    assert (checked["findings"], checked["allocation"][0]["gpus"], len(checked["chain"])) == ([], "2", 2)


@as_both
def test_the_children_of_a_job_without_gpus_take_their_own(nvidia, hardware):
    hardware.nvml_says(NvidiaCard(0, ecc=2), NvidiaCard(1, used=15 << 30), NvidiaCard(2))
    child = f"{RVERIFY} run -- sh -ec {shlex.quote(f'{REPORT_LINE}; test ! -c /dev/.rverify/outer/nvidia7')}"
    script = f"{RVERIFY} run -g 0 -- {child}; {REPORT_LINE}"
    of_child, of_driver = map(json.loads, nvidia.shell(script, "-g", 0).splitlines())
    assert (of_child["job"], gpu_files(of_child), of_child["env"]["CUDA_VISIBLE_DEVICES"]) == ("3", ["nvidia5"], "0")
    assert gpu_files(of_driver) == []


@stress
def test_leases_within_a_job(nvidia):
    leasing = ("--", sys.executable, "-c", LEASE, 2, *REPORTER)
    said = nvidia.rverify("run", "-g", 2, "--gpus", "1,2", *leasing).stdout
    assert lease_report(said) == ([2], ["nvidia5", "nvidia6"], "1")
    said = nvidia.rverify("run", "-g", 0, *leasing).stdout
    assert lease_report(said) == ([2], ["nvidia5", "nvidia6", "nvidia7"], "2")
    with_thread = "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()" + LEASE
    done = subprocess.run(nvidia.words("run", "-g", 0, "--", sys.executable, "-c", with_thread, 2), capture_output=True)
    assert b"Take the first lease before any thread starts" in done.stderr


@stress
@pytest.mark.parametrize("gpu_count", [0, 1])
def test_commands_within_a_job_leave_the_shared_state_alone(nvidia, hardware, gpu_count):
    for card in range(3):
        hardware.nvidia_kernel_has(card)
    hardware.nvml_says(NvidiaCard(0, ecc=2), NvidiaCard(1), NvidiaCard(2))
    nvidia.init()
    files = [hardware.folder / "state" / name for name in ("node.json", "health.json")]
    before = [file.read_text() for file in files]
    own_view = write(nvidia.folder / "own-view", "\n".join(NvidiaCard(1).lines()) + "\n" if gpu_count else "")
    script = f"""
        export STAND_IN_NVML={own_view}
        {RVERIFY} check; {RVERIFY} status; {RVERIFY} doctor --hardware-only --forget-removed
        {RVERIFY} init {nvidia.folder}/policy.yaml
    """
    said = nvidia.shell(script, "-g", gpu_count, "--gpus", 1)
    assert "the confinement of job 1 (enforce.devices)" in said
    assert "gpu-lost" not in said + nvidia.rverify("events").stdout
    assert [file.read_text() for file in files] == before


@stress
def test_check_names_a_mask_that_was_overwritten(nvidia):
    said = nvidia.shell(f"CUDA_VISIBLE_DEVICES=1 {RVERIFY} check --json", "--gpus", 1, status=1)
    assert "env-mismatch" in codes(json.loads(said))


@pytest.mark.flux
def test_flux_within_a_job(nvidia):
    task = f"{REPORT_LINE}; {RVERIFY} check --json"
    start = (RVERIFY, "flux", "start", "--", "flux", "run", "-n1", "-g2", "sh", "-ec", task)
    report, checked = nvidia.rverify("run", "-g", 2, "--gpus", "1,2", "--", *start).stdout.split("\n", 1)
    assert json.loads(report)["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    checked = json.loads(checked)
    assert (codes(checked), checked["allocation"][0]["gpus"]) == ({}, "1-2")


def check_under_manager(host, launch):
    """Return a confined job's report and its `check`, where `launch` runs a command in a job with three GPUs."""
    policy = write(host.folder / "on.yaml", CONFINING)
    variables = [f"{name}={os.environ[name]}" for name in ("LD_LIBRARY_PATH", "STAND_IN_NVML", "HWLOC_XMLFILE")]
    task = f"{REPORT_LINE}; {RVERIFY} check --json; {RVERIFY} run -- {REPORT_LINE} >&2"
    run = host.words(
        "run", "--state-dir", host.folder / "inner", "--policy", policy, "--gpus", 2, "--", "sh", "-ec", task
    )
    done = launch("env", *variables, f"RVERIFY_STATE_DIR={host.folder}/inner", *run)
    report, checked = done.stdout.split("\n", 1)
    for each in map(json.loads, (report, done.stderr.splitlines()[-1])):
        assert (gpu_files(each), each["env"]["CUDA_VISIBLE_DEVICES"]) == (["nvidia5"], "0")
    checked = json.loads(checked)
    assert (codes(checked), checked["allocation"][0]["gpus"]) == ({}, "2")
    return [label.split()[0] for label in checked["chain"]]


def test_within_a_job_of_flux(nvidia, flux_instance):
    flux = Flux(flux_instance(write(nvidia.folder / "dump.xml", nvidia.rverify("dump").stdout)))
    nvidia.prefix = ("setpriv", "--bounding-set=-sys_admin")  # Flux knows only root, and this needs a user namespace
    assert check_under_manager(nvidia, lambda *words: flux.run("flux", "run", "-n1", "-g3", *words)) == ["Flux", "job"]


def test_within_a_job_of_slurm(nvidia, slurm_cluster):
    cluster = slurm_cluster(write(nvidia.folder / "dump.xml", nvidia.rverify("dump").stdout), nodes=1)
    nvidia.prefix = ("setpriv", "--bounding-set=-sys_admin")
    nvidia.enter = nvidia.words_to_enter_a_copy()  # the cluster's own namespaces do not show the host's
    assert check_under_manager(nvidia, lambda *words: cluster.run("srun", "--gres=gpu:3", *words)) == ["Slurm", "job"]


# Jobs that cannot be confined

# The limit is that of a user namespace of the test's own, in which the caller then has no capability.
_FORBID = 'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-all "$@"'
WITHOUT_USER_NAMESPACES = ("unshare", "--map-root-user", "sh", "-ec", _FORBID, "-")


def test_where_a_sysctl_forbids_namespaces(nvidia):
    nvidia.prefix = WITHOUT_USER_NAMESPACES
    cure = "user.max_user_namespaces=0. Have root run: sysctl user.max_user_namespaces="
    assert cure in nvidia.init().stderr
    for words in (["--", "echo", "ran"], ["--each", "-"]):
        done = nvidia.rverify("run", *words, input="echo ran\n", status=2)
        assert (done.stdout, cure in done.stderr) == ("", True)
    assert states(nvidia) == []


@stress
def test_under_a_seccomp_filter(nvidia, tmp_path):
    build_stand_in("local/refuse_unshare.c", tmp_path / "refuse.so")
    with hold(nvidia, "--gpus", 0):
        nvidia.prefix = (*AS_A_USER, "env", f"LD_PRELOAD={tmp_path}/refuse.so")
        for flags in (["--gpus", 0], ["--gpus", 1], ["--detach"]):  # one would wait, and one starts at once
            done = nvidia.rverify("run", *flags, "--", "echo", "ran", status=2)
            assert (done.stdout, "under a seccomp filter" in done.stderr) == ("", True)
        assert states(nvidia) == ["running", "failed", "failed"]
        assert [len(gpu["jobs"]) for gpu in nvidia.ask("status")["gpus"]] == [1, 0, 0]


def test_a_gpu_whose_files_are_not_known(host):
    assert "no driver names the device files of GPU 0" in host.init("--topology", xml("two-cpu")).stderr
    done = host.rverify("run", "--", "echo", "ran", status=2)
    assert (done.stdout, "no driver names the device files of GPU 0" in done.stderr) == ("", True)
    assert "GPU 0" not in host.init(nodes=[{"gpus": [{"ids": 0, "enabled": False}]}]).stderr


@stress
def test_a_dump_of_another_machine_and_a_policy_that_comes_during_the_wait(host, tmp_path):
    dump = write(tmp_path / "dump.xml", synthesize(Machine(1, 2, cards=[Card(0, "nvidia", "A100", mig=["1g.5gb"])])))
    host.add_devices("nvidia0")
    host.rverify("init", write(tmp_path / "free.yaml", limits(1)), "--topology", dump)
    with hold(host):
        job = host.rverify("run", "--detach", "--", "echo", "ran").stdout.strip()
        host.init()
    host.rverify("wait", job, status=2)
    log = host.rverify("logs", job).stdout
    assert f"job {job} does not start" in log
    assert "this machine has no /dev/nvidia-caps/nvidia-cap12 for GPU 0" in log
    assert "ran" not in log.split()
    assert host.ask("status")["jobs"] == []
