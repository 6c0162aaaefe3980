"""The order of the GPU lines that `gres-conf` writes, its form for AutoDetect, and what lint says of locality."""

import re

import pytest
from slurm_support import dgx_station_xml, do_as_told, rverify_slurm, slurm_json
from support import codes, write, xml

from rverify import Card, Machine, synthesize

BOUND = "TaskPlugin=task/cgroup,task/affinity"
HOOKED = "TaskProlog=/etc/slurm/rverify/task-prolog"
BLOCK = "SelectTypeParameters=CR_Core,CR_CORE_DEFAULT_DIST_BLOCK"
SCRAMBLED = xml("l3-scrambled")  # as on Tioga, the GPUs next to the first cores are 4, 5, 2, 3, 6, 7, 0 and 1
TWO_SOCKETS = xml("two-socket")
REVERSED = ("--gpu-preference", "3,2,1,0", "--mode", "priority")


class Site:
    """A folder that stands for /etc/slurm, with one node."""

    def __init__(self, folder, dump, *settings, constrained="yes", gres="", release="24.11"):
        self.folder = folder
        self.dump = dump
        self.release = ("--slurm-version", release)
        write(folder / "slurm.conf", "\n".join(["SelectType=select/cons_tres", *settings, ""]))
        write(folder / "gres.conf", gres)
        self.constrain(constrained)

    def constrain(self, value):
        write(self.folder / "cgroup.conf", f"ConstrainDevices={value}\n" if value else "")

    def gres_conf(self, *flags):
        """Run `gres-conf` and make the edits of slurm.conf that it names. Return all that it said."""
        done = rverify_slurm("gres-conf", self.dump, "--hosts=n1", "--output-dir", self.folder, *self.release, *flags)
        do_as_told(self.folder, re.sub(r".*cgroup\.conf.*", "", done.stdout))
        return done.stderr + done.stdout

    def text(self, name="gres.conf"):
        return (self.folder / name).read_text()

    def order(self):
        return "".join(re.findall(r"# rverify GPU (\d)", self.text()))

    def findings(self, *flags, status=0):
        """Return lint's messages by code."""
        report = slurm_json("lint", self.folder, *self.release, *flags, status=status)
        return {finding["code"]: finding["message"] for finding in report["findings"]}


@pytest.fixture
def interleaved(tmp_path):
    cards = [Card(0, model=model) for model in ("Big", "Small", "Big", "Small")]
    return write(tmp_path / "n1.xml", synthesize(Machine(1, 8, cards=cards)))


@pytest.mark.parametrize(
    ("plugins", "constrained", "order"),
    [(BOUND, "yes", "45236701"), (BOUND, "no", "01234567"), (BOUND, "", "01234567"), ("", "yes", "01234567")],
)
def test_lines_follow_the_cores_only_where_a_device_cgroup_is_in_force(tmp_path, plugins, constrained, order):
    site = Site(tmp_path, SCRAMBLED, plugins, constrained=constrained)
    warnings = site.gres_conf()
    assert site.order() == order
    assert ("2 of 8 tasks" in warnings) == (order == "01234567")


def test_a_change_of_order_is_announced_and_lint_needs_no_dump_to_see_the_difference(tmp_path):
    site = Site(tmp_path, SCRAMBLED, BOUND, HOOKED, constrained="no")
    assert "order of the GPUs changes" not in site.gres_conf()
    assert site.findings() == {}  # the TaskProlog deals the GPUs again

    site.constrain("yes")
    far = site.findings()["tasks-far-from-gpus"]
    assert "2 of 8 tasks are next to their GPU, where 8 could be" in far
    assert site.findings("--topology", SCRAMBLED) == {"tasks-far-from-gpus": far}

    said = site.gres_conf()
    assert "changes from 0,1,2,3,4,5,6,7 to 4,5,2,3,6,7,0,1" in said
    assert "Drain n1 and let the jobs end" in said
    assert site.findings() == site.findings("--topology", SCRAMBLED) == {}
    assert site.text().count("near cores") == 8  # the old comments are gone
    assert "order of the GPUs changes" not in site.gres_conf()


@pytest.mark.parametrize(("hook", "status"), [("", 1), (HOOKED, 0)])
def test_lint_sees_a_device_cgroup_that_was_turned_off_later(tmp_path, hook, status):
    site = Site(tmp_path, SCRAMBLED, BOUND, hook)
    site.gres_conf()
    site.constrain("no")
    assert "gpu-order-unsafe" in site.findings(status=status)


@pytest.mark.parametrize(
    ("release", "setting", "is_far"), [("23.02", "", True), ("23.02", BLOCK, False), ("23.11", "", False)]
)
def test_block_distribution_is_advised_where_it_helps_and_never_imposed(tmp_path, release, setting, is_far):
    site = Site(tmp_path, TWO_SOCKETS, BOUND, HOOKED, setting, release=release)
    assert ("CR_CORE_DEFAULT_DIST_BLOCK" in site.gres_conf()) == is_far
    assert site.text("slurm.conf").count("DIST_BLOCK") == setting.count("DIST_BLOCK")
    assert ("CR_CORE_DEFAULT_DIST_BLOCK" in site.findings().get("tasks-far-from-gpus", "")) == is_far


