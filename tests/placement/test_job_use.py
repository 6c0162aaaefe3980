"""What a series of driver readings says of a job, and what the engine does with idle jobs."""

from dataclasses import replace

import pytest
from engine_simulation import Simulation
from placement_support import GIB
from support import node, seeds

from rverify import InputError, parse_policy
from rverify.placement.model.conditions import condition_of, is_busy
from rverify.placement.model.job import Job
from rverify.placement.model.job_use import NodeUse, after_reading, idle_seconds
from rverify.placement.model.node import Measured, Node, StrayUse
from rverify.placement.model.policy import Enforcement
from rverify.placement.model.request import Grant, Need, Request
from rverify.placement.report.status import DriverNotes, Reporter
from rverify.placement.report.use_findings import FindingsTold, use_findings, why_over_memory
from rverify.placement.schedule.commands import Finish, Hold, Pause, Schedule, SetConditions, SetIdle, Submit
from rverify.placement.schedule.decisions import Preempted
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot
from rverify.rspec.scheduling import GpuShare
from rverify.topology.drivers.usage import GpuProcess

ENDS_JOBS = Enforcement(gpu_memory=True)


def grant(*gpus, rank=0, gib=4):
    return Grant(rank, f"n{rank}", Need(), 0, tuple(GpuShare(gpu, 1, 4, gib * GIB or None) for gpu in gpus))


def running(*grants):
    return Job("a", Request.of(gpus=1), start=0, grants=grants)


def process(gib, *jobs, name="train", pid=10):
    return GpuProcess(pid, None if gib is None else int(gib * GIB), name, jobs)


def reading(*processes, busy=50, untraced=0, booked=None):
    """One GPU, of which the jobs a and b have booked 4G each. Job c runs elsewhere on the node."""
    measured = Measured(sum(each.memory or 0 for each in processes) + untraced * GIB, busy)
    booked = {"a": 4 * GIB, "b": 4 * GIB} if booked is None else booked
    return condition_of(None, measured, processes, booked, {"a", "b", "c"})._replace(is_busy=is_busy(busy, None))


def after(*readings, period=5, held=grant(0)):  # noqa: B008
    """Job a's use after these readings of GPU 0. None is one that the driver did not answer."""
    use = None
    for number, condition in enumerate(readings):
        use = after_reading(use, "a", held, {0: condition} if condition else {}, number * period)
    return use


OVER = reading(process(12, "a"))
WITHIN = reading(process(4, "a"))
IDLE = reading(process(2, "a"), busy=0)


@pytest.mark.parametrize(
    ("readings", "period", "is_ended"),
    [
        ([OVER] * 3, 5, True),
        ([OVER], 5, False),
        ([OVER] * 2, 60, False),  # a slow driver gives too few readings
        ([OVER] * 10, 1, False),  # and a burst of them spans too little time
        ([OVER, OVER, WITHIN, OVER, OVER], 5, False),
        ([OVER, OVER, None, OVER, OVER], 5, False),
        ([WITHIN] * 5, 5, False),
        ([reading(untraced=20)] * 5, 5, False),
        ([reading(process(20, name=None))] * 5, 5, False),  # as from inside a container
        ([reading(process(None, "a"), untraced=20)] * 5, 5, False),  # as under WSL2
        ([reading(process(3, "a"), process(12, "b", pid=11))] * 5, 5, False),
        ([reading(process(3, "a"), process(12, "c", pid=11))] * 5, 5, False),
        ([reading(process(3, "a"), process(12, "a", name="nvidia-cuda-mps", pid=11))] * 5, 5, False),
        ([reading(process(3, "a"), process(3, "a", pid=11))] * 3, 5, True),
    ],
)
def test_only_a_jobs_own_lasting_overuse_ends_it(readings, period, is_ended):
    use = {0: after(*readings, period=period)}
    assert bool(why_over_memory(running(grant(0)), use, ENDS_JOBS)) == is_ended
    assert why_over_memory(running(grant(0)), use, Enforcement()) is None


