"""The files that `slurm install --job-submit` writes, what it leaves of the site's, and what lint says of them."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from slurm_support import contents, do_as_told, rverify_slurm, slurm_json
from support import write, xml

from rverify.plugins.slurm.conf.slurm_conf import SlurmConf

NODES = "NodeName=n1 Gres=gpu:t4:1,shard:t4:16\n"
SCRIPT = "#!/usr/bin/lua\r\n-- caf\udce9 ]] ]=]\r\nfunction slurm_job_submit() return 0 end\r\nreturn slurm.SUCCESS"


@pytest.fixture(autouse=True)
def no_import_check():
    """It starts another Python, and test_install.py covers it."""
    with mock.patch("rverify.cli.commands.slurm.install.require_hooks_can_import"):
        yield


@pytest.fixture
def site(tmp_path):
    """A site whose PluginDir has the files of both Lua plugins."""
    (tmp_path / "lib").mkdir()
    for name in ("job_submit_lua.so", "cli_filter_lua.so"):
        (tmp_path / "lib" / name).touch()
    write(
        tmp_path / "slurm.conf", f"PluginDir={tmp_path}/lib\nSelectType=select/cons_tres\nGresTypes=gpu,shard\n{NODES}"
    )
    write(tmp_path / "gres.conf", "Name=gpu Type=t4 File=/dev/nvidia0\n")
    write(tmp_path / "policy.yaml", {"nodes": [{"gpus": [{"session_memory": "1G"}]}]})
    return tmp_path


def install(site, *flags, **options):
    return rverify_slurm("install", site, "--policy", site / "policy.yaml", "--job-submit", *flags, **options)


def append(path, text):
    with open(path, "ab") as file:
        file.write(text.encode(errors="surrogateescape"))


def replace(path, old, new):
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def lists(site):
    settings = SlurmConf(str(site / "slurm.conf")).settings
    return [settings.get(key) for key in ("grestypes", "jobsubmitplugins", "clifilterplugins")]


def findings(site, *flags):
    """Return the messages of lint, by code."""
    found = slurm_json("lint", site, "--slurm-version=24.11", *flags, status=None)["findings"]
    codes = {each["code"] for each in found}
    return {code: " ".join(each["message"] for each in found if each["code"] == code) for code in codes}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("", ["gpu,shard,vram", "lua", "lua"]),
        ("JobSubmitPlugins=job_submit/lua,pbs", ["gpu,shard,vram", "job_submit/lua,pbs", "lua"]),
        ('jobsubmitplugins = "pbs" CliFilterPlugins=syslog # ours\r\n', ["gpu,shard,vram", "pbs,lua", "syslog,lua"]),
        ("GresTypes=gpu,shard,nic\n#GresTypes=gpu\nInclude site.conf", ["gpu,shard,nic,vram", "throttle,lua", "lua"]),
    ],
)
def test_lists_are_merged_and_everything_is_undone_byte_for_byte(site, lines, expected):
    append(site / "slurm.conf", lines)
    write(site / "site.conf", "JobSubmitPlugins=throttle")
    append(site / "job_submit.lua", SCRIPT)
    before = contents(site)
    assert "would create" in install(site, "--dry-run").stdout
    assert contents(site) == before

    install(site)
    assert lists(site) == expected
    assert install(site).stdout == "nothing to change\n"
    rverify_slurm("install", site, "--uninstall")
    assert contents(site) == before


def test_scripts_come_before_the_lines_that_name_them_and_go_after_them(site):
    def order(*flags):
        names = [
            file["path"].rpartition("/")[2] for file in json.loads(install(site, "--json", *flags).stdout)["files"]
        ]
        return [name for name in names if name.endswith((".lua", ".conf"))]

    assert order()[-1] == "slurm.conf"
    assert order("--uninstall")[0] == "slurm.conf"


def test_with_include_no_conf_file_of_the_sites_changes(site):
    append(site / "slurm.conf", "JobSubmitPlugins=pbs\n")
    conf = (site / "slurm.conf").read_text()
    said = install(site, "--include").stdout
    assert (site / "slurm.conf").read_text() == conf
    assert "End slurm.conf with: Include" in findings(site)["hooks-unhooked"]
    do_as_told(site, said)
    assert (lists(site), findings(site)) == (["gpu,shard,vram", "pbs,lua", "lua"], {})

    replace(site / "slurm.conf", "=pbs", "=pbs,throttle")
    assert "lacks throttle" in findings(site)["hooks-unhooked"]
    install(site)
    assert lists(site)[1] == "pbs,throttle,lua"
    rverify_slurm("install", site, "--uninstall")
    assert lists(site) == ["gpu,shard", "pbs,throttle", None]
    assert not list(site.glob("*.bak"))


@pytest.mark.parametrize("flags", [[], ["--include"]])
@pytest.mark.parametrize("generates_first", [True, False])
def test_gres_conf_before_and_after(site, flags, generates_first):
    """Before, its edits are still to be made, as in the manual. Only gres-conf has the dumps and the policy."""
    write(site / "slurm.conf", f"PluginDir={site}/lib\nGresTypes=gpu\nNodeName=n1 Gres=gpu:3\n")
    write(site / "gres.conf", "Name=gpu File=/dev/nvidia[0-2]\n")

    def generate():
        options = ["--hosts=n1", "--policy", site / "policy.yaml", "--slurm-version=24.11", "--output-dir", site]
        return rverify_slurm("gres-conf", xml("unequal"), *options).stdout

    if generates_first:
        write(site / "policy.yaml", {"nodes": [{"gpus": [{"model": "Synth*", "session_memory": "1G"}]}]})
        do_as_told(site, generate() + rverify_slurm("install", site, "--job-submit", *flags).stdout)
    else:
        do_as_told(site, install(site, *flags).stdout)
        do_as_told(site, generate())
        assert sorted(lists(site)[0].split(",")) == ["gpu", "shard", "vram"]
        assert "submit-plugin-stale" in findings(site)
        install(site, *flags)
    assert sorted(lists(site)[0].split(",")) == ["gpu", "shard", "vram"]
    assert findings(site) == {}
    assert '["shard"]=24,' in (site / "job_submit.lua").read_text()
    assert generate() == "nothing to change\n"

    append(site / "slurm.conf", "NodeName=n2 Gres=nic:1\n")  # which makes gres-conf change its GresTypes
    generate()
    do_as_told(site, rverify_slurm("install", site, "--uninstall").stdout)
    assert sorted(lists(site)[0].split(",")) == ["gpu", "nic", "shard"]
    assert [path.name for path in site.glob("*.conf") if "vram" in path.read_text()] == []


def test_a_script_that_slurm_did_not_load_is_not_switched_on(site):
    append(site / "job_submit.lua", "not even Lua ]] ]=]")
    (site / "job_submit.lua").chmod(0o600)
    assert "Slurm will have to read this file" in install(site, status=2).stderr
    (site / "job_submit.lua").chmod(0o644)
    assert "kept in that file as a comment" in install(site).stderr
    assert "--[==[\n-- rverify: the site's script begins\nnot even Lua" in (site / "job_submit.lua").read_text()
    assert install(site).stdout == "nothing to change\n"
    append(site / "slurm.conf", "JobSubmitPlugins=lua\n")
    install(site)
    assert "--[==[" not in (site / "job_submit.lua").read_text()


def test_a_script_that_replaces_ours_is_noticed_kept_and_left_running(site):
    install(site)
    write(site / "job_submit.lua", "-- the site's new one\n")
    assert "was replaced" in findings(site)["hooks-unhooked"]
    install(site)
    assert (
        "site_script(...)\n-- rverify: the site's script begins\n-- the site's new"
        in (site / "job_submit.lua").read_text()
    )
    assert "lua stays in JobSubmitPlugins" in rverify_slurm("install", site, "--uninstall").stderr
    assert ((site / "job_submit.lua").read_text(), lists(site)) == (
        "-- the site's new one\n",
        ["gpu,shard", "lua", None],
    )


def test_an_edit_of_our_part_gets_a_backup_and_a_lost_marker_stops_everything(site):
    install(site)
    replace(site / "job_submit.lua", "this job could never run", "ask the helpdesk")
    install(site)
    assert "ask the helpdesk" in (site / "job_submit.lua.rverify-1.bak").read_text()
    replace(site / "job_submit.lua", "-- rverify: the site's script ends", "")
    before = contents(site)
    assert "the site's part cannot be told" in install(site, status=2).stderr
    assert contents(site) == before


def test_uninstall_leaves_a_script_where_slurm_conf_still_needs_one(site):
    install(site)
    replace(site / "slurm.conf", "  # rverify added lua to CliFilterPlugins", "")
    rverify_slurm("install", site, "--uninstall")
    assert "function slurm_cli_pre_submit() return slurm.SUCCESS end" in (site / "cli_filter.lua").read_text()
    assert not (site / "job_submit.lua").exists()


def test_installing_without_the_flag_takes_the_plugin_out_and_says_so(site):
    install(site)
    assert "installed with --job-submit" in rverify_slurm("install", site).stderr
    assert (lists(site), list(site.glob("*.lua"))) == (["gpu,shard", None, None], [])


def test_a_slurm_without_lua_is_left_as_it_is(site):
    (site / "lib/cli_filter_lua.so").unlink()
    assert "no cli_filter_lua.so" in install(site).stderr
    assert lists(site) == ["gpu,shard,vram", "lua", None]
    (site / "lib/job_submit_lua.so").unlink()
    assert "cannot load job_submit_lua.so" in findings(site)["hook-missing"]
    rverify_slurm("install", site, "--uninstall")
    before = contents(site)
    assert "slurmctld would not start" in install(site, status=2).stderr
    assert contents(site) == before


@pytest.mark.slurm
def test_without_plugin_dir_sbatch_is_asked(site):
    """The second sbatch is the real one, with a slurm.conf that sends it to a copy of its plugins without Lua's."""
    replace(site / "slurm.conf", f"PluginDir={site}/lib\n", "")
    assert install(site, "--dry-run").stderr == ""

    sbatch = shutil.which("sbatch")
    prefix = Path(sbatch).parent.parent
    plugin_dir = next(
        path for pattern in ("lib*/slurm*", "lib/*/slurm*") for path in prefix.glob(f"{pattern}/auth_munge.so")
    )
    (site / "bin").mkdir()
    for plugin in plugin_dir.parent.glob("*.so"):
        if "lua" not in plugin.name:
            (site / "bin" / plugin.name).symlink_to(plugin)
    write(site / "bin/sbatch", f'#!/bin/sh\necho PluginDir={site}/bin >> "$SLURM_CONF"\nexec {sbatch} "$@"\n').chmod(
        0o755
    )
    assert "Build Slurm with Lua" in install(site, status=2, env={"PATH": str(site / "bin")}).stderr


