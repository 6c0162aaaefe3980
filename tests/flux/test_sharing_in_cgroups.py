"""Shared GPUs in an instance that is configured for device cgroups, from submission to each task's mask.

These need no systemd: job shells start without it, and the tests ask the real mapper module as sdexec would.
test_under_systemd.py has the kernel confirm the result.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from device_cgroup_support import SITE_MAPPER, reconfigure
from flux_support import Flux, child_of, scheduled_by, with_fluxion
from support import RVERIFY, limits, write, xml

from rverify import load_topology
from rverify.binding.masks import read_masks
from rverify.plugins.fluxcore.mapper_state import read_mapper_state
from rverify.rspec.idset import IdSet
from rverify.topology.synthetic import Card, Machine, synthesize

LOOKUP = """
import flux, sys
print(flux.Flux().rpc("sdexec-mapper.lookup", {"R": sys.argv[2]}, nodeid=int(sys.argv[1])).get_str())
"""
DOCTOR = """
from rverify.plugins.fluxcore.client.diagnosis import check_device_mapper
result = check_device_mapper()
print(result and [fault.code for fault in result.faults])
"""
MACHINE = xml("two-socket")
TWO_SESSIONS = limits(2)
SHARED = ("-g1", "--gpu-sessions=1")


@pytest.fixture
def start_constrained(flux_instance, tmp_path):
    write(tmp_path / "site_mapper.py", SITE_MAPPER)
    settings = [
        "exec.service=sdexec",
        "exec.sdexec-constrain-resources=true",
        "sdexec.mapper=site_mapper.Mapper",
        f"sdexec.mapper-searchpath={tmp_path}",
    ]
    started = []

    def start(path=MACHINE, policy=TWO_SESSIONS, options=(), **more):
        options = [*(f"--conf={setting}" for setting in settings), *options]
        flux = Flux(flux_instance(path, policy=policy, options=options, **more))
        flux.flux("module", "reload", "job-exec", "service=rexec")
        flux.flux("exec", "flux", "module", "load", "sdexec-mapper")
        started.append(flux)
        return flux

    yield start
    for flux in started:
        flux.flux("exec", "flux", "module", "remove", "-f", "sdexec-mapper")


def lookup(flux, r, rank=0):
    """The systemd properties that a rank's mapper gives for this R."""
    return json.loads(flux.flux("python", "-c", LOOKUP, rank, json.dumps(r)))


def as_sdexec_sends(flux, job, rank=0):
    """One rank's part of a job's R, without `scheduling`."""
    r = {key: value for key, value in flux.r(job).items() if key != "scheduling"}
    command = ["flux", "R", "decode", f"--include={rank}"]
    return json.loads(subprocess.check_output(command, input=json.dumps(r), text=True))


def cards_for(flux, r, rank=0):
    """The GPUs of MACHINE whose cards the mapper allows for this R."""
    properties = lookup(flux, r, rank)
    assert properties["DevicePolicy"] == "closed"
    allowed = properties.get("DeviceAllow", "")
    return [gpu.id for gpu in load_topology(MACHINE).gpus if f"of-{gpu.pci} " in allowed]


def opened(flux, job, rank=0):
    """The same for a job."""
    return cards_for(flux, as_sdexec_sends(flux, job, rank), rank)


def refusal(flux, *options):
    done = flux.run("flux", "run", *options, "touch", "ran", check=False)
    assert done.returncode != 0
    assert not (flux.instance.folder / "ran").exists()
    return done.stderr


def doctor(flux):
    return flux.out(sys.executable, "-c", DOCTOR)


def load_fluxs_own_mapper(flux, rank=0):
    directories = flux.flux("config", "builtin", "module_path").split(":")
    path = next(path for directory in directories if (path := Path(directory, "sdexec-mapper.py")).exists())
    flux.flux("exec", f"-r{rank}", "flux", "module", "remove", "sdexec-mapper")
    flux.flux("exec", f"-r{rank}", "flux", "module", "load", path)


