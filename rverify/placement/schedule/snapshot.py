"""The complete state of an engine, as one immutable value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from rverify.placement.model.controls import Controls
from rverify.placement.model.job import Job
from rverify.placement.model.mix import LearnedMix
from rverify.placement.model.node import GpuCondition, Node
from rverify.placement.model.policy import Policy
from rverify.rspec.idset import IdSet


class Snapshot(NamedTuple):
    """The state from which an engine is built. `Engine(engine.snapshot())` makes the same decisions as `engine`.

    A new cluster needs only `nodes`, and perhaps a `policy`.
    """

    nodes: Sequence[Node]
    policy: Policy = Policy()  # as configured, without the live settings
    controls: Controls = Controls()  # what operators have set: drains, holds, pins, live settings and the pause
    jobs: Sequence[Job] = ()  # running and waiting
    properties: Mapping[str, IdSet] = {}  # the ranks that have each Flux property, for job constraints
    down: IdSet = IdSet()  # the ranks that the resource manager cannot use
    conditions: Mapping[int, Mapping[int, GpuCondition]] = {}  # GPU health and memory use, by rank and GPU id
    last_host_of_key: Mapping[str, str] = {}  # where each affinity key last ran, the least recent first
    endless: bool = False  # a job without a duration never ends, as in a simulation; otherwise its end is unknown
    last_sequence: int = 0  # the highest `Job.sequence` so far
    latest_submission: float = -inf  # when the newest job was submitted; a job `max_wait` older than that is overdue
    learned: LearnedMix | None = None  # the mix of jobs that mode dense has seen; None to start from the running jobs
    claims: Sequence[Job] = ()  # waiting jobs as they will run, once the jobs that were preempted for them have ended
    idle: Mapping[str, float] = {}  # see `commands.SetIdle`
