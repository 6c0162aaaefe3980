"""All that an engine knows, as values that never change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from rverify.placement.model.controls import Controls
from rverify.placement.model.job import Job
from rverify.placement.model.mix import Learned
from rverify.placement.model.node import GpuCondition, Node
from rverify.placement.model.policy import Policy
from rverify.rspec.idset import IdSet


class Snapshot(NamedTuple):
    """`Engine(snapshot)` decides as the engine did that gave it. A new cluster needs only the first field or two."""

    nodes: Sequence[Node]
    policy: Policy = Policy()  # as configured, without the live settings
    controls: Controls = Controls()
    jobs: Sequence[Job] = ()  # running and waiting
    properties: Mapping[str, IdSet] = {}
    down: IdSet = IdSet()
    conditions: Mapping[int, Mapping[int, GpuCondition]] = {}  # by rank and GPU id
    last_host_of_key: Mapping[str, str] = {}  # for affinity, the least recent first
    endless: bool = False  # a job without a duration never ends, as in a simulation; otherwise its end is unknown
    last_sequence: int = 0
    latest_submission: float = -inf
    learned: Learned | None = None  # by mode dense, which otherwise starts from the running jobs
    claims: Sequence[Job] = ()  # waiting jobs as they will run, once the jobs that were preempted for them have ended