def test_shares_are_given_and_opened_and_outlast_a_reload_of_the_scheduler(start_constrained):
    flux = start_constrained(policy=limits(2, default_sessions=1, mode="pack"))
    jobs = [flux.start(*options) for options in (SHARED, ["-g1"], ["-g1", "--gpu-exclusive"], ["-g2", "--gpu-shared"])]
    assert [opened(flux, job) for job in jobs] == [[0], [0], [1], [2, 3]]
    assert [cards_for(flux, flux.r(job)) for job in jobs] == [[0], [0], [1], [2, 3]]
    assert opened(flux, flux.start("-n1")) == []
    assert flux.flux("resource", "list", "-s", "allocated", "-no", "{ncores} {ngpus}") == "5 1"
    assert doctor(flux) == "[]"

    sessions = flux.sessions()
    flux.flux("module", "reload", "sched-rverify")
    assert flux.sessions() == sessions
    flux.flux("update", "--wait", jobs[0], "duration=1h")
    assert opened(flux, jobs[0]) == [0]


def test_another_scheduler_takes_over_jobs_whose_r_names_shared_gpus(start_constrained):
    flux = start_constrained()
    job = flux.start(*SHARED)
    flux.flux("module", "remove", "sched-rverify")
    flux.flux("module", "load", "sched-simple")
    assert flux.field(job, "state") == "RUN"
    flux.end(job)
    assert opened(flux, flux.start("-n1")) == []
    flux.flux("module", "remove", "sched-simple")
    flux.flux("module", "load", "sched-rverify")


@pytest.mark.parametrize("hosts", ["node[0-1]", "node,node"])
def test_each_broker_opens_its_own_shared_gpus(start_constrained, hosts):
    flux = start_constrained(brokers=2, options=[f"--test-hosts={hosts}"])
    flux.start("-g3", "--requires=rank:1")
    job = flux.start("-N2", "-n2", *SHARED)
    assert [opened(flux, job, rank) for rank in (0, 1)] == [[0], [3]]
    tasks = flux.task_variables("-N2", "-n2", *SHARED)
    assert [task["CUDA_VISIBLE_DEVICES"] for task in tasks] == ["0", "0"]
    assert [task["RVERIFY_ACCESSIBLE_GPUS"] for task in tasks] == [
        str(opened(flux, flux.flux("job", "last"), rank)[0]) for rank in (0, 1)
    ]


@pytest.mark.parametrize(
    "card",
    [
        Card(0, "nvidia"),
        Card(0, "amd"),
        Card(0, "intel"),
        Card(0, "amd", partitions=2),
        Card(0, "intel", partitions=2),
    ],
    ids=["nvidia", "amd", "intel", "amd-partitions", "intel-tiles"],
)
def test_each_tasks_mask_selects_its_booked_gpu_among_those_that_open(start_constrained, tmp_path, card):
    path = write(tmp_path / "node.xml", synthesize(Machine(1, 8, cards=[card] * 4)))
    node = load_topology(path)
    flux = start_constrained(path)
    flux.rverify("drain", "--gpus", node.gpu_ids - IdSet([1, 3]))
    # The tiles of an Intel card have the same files, so each comes with the other.
    accessible = IdSet([0, 1, 2, 3] if card == Card(0, "intel", partitions=2) else [1, 3])

    tasks = flux.task_variables("-n4", *SHARED)
    assert [IdSet.parse(task["RVERIFY_ACCESSIBLE_GPUS"]) for task in tasks] == [accessible] * 4
    assert sorted(list(read_masks(node, task, accessible).gpus) for task in tasks) == [[1], [1], [3], [3]]
    flux.flux("run", "-n4", *SHARED, RVERIFY, "check")
    tasks = flux.task_variables("-n2", "-g1", "-ogpu-affinity=per-task")
    assert sorted(list(read_masks(node, task, accessible).gpus) for task in tasks) == [[1], [3]]


def test_a_shared_mig_instance_opens_alone_and_its_mask_selects_it(start_constrained):
    node = load_topology(xml("mig"))
    instance = [gpu for gpu in node.gpus if gpu.is_mig][1]
    flux = start_constrained(xml("mig"))
    flux.rverify("drain", "--gpus", node.gpu_ids - IdSet([instance.id]))
    (task,) = flux.task_variables(*SHARED)
    assert list(read_masks(node, task, IdSet([instance.id])).gpus) == [instance.id]
    allowed = lookup(flux, as_sdexec_sends(flux, flux.flux("job", "last")))["DeviceAllow"]
    assert allowed.replace(" rw", "").split(",") == ["/dev/control", *instance.device_files]
    flux.flux("run", *SHARED, RVERIFY, "check")