def test_a_job_that_named_no_size_has_no_booking_to_outgrow():
    unsized = reading(process(20, "a"), booked={"a": 0})
    use = after(*[unsized] * 5, held=grant(0, gib=0))
    assert (use.stays_over_booking, use.peaks) == (False, {0: 20 * GIB})


def test_the_peak_outlasts_lower_readings_and_a_silent_driver():
    assert after(WITHIN, OVER, None, WITHIN).without_streaks().peaks == {0: 12 * GIB}


@pytest.mark.parametrize(
    ("readings", "seconds"),
    [
        ([IDLE], 0),
        ([IDLE] * 4, 15),
        ([IDLE, IDLE, WITHIN], 0),
        ([IDLE, IDLE, reading(process(2, "a"), busy=1), IDLE, IDLE], 5),
        ([IDLE, IDLE, None], None),
        ([IDLE, IDLE, None, IDLE, IDLE], 5),
        ([IDLE, IDLE, reading(process(3, "a"), busy=0)], 0),  # it is loading a model
        ([reading(process(2, "a"), busy=None)] * 3, None),  # as on a MIG instance
        ([reading(busy=0)] * 3, 10),  # it has never touched its GPU
    ],
)
def test_idle_time_counts_only_between_idle_readings(readings, seconds):
    assert after(*readings).idle_seconds == seconds


def test_a_gpu_that_only_encodes_is_busy():
    assert [is_busy(*figures) for figures in ((0, 30), (0, 0), (0, None), (None, 0))] == [True, False, False, None]


def test_one_busy_or_unknown_gpu_keeps_a_job_from_being_idle():
    def on_two_gpus(second):
        before = after_reading(None, "a", grant(0, 1), {0: IDLE, **second}, 0)
        return after_reading(before, "a", grant(0, 1), {0: IDLE, **second}, 5).idle_seconds

    assert [on_two_gpus(second) for second in ({1: IDLE}, {1: WITHIN}, {})] == [5, 0, None]
    job = running(grant(0), grant(0, rank=1), grant(rank=2))
    idle, busy = NodeUse(0, idle_seconds=60), NodeUse(0, idle_seconds=0)
    uses = [{0: idle, 1: NodeUse(0, idle_seconds=30)}, {0: idle, 1: busy}, {0: idle}, {0: busy}]
    assert [idle_seconds(job, use) for use in uses] == [30, 0, None, 0]
    assert idle_seconds(running(grant()), {0: busy}) is None


def test_a_stray_job_is_named_and_its_memory_is_still_kept_from_others():
    condition = reading(process(2, "c"), process(1, "c", pid=11), process(1, pid=12), booked={})
    assert (condition.stray_use, condition.foreign_memory, condition.foreign_pids) == ((("c", 3 * GIB),), GIB, (12,))
    assert condition.outsiders_memory == 4 * GIB


@pytest.mark.parametrize(
    ("on_gpu", "stray_use"),
    [
        (process(2, "c", "a"), ()),  # a job within a holder
        (process(2, "ended"), ()),
        (process(0.01, "c"), ()),  # as from listing the cards
        (process(None, "c"), (StrayUse("c", 0),)),
    ],
)
def test_what_counts_as_stray(on_gpu, stray_use):
    assert reading(on_gpu).stray_use == stray_use


def test_a_job_is_told_of_each_finding_once_and_of_each_idle_spell():
    told = FindingsTold()

    def news(use):
        lines = told.news(use_findings(running(grant(0)), {0: use}, Enforcement(idle=10)))
        return [line.partition(":")[0] for line in lines]

    uses = [after(OVER), after(WITHIN), after(OVER), after(*[IDLE] * 3), after(*[IDLE] * 4), after(WITHIN)]
    assert [news(use) for use in (*uses, after(*[IDLE] * 3))] == [
        ["gpu-overuse"],
        [],
        [],
        ["gpu-idle"],
        [],
        [],
        ["gpu-idle"],
    ]


