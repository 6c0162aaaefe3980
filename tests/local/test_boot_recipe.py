"""The manual's unit for the boot, under a private instance of systemd that has no other unit."""

import re
import subprocess

import pytest
from support import ROOT, RVERIFY, SYSTEMD, write, xml

pytestmark = pytest.mark.stress


def test_the_unit_keeps_its_jobs_running_and_a_shutdown_interrupts_them(tmp_path, cgroup):
    unit = re.search(r"```ini\n(.*?)```", (ROOT / "docs/recovery.md").read_text(), re.S)[1]
    unit = unit.replace("/usr/local/bin/rverify", RVERIFY).replace(
        "--interrupted", f"--interrupted --state-dir {tmp_path}/state"
    )
    (tmp_path / "units").mkdir()
    write(tmp_path / "units/rverify-rerun@.service", unit)
    for target in ("default", "basic"):
        write(tmp_path / f"units/{target}.target", "[Unit]\n")

    def boot(script):
        """Run a script as the first process of a machine. All that it leaves running is killed."""
        script = f"""
            mount -t tmpfs none /run; mkdir -p /run/systemd/system
            mount -t cgroup2 none /sys/fs/cgroup
            export XDG_RUNTIME_DIR=/run SYSTEMD_UNIT_PATH=$PWD/units RVERIFY_STATE_DIR=$PWD/state
            export SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none
            {SYSTEMD} --user --log-target=console &
            until systemctl --user is-active --quiet default.target 2> /dev/null; do sleep 0.1; done
            {script}
        """
        namespaces = ["unshare", "--cgroup", "--mount", "--net", "--pid", "--kill-child", "--mount-proc"]
        words = ["sh", "-ec", f'echo $$ > {cgroup}/cgroup.procs; exec "$@"', "sh", *namespaces, "sh", "-ec", script]
        return subprocess.run(words, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout

    boot(f"""
        {RVERIFY} init --topology {xml("two-cpu")}
        {RVERIFY} run --detach -- sh -c 'echo $RVERIFY_JOB_ID >> started; sleep 300'
        mkdir gone; cd gone; {RVERIFY} run --detach -- sleep 300; cd ..; rmdir gone
    """)
    said = boot(f"""
        systemctl --user start rverify-rerun@root  # `rerun` exits 1, since it refuses job 2
        until grep -qx 3 started; do sleep 0.1; done
        systemctl --user is-active rverify-rerun@root
        {RVERIFY} jobs --state running | cut -d ' ' -f 1
        systemctl --user stop rverify-rerun@root
        {RVERIFY} why 3
    """)
    assert re.match(r"active\nJOB\n3\njob 3 \(sh\) was interrupted after .*, with exit status 143", said), said