@pytest.mark.parametrize("options", [[], ["-ogpu-affinity=off"], scheduled_by("sched-simple")], ids=str)
def test_a_child_on_shared_gpus_counts_within_them_and_passes_no_property_on(start_constrained, options):
    flux = start_constrained()
    flux.rverify("drain", "--gpus", "0,2")
    child = child_of(flux, "-n1", "-c3", "-g2", "--gpu-sessions=1", *options)
    assert opened(flux, flux.flux("job", "last")) == [1, 3]
    assert "rverify" not in child.flux("kvs", "get", "resource.R")
    child.start("-g1")
    assert child.flux("run", "-g1", "sh", "-c", f"{RVERIFY} check >&2 && printenv CUDA_VISIBLE_DEVICES") == "1"
    assert child.flux("run", "printenv", "CUDA_VISIBLE_DEVICES") == "-1"


@pytest.mark.parametrize("scheduler", ["sched-simple", "sched-fluxion-qmanager"])
def test_what_an_instance_inherits_opens_no_gpu_to_its_jobs(start_constrained, tmp_path, scheduler):
    """A child that rverify does not restrict has its job's R, and these schedulers pass that R's extras on."""
    env = with_fluxion() if "fluxion" in scheduler else {}
    flux = start_constrained(env=env, options=scheduled_by("sched-rverify"))
    options = ["--conf=rverify.restrict=false", "--conf=sdexec.mapper=site_mapper.Mapper"]
    options += [f"--conf=sdexec.mapper-searchpath={tmp_path}", *scheduled_by(scheduler)]
    child = child_of(flux, "-n1", "-c2", *SHARED, *options)
    inherited = json.loads(child.flux("kvs", "get", "resource.R"))
    assert "rverify" in inherited["scheduling"]
    assert "+rverify-shared-gpu0" in inherited["execution"]["properties"]

    child.flux("module", "load", "sdexec-mapper")
    job = child.start("-n1")
    assert (opened(child, job), cards_for(child, child.r(job)), cards_for(child, inherited)) == ([], [], [])
    assert child.flux("run", "printenv", "CUDA_VISIBLE_DEVICES") == "-1"
    child.flux("module", "remove", "sdexec-mapper")


def test_a_jobspec_does_not_widen_what_opens(start_constrained):
    flux = start_constrained()
    record = json.dumps({"version": 1, "hosts": {os.uname().nodename: [{"gpus": [{"id": 3, "sessions": 1}]}]}})
    extras = [
        f"--setattr=system.scheduling.rverify={record}",
        '--setattr=system.properties={"+rverify-shared-gpu3": "0"}',
        "--gpu-affinity-key=+rverify-shared-gpu3",
        "--env=RVERIFY_ACCESSIBLE_GPUS=0-3",
    ]
    for options, expected in ((["-n1"], []), (SHARED, [0])):
        job = flux.start(*options, *extras)
        assert (opened(flux, job), cards_for(flux, flux.r(job))) == (expected, expected)
    assert "unsatisfiable" in refusal(flux, "--requires=properties:+rverify-shared-gpu0")


@pytest.mark.parametrize("mapper", ["Flux's own module", "an unrelated class"])
def test_without_our_mapper_shares_are_refused_and_defaults_are_whole_gpus(start_constrained, mapper):
    flux = start_constrained(policy=limits(4, default_sessions=1))
    if mapper == "an unrelated class":
        reconfigure(flux, "sdexec", mapper="site_mapper.Unrelated")
        cause = "site_mapper.Unrelated does not derive from flux.sdexec.map.HwlocMapper"
    else:
        load_fluxs_own_mapper(flux)
        cause = "the sdexec-mapper module runs without rverify"
    for option in ("--gpu-sessions=1", "--gpu-fraction=0.5"):
        message = refusal(flux, "-g1", option)
        assert f"{option.partition('=')[0]} cannot work here" in message
        assert cause in message
    jobs = [flux.start("-g1"), flux.start("-g1", "--gpu-shared")]
    assert [flux.r(job)["execution"]["R_lite"][0]["children"]["gpu"] for job in jobs] == ["0", "1"]
    assert doctor(flux) == "['mapper-not-in-force']"

    reconfigure(flux, "sdexec", mapper="site_mapper.Mapper")
    flux.flux("module", "reload", "sdexec-mapper")
    assert opened(flux, flux.start(*SHARED)) == [2]


