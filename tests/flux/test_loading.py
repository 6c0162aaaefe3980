"""The plugins belong to the instance, run with and without Fluxion, and never stop a Flux."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from flux_support import joined, needs_flux, needs_two_cpus, with_fluxion, without_fluxion
from support import ROOT, RVERIFY, limits, reported, rverify, write, xml

from rverify.plugins.fluxcore.load_paths import LOAD_DIR

pytestmark = needs_flux
UNBOUND = "-ocpu-affinity=off"  # without the plugins, Flux binds to a simulated node's CPUs
CHECKED_MASK = f"{RVERIFY} check >&2 && printenv CUDA_VISIBLE_DEVICES"


def scheduler_in(module_list):
    (line,) = (line for line in module_list.splitlines() if "sched" in line.split()[-1].split(","))
    return line.split()[0]


@needs_two_cpus
@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize(
    ("modprobe", "theirs"), [(without_fluxion, "sched-simple"), (with_fluxion, "sched-fluxion-qmanager")]
)
def test_a_verified_nested_gpu_job(start, modprobe, theirs, ours):
    flux = start("two-cpu", scheduler=ours, env=modprobe())
    script = flux.script("inner.sh", f"flux module list > modules; flux run -g3 sh -c '{CHECKED_MASK}'")
    assert len(flux.flux("alloc", "-n1", "-c1", "-g3", "sh", script).split(",")) == 3
    assert scheduler_in((flux.instance.folder / "modules").read_text()) == ("sched-rverify" if ours else theirs)


@pytest.mark.parametrize("options", [[], ["-g1"], ["-g1", "--gpu-sessions=1"]])
def test_a_fluxion_child_without_the_plugins_starts_in_any_job(start, options):
    flux = start("two-socket", policy=limits(2), env=with_fluxion())
    script = "flux run true && flux module list"
    only_fluxion = f"--env=FLUX_MODPROBE_PATH_APPEND={with_fluxion().get('FLUX_MODPROBE_PATH_APPEND', '')}"
    modules = flux.flux("alloc", "-n1", *options, only_fluxion, "sh", "-c", script)
    assert scheduler_in(modules) == "sched-fluxion-qmanager"


def test_our_scheduler_in_a_child_of_a_fluxion_that_has_no_plugins(start):
    flux = start("two-socket", plugins=False, env=with_fluxion())
    policy = write(flux.instance.folder / "gpus.yaml", limits(4))
    inner = flux.script("inner.sh", f"flux run -g1 --gpu-sessions=4 sh -c '{CHECKED_MASK}'")
    flux.start("-n1", "-g1")
    line = f'eval "$({RVERIFY} flux env)"; flux alloc -n1 -g1 {UNBOUND} --conf=rverify.policy-file={policy} sh {inner}'
    mask = flux.out("sh", "-ec", line)
    assert mask == flux.r(flux.flux("job", "last"))["execution"]["R_lite"][0]["children"]["gpu"]


def test_a_scrubbed_environment_stays_empty(start):
    flux = start("two-socket")
    spec = json.loads(flux.flux("run", "--dry-run", "--env=-*", "true"))
    assert not spec["attributes"]["system"].get("environment")
    assert "fluxcore" not in flux.flux("run", "--env=-*", "/usr/bin/env")


@pytest.mark.parametrize("ours", [True, False])
def test_a_child_with_a_scrubbed_environment_has_its_parents_plugins(start, ours):
    flux = start("l3-scrambled", scheduler=ours, env=without_fluxion())
    inner = f"flux run -g3 --gpu-max-hca=1 {RVERIFY} check >&2 && flux module list"
    scrubbed = ("--env=-*", "--env=PATH", "--env=FLUX_MODPROBE_PATH")
    modules = flux.flux("alloc", "-n1", "-c2", "-g3", *scrubbed, "sh", "-c", inner)
    assert scheduler_in(modules) == ("sched-rverify" if ours else "sched-simple")


def test_flux_executor_submits_shared_gpu_tasks(start):
    """The manual's example, as it stands there."""
    flux = start("two-socket", policy=limits(4, mode="pack"))
    example = (ROOT / "docs/flux-jobs.md").read_text().partition("```python\n")[2].partition("```")[0]
    write(flux.instance.folder / "task.sh", "#!/bin/sh\necho $CUDA_VISIBLE_DEVICES >> masks\n").chmod(0o755)
    flux.flux("python", write(flux.instance.folder / "example.py", example))
    masks = (flux.instance.folder / "masks").read_text().split()
    assert len(masks) == 8
    assert set(masks) <= set("0123")


def test_the_sites_initrc_still_runs(start, tmp_path):
    (tmp_path / "lua.d").mkdir()
    write(tmp_path / "initrc.lua", 'shell.source_rcpath("*.lua")')
    handler = 'function() shell.setenv("NCCL_IB_HCA", "site") end'
    write(
        tmp_path / "lua.d/site.lua", f'plugin.register {{ handlers = {{{{ topic = "shell.init", fn = {handler} }}}} }}'
    )
    flux = start("two-socket", options=[f"-Sconf.shell_initrc={tmp_path / 'initrc.lua'}"])
    said = flux.flux(
        "run", "-g1", "--gpu-max-hca=1", "--env=-*", "/usr/bin/printenv", "CUDA_VISIBLE_DEVICES", "NCCL_IB_HCA"
    )
    assert said.split() == ["0", "site"]