@pytest.mark.parametrize(
    ("policy", "flags", "expected"),
    [({}, [], ["gpu,shard", "lua", None]), (None, ["--no-cli-filter"], ["gpu,shard,vram", "lua", None])],
)
def test_login_nodes_need_no_file_unless_srun_is_to_take_vram(site, policy, flags, expected):
    if policy is not None:
        write(site / "policy.yaml", policy)
    install(site, *flags)
    assert (lists(site), (site / "cli_filter.lua").exists(), findings(site)) == (expected, False, {})


def test_configless_clients_of_an_old_slurm_are_not_made_to_need_a_file(site):
    append(site / "slurm.conf", "SlurmctldParameters=enable_configless\n")
    assert "a configless login node without slurmd would lack it" in install(site, env={"PATH": "/nonexistent"}).stderr
    assert lists(site) == ["gpu,shard,vram", "lua", None]
    append(site / "slurm.conf", "CliFilterPlugins=lua\n")
    install(site, env={"PATH": "/nonexistent"})
    assert "rverify.cli_filter" in (site / "cli_filter.lua").read_text()


def test_cli_filter_goes_where_slurm_conf_says(site):
    append(site / "slurm.conf", f"CliFilterParameters=cli_filter_lua_path={site}/lib/filter.lua\n")
    install(site)
    assert ((site / "lib/filter.lua").exists(), (site / "cli_filter.lua").exists()) == (True, False)


