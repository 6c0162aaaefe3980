"""`slurm install`, and the scripts that it writes, run by hand."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from slurm_support import contents, rverify_slurm
from support import write, xml

from rverify import Card, Machine, synthesize


@pytest.fixture
def site(tmp_path):
    """A configuration whose own hooks leave a trace."""
    for name in ("prolog-1", "prolog-2", "task"):
        write(tmp_path / name, f"#!/bin/sh\necho {name}\n").chmod(0o755)
    for gpu in range(4):
        (tmp_path / f"nvidia{gpu}").touch()
    write(tmp_path / "gres.conf", f"Name=gpu File={tmp_path}/nvidia[0-3]\n")
    write(tmp_path / "hooks.conf", f"taskprolog={tmp_path}/task  # ours\r\n")
    write(tmp_path / "slurm.conf", f"Prolog={tmp_path}/prolog-*\nInclude hooks.conf\nNodeName=n Gres=gpu:4")
    return tmp_path


def install(site, *flags, machine="two-socket"):
    places = ("--state-dir", site / "tables", "--log", site / "log")
    done = rverify_slurm("install", site, "--topology", xml(machine), *places, *flags, "--json")
    return json.loads(done.stdout)["files"]


def hook(site, name, **env):
    env = {"PATH": "/usr/bin:/bin", "SLURMD_NODENAME": "n", **env}
    return subprocess.run([site / "rverify" / name], env=env, capture_output=True, text=True)


def test_a_dry_run_changes_nothing_and_uninstall_restores_every_byte(site):
    before = contents(site)
    assert len(install(site, "--dry-run")) == 7
    assert contents(site) == before
    install(site)
    assert {file["action"] for file in install(site)} == {"keep"}
    install(site, "--uninstall")
    assert contents(site) == before


def test_the_sites_scripts_keep_running_and_keep_their_say(site):
    install(site)
    assert hook(site, "prolog").stdout == "prolog-2\nprolog-1\n"
    said = hook(site, "task-prolog", CUDA_VISIBLE_DEVICES="2").stdout.splitlines()
    assert ("export UCX_NET_DEVICES=mlx5_2:1" in said, said[-1]) == (True, "task")
    write(site / "prolog-1", "#!/bin/sh\nexit 3\n")
    assert hook(site, "prolog").returncode == 3


def test_the_task_prolog_keeps_the_users_nics_and_never_sets_a_mask(site):
    write(site / "gres.conf", f"Name=gpu File={site}/nvidia[0-7]\n")
    write(site / "slurm.conf", "Include hooks.conf\nNodeName=n Gres=gpu:8")
    for gpu in range(8):
        (site / f"nvidia{gpu}").touch()
    install(site, machine="l3-scrambled")
    hook(site, "health-check")
    said = hook(site, "task-prolog", ROCR_VISIBLE_DEVICES="1", CUDA_VISIBLE_DEVICES="1").stdout
    beside = ["export HIP_VISIBLE_DEVICES=0", "export RVERIFY_HIP_VISIBLE_DEVICES=0"]
    assert said.split("\n")[:4] == ["unset CUDA_VISIBLE_DEVICES", *beside, "export FI_CXI_DEVICE_NAME=cxi1"]
    said = hook(site, "task-prolog", ROCR_VISIBLE_DEVICES="1", FI_CXI_DEVICE_NAME="mine").stdout
    assert said.splitlines() == [*beside, "task"]


def test_root_hooks_take_nothing_from_the_jobs_environment(site):
    install(site)
    write(site / "json.py", f"open('{site}/loaded', 'w')")
    hostile = {"PYTHONPATH": str(site), "HWLOC_XMLFILE": str(xml("unequal")), "SLURM_JOB_GPUS": f"$(touch {site}/ran)"}
    assert hook(site, "prolog", **hostile).returncode == 0
    assert len(json.loads((site / "tables/n.json").read_text())["gpus"]) == 4
    assert not {"loaded", "ran", "log"} & {path.name for path in site.iterdir()}


def test_our_own_failure_is_logged_and_fails_nothing(site):
    policy = write(site / "policy.yaml", "mode: pack")
    install(site, "--policy", policy, "--timeout", 1)
    write(policy, "mode: [")
    assert hook(site, "prolog").returncode == 0
    assert "drains nothing" in (site / "log").read_text()
    policy.unlink()
    subprocess.run(["mkfifo", policy], check=True)  # reading it never ends
    assert hook(site, "prolog").returncode == 0
    assert "timed out after 1 s" in (site / "log").read_text()


def test_warn_only_logs_a_missing_gpu(site):
    install(site, "--warn-only", machine="unequal")
    assert hook(site, "prolog", SLURM_JOB_ID="1", SLURM_JOB_GPUS="3").returncode == 0
    assert "gpu-missing: Slurm offers GPU 3" in (site / "log").read_text()


def test_a_hook_that_shares_its_line_is_refused(site):
    write(site / "slurm.conf", "Prolog=/a Epilog=/b\n")
    assert "slurm.conf:1: put Prolog on a line of its own" in rverify_slurm("install", site, status=2).stderr


def unhooked(site, *flags):
    findings = json.loads(rverify_slurm("lint", site, "--json", *flags, status=None).stdout)
    return " ".join(each["message"] for each in findings["findings"] if each["code"].startswith("hook"))


def append(path, text):
    path.write_text(f"{path.read_text()}\n{text}\n")


@pytest.mark.parametrize("is_included_first", [False, True])
def test_include_leaves_slurm_conf_alone_and_a_second_run_changes_nothing(site, is_included_first):
    if is_included_first:
        append(site / "slurm.conf", "Include rverify-hooks.conf")
    before = contents(site)
    install(site, "--include")
    assert before.items() <= contents(site).items()
    if not is_included_first:
        assert "End it with: Include rverify-hooks.conf" in unhooked(site)
        append(site / "slurm.conf", "Include rverify-hooks.conf")
    assert {file["action"] for file in install(site, "--include") + install(site)} == {"keep"}
    assert unhooked(site) == ""
    assert hook(site, "task-prolog").stdout.split() == ["task"]
    install(site, "--uninstall")
    assert ("Prolog" in (site / "rverify-hooks.conf").read_text(), unhooked(site)) == (False, "")


def test_include_is_refused_over_an_edited_slurm_conf(site):
    install(site)
    assert "first run with --uninstall" in rverify_slurm("install", site, "--include", status=2).stderr


@pytest.mark.parametrize(
    ("line", "release", "said"),
    [
        ("TaskProlog=/site/new", "24.11", "this TaskProlog comes after rverify's"),
        ("Prolog=/site/new", "22.05", "this Prolog comes after rverify's"),
        ("Prolog=/site/new", "24.11", ""),
        ("HealthCheckInterval=0", "24.11", "no health check runs"),
        ("HealthCheckNodeState=ALLOC,CYCLE", "24.11", "none resumes"),
    ],
)
def test_lint_notices_a_later_line_that_unhooks(site, line, release, said):
    install(site)
    append(site / "slurm.conf", line)
    found = unhooked(site, "--slurm-version", release)
    assert (said in found, bool(found)) == (True, bool(said))


def test_lint_notices_a_slurm_conf_that_was_put_back_and_a_script_that_is_gone(site):
    before = (site / "slurm.conf").read_text()
    install(site)
    (site / "rverify/prolog").chmod(0o644)
    assert "so every job drains its node" in unhooked(site)
    write(site / "slurm.conf", before)
    assert "does not name them for HealthCheckProgram, Prolog, TaskProlog, Epilog" in unhooked(site)


def test_lint_notices_a_site_script_that_changed_under_the_include(site):
    append(site / "slurm.conf", "Include rverify-hooks.conf")
    install(site)
    write(site / "hooks.conf", "TaskProlog=/site/new")
    assert "/site/new does not run" in unhooked(site)


def intel_node(site, lines, partitions):
    cards = [Card(n, "intel", partitions=partitions) for n in (0, 1)]
    write(site / "gres.conf", "".join(f"Name=gpu {line.format(site)}\n" for line in lines))
    write(site / "slurm.conf", f"NodeName=n Gres=gpu:{len(lines)}\n")
    places = ("--state-dir", site / "tables", "--log", site / "log")
    rverify_slurm("install", site, "--topology", write(site / "n.xml", synthesize(Machine(cards=cards))), *places)


@pytest.mark.parametrize("partitions", [1, 2])
@pytest.mark.parametrize(
    ("lines", "hierarchy"),
    [
        (["File={}/nvidia0", "File={}/nvidia1"], "COMPOSITE"),
        ([f"MultipleFiles={{0}}/nvidia{n // 2},{{0}}/task" for n in range(4)], "FLAT"),
    ],
)
def test_intels_hierarchy_follows_gres_conf_whatever_the_dump_has(site, lines, hierarchy, partitions):
    intel_node(site, lines, partitions)
    assert hook(site, "prolog", SLURM_JOB_ID="1", SLURM_JOB_GPUS=str(len(lines) - 1)).returncode == 0
    assert f"export ZE_FLAT_DEVICE_HIERARCHY={hierarchy}" in hook(site, "task-prolog", ZE_AFFINITY_MASK="1").stdout
    assert not (site / "log").exists()


def test_the_policys_nics_bound_those_of_the_task_prolog(site):
    install(site, "--policy", write(site / "policy.yaml", {"nodes": [{"nics": ["mlx5_3"]}]}))
    hook(site, "prolog", SLURM_JOB_ID="1")
    assert "export UCX_NET_DEVICES=mlx5_3:1" in hook(site, "task-prolog", CUDA_VISIBLE_DEVICES="0").stdout


def test_a_node_that_lacks_the_policys_file_gets_its_nics_all_the_same(site):
    rules = [{"hosts": "n", "nics": ["mlx5_3"]}, {"hosts": "other", "nics": ["mlx5_1"]}]
    policy = write(site / "policy.yaml", {"nodes": rules})
    install(site, "--policy", policy)
    policy.unlink()
    hook(site, "prolog", SLURM_JOB_ID="1")
    assert "export UCX_NET_DEVICES=mlx5_3:1" in hook(site, "task-prolog", CUDA_VISIBLE_DEVICES="0").stdout
    assert not (site / "log").exists()


def test_without_a_policy_the_hooks_take_the_nics_of_the_one_that_gres_conf_had(site):
    policy = write(site / "policy.yaml", {"nodes": [{"nics": ["mlx5_3"]}]})
    rverify_slurm("gres-conf", xml("two-socket"), "--hosts", "n", "--policy", policy, "--output-dir", site)
    write(site / "slurm.conf", "Include rverify-nodes.conf\n")
    policy.unlink()
    install(site)
    hook(site, "prolog", SLURM_JOB_ID="1")
    assert "export UCX_NET_DEVICES=mlx5_3:1" in hook(site, "task-prolog", CUDA_VISIBLE_DEVICES="0").stdout


def test_a_flag_that_the_last_installation_had_is_named(site):
    install(site, "--warn-only")
    assert "were installed with --warn-only" in rverify_slurm("install", site, "--dry-run").stderr


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_what_the_site_adds_in_and_after_our_block_stays(site, line_end):
    install(site)
    conf = site / "slurm.conf"
    text = conf.read_text().replace("HealthCheckInterval=300", "HealthCheckInterval=60\nKillWait=5")
    conf.write_bytes(f"{text}MinJobAge=9\n".replace("\n", line_end).encode())
    install(site)
    assert re.findall("^(?:HealthCheckInterval|KillWait)=.*", conf.read_text(), re.M) == [
        "KillWait=5",
        "HealthCheckInterval=60",
    ]
    install(site, "--uninstall")
    kept = ["NodeName=n Gres=gpu:4", "HealthCheckInterval=60", "KillWait=5", "MinJobAge=9"]
    assert conf.read_text().splitlines()[2:] == kept


def test_a_hook_never_calls_itself(site):
    install(site)
    write(site / "slurm.conf", (site / "slurm.conf").read_text().replace("# rverify: end", ""))
    assert "would run itself" in rverify_slurm("install", site, status=2).stderr


@pytest.mark.parametrize("flags", [["--timeout", 5], ["--uninstall"]])
@pytest.mark.parametrize("edited", ["rverify/prolog", "rverify-hooks.conf"])
def test_a_file_of_ours_that_the_site_has_edited_is_backed_up_and_no_other(site, edited, flags):
    install(site, "--include")
    append(site / edited, "# the site's own addition")
    before = (site / edited).read_bytes()
    install(site, "--include", *flags)
    assert {path.name: path.read_bytes() for path in site.rglob("*.bak")} == {
        f"{Path(edited).name}.rverify-1.bak": before
    }


def test_a_script_of_the_sites_that_has_one_of_our_names_is_left_alone(site):
    (site / "rverify").mkdir()
    write(site / "rverify/prolog", "#!/bin/sh\necho mine\n")
    before = contents(site)
    assert "rverify did not write this file" in rverify_slurm("install", site, status=2).stderr
    install(site, "--uninstall")
    assert contents(site) == before


def test_installing_again_makes_a_script_executable_again(site):
    install(site)
    (site / "rverify/prolog").chmod(0o644)
    install(site)
    assert os.access(site / "rverify/prolog", os.X_OK)


@pytest.mark.parametrize(("release", "ran"), [("22.05.8", ["task"]), ("24.05.1", ["prolog-1", "task"])])
def test_of_several_prologs_those_run_that_this_release_ran(site, monkeypatch, release, ran):
    write(site / "slurm.conf", f"Prolog={site}/prolog-1\nProlog={site}/task\nNodeName=n Gres=gpu:4\n")
    write(site / "scontrol", f"#!/bin/sh\necho slurm {release}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{site}:{os.environ['PATH']}")
    install(site, "--warn-only")
    assert hook(site, "prolog").stdout.split() == ran


def test_a_setting_of_the_wrong_type_is_refused(site):
    install(site, machine="unequal")
    settings = site / "rverify/hooks.json"
    write(settings, settings.read_text().replace('"drain": true', '"drain": "false"'))
    assert hook(site, "prolog", SLURM_JOB_ID="1", SLURM_JOB_GPUS="3").returncode == 0
    assert "drain cannot be 'false'" in (site / "log").read_text()


@pytest.mark.parametrize(
    ("minors", "is_constrained", "warns"),
    [("0,1,2", False, False), ("2,0,1", False, True), ("2,0,1", True, False), ("0,1,3", True, True)],
)
def test_uninstall_names_the_nodes_whose_masks_need_the_task_prolog(tmp_path, minors, is_constrained, warns):
    lines = [f"NodeName=g[1-2] Name=gpu File=/dev/nvidia{minor}\n" for minor in minors.split(",")]
    write(tmp_path / "gres.conf", "".join(lines))
    write(tmp_path / "cgroup.conf", f"ConstrainDevices={'yes' if is_constrained else 'no'}\n")
    nodes = "NodeName=g[1-2] Gres=gpu:3\nNodeName=cpu1\n"
    conf = write(tmp_path / "slurm.conf", f"GresTypes=gpu\nTaskPlugin=task/cgroup\n{nodes}")
    rverify_slurm("install", conf)
    assert ("g[1-2]: without the TaskProlog" in rverify_slurm("install", conf, "--uninstall").stderr) == warns
    assert rverify_slurm("install", conf, "--uninstall").stderr == ""


def test_users_can_run_the_task_prolog_whatever_the_admins_umask(tmp_path):
    conf = write(tmp_path / "slurm.conf", "NodeName=cpu1\n")
    umask = os.umask(0o077)
    try:
        rverify_slurm("install", conf)
    finally:
        os.umask(umask)
    assert (tmp_path / "rverify").stat().st_mode & 0o777 == 0o755
    assert "only some users" not in rverify_slurm("lint", conf).stdout
    for path in (tmp_path / "rverify", tmp_path / "rverify/task-prolog"):
        path.chmod(0o750)
        assert f"only some users can run {tmp_path}/rverify/task-prolog" in rverify_slurm("lint", conf).stdout
        path.chmod(0o755)