def break_shell_plugin(flux, old, new):
    path = Path(flux.instance.uri.removeprefix("local://") + ".rverify-plugin.lua")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_fault_in_the_shell_plugin_stops_only_a_job_that_would_get_the_wrong_gpu(start):
    flux = start("two-socket", policy=limits(2))
    break_shell_plugin(flux, "local rules = node.rules", "error('planted') local rules = node.rules")
    whole = flux.run("flux", "run", "-g1", "printenv", "CUDA_VISIBLE_DEVICES")
    shared = flux.run("flux", "run", "-g1", "--gpu-sessions=1", "true", check=False)
    assert (whole.stdout, "planted" in whole.stderr) == ("0\n", True)
    assert (shared.returncode, "planted" in shared.stderr) == (1, True)
    break_shell_plugin(flux, "package.preload", "not Lua")
    assert "the shell plugin did not load" in flux.run("flux", "run", "true").stderr


def installed(root, load=LOAD_DIR):
    """The environment in which a stock Flux searches the installed files, as it does its own directories."""
    rverify("flux", "install", "--root", root)
    for stub in root.rglob("*.py"):
        stub.write_text(stub.read_text().replace(str(LOAD_DIR), str(load)))

    def folder(name, up=0):
        return str(next(root.rglob(name)).parents[up])

    return {
        "FLUX_MODPROBE_PATH_APPEND": folder("rverify.toml", 1),
        "FLUX_MODULE_PATH_PREPEND": folder("sched-rverify.py"),
        "FLUX_CLI_PLUGINPATH": folder("rverify_gpu.py"),
    }


def test_flux_install(start, tmp_path):
    planned = reported("flux", "install", "--root", tmp_path, "--dry-run")["files"]
    assert (len(planned), list(tmp_path.iterdir())) == (5, [])
    flux = start("partitions", policy=limits(2), plugins=False, env=installed(tmp_path))
    assert {file["action"] for file in reported("flux", "install", "--root", tmp_path)["files"]} == {"keep"}
    assert flux.flux("run", "-g1", "--gpu-sessions=2", "printenv", "ROCR_VISIBLE_DEVICES") == "0"
    assert flux.ask("status")["gpus"][0]["max_sessions"] == 2
    flux.instance.stop()
    rverify("flux", "install", "--root", tmp_path, "--uninstall")
    assert not [path for path in tmp_path.rglob("*rverify*") if "__pycache__" not in path.parts]


def test_an_installed_rverify_supplies_the_device_mapper(start, tmp_path):
    options = ["--conf=exec.sdexec-constrain-resources=true"]
    flux = start("two-socket", plugins=False, env=installed(tmp_path), options=options)
    flux.flux("module", "load", "sdexec-mapper")
    listed = flux.flux("python", "-c", "import flux; print(flux.Flux().rpc('module.list').get_str())")
    assert str(LOAD_DIR.resolve() / "modules/sdexec-mapper.py") in listed
    flux.flux("module", "remove", "sdexec-mapper")


@pytest.mark.parametrize(
    ("modprobe", "theirs"), [(without_fluxion, "sched-simple"), (with_fluxion, "sched-fluxion-qmanager")]
)
@pytest.mark.parametrize("damage", ["removed", "broken"])
def test_an_installed_rverify_that_is_gone_leaves_a_stock_flux(start, tmp_path, damage, modprobe, theirs):
    if damage == "broken":  # the files that Flux loads are there, and the package is not
        shutil.copytree(LOAD_DIR, tmp_path / "old/plugins/fluxcore/load")
    env = joined(modprobe(), installed(tmp_path / "root", tmp_path / "old/plugins/fluxcore/load"))
    flux = start("two-socket", plugins=False, env=env)
    assert len(flux.flux("run", "-g2", UNBOUND, "printenv", "CUDA_VISIBLE_DEVICES").split(",")) == 2
    assert scheduler_in(flux.flux("module", "list")) == theirs
    assert "without the plugins" in flux.instance.log()


def test_a_drain_service_that_drains_just_as_the_scheduler_loads_leaves_no_drain(start):
    """At a restart the service could drain a node again after the scheduler had undrained it, and it stayed so."""
    flux = start("two-socket")
    flux.rverify("drain", "--gpus", 2)
    late_service = f"""
import flux, runpy
runpy.run_path({str(LOAD_DIR / "bootstrap.py")!r})
from rverify.plugins.fluxcore.drains.enforcer import Enforcer
handle = flux.Flux()
Enforcer(handle, load_time=1, start_time=1).drain_nodes()
print(handle.rpc("resource.status").get()["drain"])
"""
    assert flux.flux("python", "-c", late_service) == "{}"
    assert "sched-rverify is not loaded" in flux.flux("kvs", "eventlog", "get", "resource.eventlog")
    assert flux.flux("run", "-g3", "printenv", "CUDA_VISIBLE_DEVICES") == "0,1,3"


def test_a_bad_setting_is_logged_and_jobs_run_under_the_policy(start):
    flux = start("two-socket", policy=limits(2), options=["--conf=rverify.verify=of"])
    assert flux.flux("run", "-g1", "--gpu-sessions=2", "printenv", "CUDA_VISIBLE_DEVICES") == "0"
    assert "must be drain, warn or off" in flux.flux("dmesg")


def test_flux_env_makes_any_flux_start_load_the_plugins():
    script = f'eval "$({RVERIFY} flux env)"; ' * 2 + "echo $FLUX_CLI_PLUGINPATH; flux start flux module list"
    said = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout
    assert "sched-rverify" in said
    assert ":" not in said.partition("\n")[0]


def test_flux_start_passes_on_the_exit_status():
    rverify("flux", "start", "--topology", xml("two-socket"), "--", "sh", "-c", "exit 7", status=7)
