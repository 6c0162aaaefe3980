"""A confined job keeps its user, mounts, terminal and signals, however it is started."""

import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from confinement_support import as_both, hold
from support import wait_until, write

stress = pytest.mark.stress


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