def test_an_idle_job_is_named_after_ten_minutes_by_default():
    def codes(seconds):
        return [
            each.code for each in use_findings(running(grant(0)), {0: NodeUse(0, idle_seconds=seconds)}, Enforcement())
        ]

    assert (codes(599), codes(600)) == ([], ["gpu-idle"])


@pytest.mark.parametrize(
    ("enforce", "cause"),
    [({"idle": 0}, "above 0"), ({"idle": "soon"}, "duration"), ({"idle": True}, "idle"), ({"memory": True}, "memory")],
)
def test_a_bad_enforce_section_is_refused(enforce, cause):
    with pytest.raises(InputError, match=cause):
        parse_policy({"enforce": enforce})


class Box:
    """An engine for one node of two GPUs and eight cores."""

    def __init__(self, **policy):
        machine = node("two-socket")
        machine = replace(machine, gpus=tuple(replace(gpu, peers=()) for gpu in machine.gpus[:2]))
        self.engine = Engine(Snapshot([Node(0, "n0", machine)], parse_policy(policy)))

    def apply(self, *commands):
        """Apply commands and schedule. Return the victims, each with the job that it is preempted for."""
        for command in commands:
            self.engine.apply(command, 100)
        made = self.engine.apply(Schedule(), 100)
        return [(each.job.id, each.by.id) for each in made if isinstance(each, Preempted)]


def job(name, gpus=1, cores=1, **fields):
    return Submit(Job(name, Request.of(gpus=gpus, cores=cores), **fields))


def test_an_idle_job_gives_way_to_any_priority_and_keeps_its_place_for_the_waiter():
    box = Box()
    assert box.apply(job("a", priority=31), job("b", priority=31)) == []
    assert box.apply(SetIdle({"a": 60, "b": 600})) == []
    assert box.apply(job("low", priority=1)) == [("b", "low")]  # only one, and the one that was idle longest
    assert box.apply(SetIdle({}), job("later", priority=31), Finish("b")) == []
    assert set(box.engine.running) == {"a", "low"}


def test_a_job_that_was_blocked_gets_the_gpu_once_its_holder_is_idle():
    box = Box()
    assert box.apply(job("a"), job("b"), job("both", gpus=2), job("behind", gpus=2)) == []
    assert box.apply(SetIdle({"a": 60})) == []  # that would not be enough
    assert sorted(box.apply(SetIdle({"a": 60, "b": 60}))) == [("a", "both"), ("b", "both")]


def test_an_idle_job_goes_before_a_preemptible_one_that_is_at_work():
    box = Box()
    box.apply(job("standby", priority=1, preemptible_after=0), job("notebook"))
    assert box.apply(SetIdle({"notebook": 60}), job("new")) == [("notebook", "new")]


@pytest.mark.parametrize(
    "commands",
    [
        [job("new"), Hold("new")],
        [job("new"), Pause()],
        [job("new", user_name="full")],
        [job("new", gpus=0, cores=len(node("two-socket").core_ids) - 1)],  # it waits for cores, and not for GPUs
        [SetIdle({}), job("new")],
    ],
)
def test_an_idle_job_runs_on_unless_a_job_could_have_its_gpus(commands):
    box = Box(users=[{"names": ["full"], "max_gpus": 1}])
    box.apply(job("a"), job("b", user_name="full"))
    assert box.apply(SetIdle({"a": 60}), *commands) == []
    assert "new" in box.engine.waiting


def test_a_private_status_shows_another_users_stray_job_as_foreign_use():
    box = Box()
    box.apply(job("c", gpus=0, user=1), SetConditions(0, {1: reading(process(2, "c"), booked={})}))

    def seen_by(viewer):
        gpu = Reporter(box.engine.snapshot(), 100, viewer, DriverNotes()).status().gpus[1]
        return gpu.stray_use, gpu.foreign_memory

    assert (seen_by(1), seen_by(2)) == (([("c", 2 * GIB)], 0), ([], 2 * GIB))


@seeds(12, quick=1)
def test_the_scheduling_rules_hold_among_idle_jobs(seed):
    seen = Simulation(seed, with_idle_jobs=True).run(500)
    assert seen["SetIdle"]
    assert seen["Preempted"]