def test_rules_by_model_need_the_hardware(site):
    write(site / "policy.yaml", {"nodes": [{"gpus": [{"model": "Synth*", "session_memory": "1G"}]}]})
    assert "Give --topology" in install(site, status=2).stderr
    install(site, "--topology", xml("unequal"))
    assert '["shard_memory"]=1073741824' in (site / "job_submit.lua").read_text()


def test_lint_finds_what_is_missing_unloaded_or_out_of_date(site):
    install(site)
    assert findings(site) == {}
    other = write(site / "other.yaml", {"nodes": [{"gpus": [{"session_memory": "2G"}]}]})
    assert "session_memory 1G, and the policy 2G" in findings(site, "--policy", other)["submit-plugin-stale"]
    replace(site / "slurm.conf", ",vram", "")
    assert "GresTypes lacks vram" in findings(site)["hooks-unhooked"]
    install(site)
    replace(site / "slurm.conf", "JobSubmitPlugins=lua", "#")
    assert "does not load job_submit.lua" in findings(site)["hooks-unhooked"]
    install(site)
    write(site / "rverify/submission.json", '{"version": 2}')
    assert "written by a newer rverify" in findings(site)["submit-plugin-stale"]

    # A login node that was given only slurm.conf.
    (site / "rverify/submission.json").unlink()
    (site / "cli_filter.lua").unlink()
    assert "sbatch, salloc and srun fail" in findings(site)["hook-missing"]


def test_a_sites_private_script_stays_private(site):
    append(site / "slurm.conf", "JobSubmitPlugins=lua\n")
    script = site / "job_submit.lua"
    append(script, SCRIPT)  # it starts with #!
    script.chmod(0o600)
    install(site)
    assert script.stat().st_mode & 0o777 == 0o600
    assert install(site).stdout == "nothing to change\n"
    install(site, "--uninstall")
    assert script.stat().st_mode & 0o777 == 0o600