def test_a_mapper_whose_correction_fails_still_maps_and_shares_are_refused(start_constrained, tmp_path):
    """The wrapper runs from a copy that has no rverify beside it, as after a broken upgrade."""
    flux = start_constrained()
    modules = json.loads(flux.flux("python", "-c", "import flux; print(flux.Flux().rpc('module.list').get_str())"))
    (wrapper,) = [module["path"] for module in modules["mods"] if module["name"] == "sdexec-mapper"]
    (tmp_path / "modules").mkdir()
    flux.flux("module", "remove", "sdexec-mapper")
    flux.flux("module", "load", write(tmp_path / "modules/sdexec-mapper.py", Path(wrapper).read_text()))
    assert "left to Flux's own mapper, so jobs cannot share GPUs" in flux.flux("dmesg")
    assert "runs without rverify" in refusal(flux, *SHARED)
    assert opened(flux, flux.start("-g1")) == [0]


@pytest.mark.parametrize("options", [[], ["-ogpu-affinity=off"]], ids=str)
def test_a_shared_job_fails_on_a_node_whose_mapper_is_not_ours(start_constrained, options):
    flux = start_constrained(brokers=2)
    load_fluxs_own_mapper(flux, rank=1)
    message = refusal(flux, "--requires=rank:1", *SHARED, *options)
    assert "device cgroup on node1 denies it its shared GPU: the sdexec-mapper module runs without rverify" in message
    flux.flux("run", "--requires=rank:0", *SHARED, *options, "true")
    flux.flux("run", "--requires=rank:1", *options, "true")


def test_masks_follow_a_reload_that_turns_device_cgroups_off_and_on(start_constrained):
    flux = start_constrained()
    flux.rverify("drain", "--gpus", "0-2")
    for is_on, mask in ((False, "3"), (True, "0")):
        reconfigure(flux, "exec", sdexec_constrain_resources=is_on)
        assert flux.flux("run", *SHARED, "printenv", "CUDA_VISIBLE_DEVICES") == mask
        assert ("properties" in flux.r(flux.flux("job", "last"))["execution"]) == is_on
        assert doctor(flux) == ("[]" if is_on else "None")


def test_a_job_that_was_placed_before_device_cgroups_were_turned_on_does_not_start_blind(start_constrained, tmp_path):
    wait = ["sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"]
    flux = start_constrained(options=[f"--conf=job-manager.prolog.command={json.dumps(wait)}"])
    flux.flux("jobtap", "load", "perilog.so")
    reconfigure(flux, "exec", sdexec_constrain_resources=False)
    job = flux.flux("submit", "--wait-event=alloc", *SHARED, "true")
    reconfigure(flux, "exec", sdexec_constrain_resources=True)
    (tmp_path / "go").touch()
    assert "placed before device cgroups were turned on" in flux.run("flux", "job", "attach", job, check=False).stderr


def test_the_setting_changes_no_mask_where_flux_ignores_it(start):
    """Flux 0.88 confines jobs only if `exec.service` is sdexec."""
    if subprocess.run(["flux", "start", "--conf=exec.sdexec-constrain-resources=true", "true"]).returncode:
        pytest.skip("this Flux refuses the setting without sdexec")
    flux = start("two-socket", options=["--conf=exec.sdexec-constrain-resources=true"])
    flux.start("-g3")
    assert flux.flux("run", "-g1", "printenv", "CUDA_VISIBLE_DEVICES") == "3"


def test_a_broker_does_not_trust_the_state_that_a_killed_one_left(start, tmp_path_factory):
    rundir = tmp_path_factory.mktemp("run")
    write(rundir / "local-0.rverify-mapper", "constrained=true\n")
    assert read_mapper_state(f"local://{rundir}/local-0") is not None
    flux = start("two-socket", options=[f"-Slocal-uri=local://{rundir}/local-0"])
    assert read_mapper_state(flux.instance.uri) is None