def test_lint_asks_for_the_task_prolog_and_for_the_binding_that_it_needs(tmp_path):
    site = Site(tmp_path, SCRAMBLED, BOUND)
    site.gres_conf()
    assert "pick by local rank, 2 of 8" in site.findings()["task-prolog-missing"]
    write(tmp_path / "slurm.conf", site.text("slurm.conf").replace(",task/affinity", f"\n{HOOKED}"))
    assert "Add task/affinity" in site.findings()["tasks-far-from-gpus"]


def test_hardware_that_allows_no_better_gets_no_warning(tmp_path):
    dump = write(tmp_path / "n1.xml", synthesize(Machine(2, 8, cards=[Card(0), Card(0)])))
    site = Site(tmp_path, dump, BOUND, release="22.05")
    assert "--gpus-per-task" not in site.gres_conf()
    assert site.findings("--topology", dump) == {}


def test_mode_priority_says_what_it_costs_and_mode_load_keeps_the_sockets(tmp_path):
    site = Site(tmp_path, TWO_SOCKETS, BOUND, HOOKED, BLOCK, release="23.11")  # the last that gets Links=
    site.gres_conf(*REVERSED[:2])
    assert site.text().count("Cores=") == site.text().count("Links=") == 4
    assert "socket before the order of mode priority" in site.findings(*REVERSED)["policy-mismatch"]

    warnings = site.gres_conf(*REVERSED)
    assert "That costs locality" in warnings
    assert "0 of 4 tasks get the GPU next to them, where 4 could. That is the cost" in warnings
    assert site.order() == "3210"
    assert not re.search("Cores=|Links=", site.text())
    findings = site.findings("--topology", TWO_SOCKETS, *REVERSED)
    assert list(findings) == ["tasks-far-from-gpus"]
    assert "0 of 4 tasks" in findings["tasks-far-from-gpus"]


@pytest.mark.parametrize(("hook", "order"), [("", "0123"), (HOOKED, "3210")])
def test_a_site_that_refuses_the_cgroup_gets_a_preference_only_with_the_task_prolog(tmp_path, hook, order):
    site = Site(tmp_path, TWO_SOCKETS, BOUND, hook, constrained="no")
    assert ("preference is left out" in site.gres_conf(*REVERSED)) == (not hook)
    assert site.order() == order
    assert ("policy-mismatch" in site.findings(*REVERSED)) == (not hook)


def test_mode_priority_has_the_site_take_out_least_loaded_shards(tmp_path):
    site = Site(tmp_path, TWO_SOCKETS, BOUND, "SelectTypeParameters=CR_Core,LL_SHARED_GRES,CR_LLN")
    site.gres_conf(*REVERSED, "--max-sessions=2")
    assert re.findall("SelectTypeParameters=(.*)", site.text("slurm.conf")) == ["CR_Core,CR_LLN"]


def test_models_are_interleaved_only_if_no_job_can_be_asking_for_them(tmp_path, interleaved):
    site = Site(tmp_path, interleaved, BOUND)
    for _ in range(2):
        site.gres_conf(*REVERSED)
        assert site.order() == "3210"
        assert "Gres=gpu:mixed:4" in site.text("rverify-nodes.conf")
    site.gres_conf()
    assert "holds only within a type" in site.gres_conf(*REVERSED)
    assert "Gres=gpu:small:2,gpu:big:2" in site.text("rverify-nodes.conf")
    assert site.findings(*REVERSED) == {}


def test_autodetect_is_offered_and_can_be_turned_on_and_off_again(tmp_path):
    site = Site(tmp_path, TWO_SOCKETS, BOUND, HOOKED, "NodeName=n1 Gres=gpu:4", gres="AutoDetect=nvml\n")
    assert "--autodetect" in site.gres_conf()
    assert "is turned off" not in site.gres_conf("--autodetect", "--max-sessions=2")
    text = site.text()
    assert "NodeName=n1 AutoDetect=nvml\nNodeName=n1 Name=gpu Type=synthetic_gpu File=/dev/nvidia0 Flags" in text
    assert not re.search("AutoDetect=off|Cores=|Links=", text)
    assert "Gres=gpu:synthetic_gpu:4,shard:8" in site.text("rverify-nodes.conf")
    assert site.findings() == site.findings("--topology", TWO_SOCKETS, "--max-sessions=2") == {}

    site.gres_conf("--max-sessions=2")
    assert site.text() == text
    assert "preference is left out" in site.gres_conf(*REVERSED)
    assert "--no-autodetect" in site.findings(*REVERSED)["policy-mismatch"]
    site.gres_conf("--no-autodetect")
    assert "NodeName=n1 AutoDetect=off" in site.text()


@pytest.mark.parametrize(("release", "is_far"), [("22.05", True), ("23.11", False)])
def test_gres_conf_and_lint_agree_on_the_tasks_under_autodetect(tmp_path, release, is_far):
    site = Site(tmp_path, SCRAMBLED, BOUND, HOOKED, release=release)
    assert ("2 of 8 tasks" in site.gres_conf("--autodetect")) == is_far
    assert ("tasks-far-from-gpus" in site.findings("--topology", SCRAMBLED)) == is_far


@pytest.mark.parametrize("release", ["22.05", "24.11"])
def test_the_autodetect_form_of_mig_instances_passes_lint(tmp_path, release):
    site = Site(tmp_path, xml("mig"), BOUND, HOOKED, BLOCK, release=release)
    site.gres_conf("--autodetect")
    assert site.order() == ("01234567" if release == "22.05" else "47012356")
    assert "order of the GPUs changes" not in site.gres_conf()
    assert set(site.findings("--topology", xml("mig"))) <= {"tasks-far-from-gpus"}


def test_a_type_that_autodetect_cannot_match_is_named(tmp_path, interleaved):
    policy = write(tmp_path / "policy.yaml", {"nodes": [{"gpus": [{"model": "Big", "type_name": "fast"}]}]})
    site = Site(tmp_path, interleaved, BOUND)
    assert "the type fast is no part of the name big" in site.gres_conf("--autodetect", "--policy", policy)
    assert "Gres=gpu:fast:2,gpu:small:2" in site.text("rverify-nodes.conf")


@pytest.mark.parametrize(
    ("dump", "reason"),
    [
        (dgx_station_xml, "it would find GPU 3, which the policy leaves out"),
        (SCRAMBLED.read_text, "a part of a socket"),
        (lambda: synthesize(Machine(cards=[Card(0), Card(0, "amd")])), "only one vendor"),
        (lambda: synthesize(Machine(cards=[Card(0, "intel")])), "no use of intel GPUs"),
    ],
)
def test_autodetect_stays_off_where_it_would_do_harm_or_nothing(tmp_path, dump, reason):
    result = slurm_json("gres-conf", write(tmp_path / "n1.xml", dump()), "--autodetect", "--slurm-version=24.11")
    assert any(warning.startswith("AutoDetect cannot be on") and reason in warning for warning in result["warnings"])
    assert "AutoDetect" not in "".join(result["gres_conf"])


def test_lint_states_its_scope_and_warns_of_hooks_under_configless_slurm(tmp_path):
    configless = "SlurmctldParameters=idle_on_node_suspend,enable_configless"
    for settings, expected in (([configless, HOOKED], {"hooks-not-copied"}), ([configless], set()), ([HOOKED], set())):
        Site(tmp_path, None, "NodeName=n1", *settings)
        assert set(codes(slurm_json("lint", tmp_path), "warning")) == expected
    assert "only what concerns GRES and the hooks" in rverify_slurm("lint", tmp_path).stdout


@pytest.mark.parametrize(
    "setting", ["NodeName=n1 RestrictedCoresPerGPU=2", "SelectTypeParameters=CR_Core,ENFORCE_BINDING_GRES"]
)
def test_mode_priority_keeps_cores_where_a_setting_of_the_site_needs_them(tmp_path, setting):
    site = Site(tmp_path, TWO_SOCKETS, BOUND, setting)
    assert "holds only within a socket" in site.gres_conf(*REVERSED)
    assert site.text().count("Cores=") == 4
    assert "policy-mismatch" not in site.findings(*REVERSED)


def test_a_change_reminds_of_the_submission_plugin(tmp_path):
    site = Site(tmp_path, TWO_SOCKETS, BOUND)
    site.gres_conf()
    rverify_slurm("install", tmp_path / "slurm.conf", "--job-submit")
    assert "--job-submit" in site.gres_conf("--max-sessions=2")
    assert "--job-submit" not in site.gres_conf("--max-sessions=2")


@pytest.mark.parametrize(("release", "expected"), [("22.05", ["include-not-copied"]), ("23.02", [])])
def test_an_old_configless_slurm_cannot_include_our_file_on_a_login_node(tmp_path, release, expected):
    site = Site(tmp_path, xml("unequal"), BOUND, "SlurmctldParameters=enable_configless", release=release)
    site.gres_conf()
    assert list(site.findings()) == expected


@pytest.mark.parametrize(("release", "count", "status"), [("22.05", 2, 0), ("22.05", 1, 1), ("23.11", 2, 1)])
def test_whole_cards_under_multiple_files_work_only_by_accident(tmp_path, release, count, status):
    settings = ("GresTypes=gpu,shard", f"NodeName=n1 Gres=gpu:{count}")
    site = Site(tmp_path, None, BOUND, *settings, gres="Name=gpu MultipleFiles=/dev/nvidia[0-1]", release=release)
    assert "shards-split-gpu" in site.findings(status=status)
