"""Trace the processes on a GPU to the jobs of a ledger, and decide which of the rest count as foreign use."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from rverify.local.system.marks import marks_on
from rverify.placement.model.conditions import condition_of, is_busy
from rverify.placement.model.node import GpuCondition, Measured
from rverify.rspec.idset import IdSet
from rverify.topology.drivers import processes
from rverify.topology.drivers.report import GpuUsage
from rverify.topology.drivers.usage import GpuProcess, gpu_processes, total_memory
from rverify.topology.model import Gpu

MANAGER_PROCESSES = ("flux-shell", "slurmstepd")


class Tracer(NamedTuple):
    """The facts that tell which job a process belongs to, from one caller's point of view."""

    jobs_by_mark: Mapping[int, str] = {}  # the running jobs
    supervisors: Mapping[str, int] = {}  # by job, the pid that runs its command or has its lease
    enclosed_gpus: IdSet = IdSet()  # the GPUs that a job around the caller holds
    in_allocation: bool = False  # the caller runs in a Slurm or Flux job
    program: int | None = None  # for a lease, the pid of the main process of the Python program that asks

    def condition(self, gpu: Gpu, reading: GpuUsage, booked: Mapping[str, int]) -> GpuCondition:
        """Return a GPU's condition from a driver's reading. `booked` has the bytes that each job has booked on it."""
        with_marks = gpu_processes(reading, lambda pid: self._marked_jobs(pid, booked))
        on_gpu = [self._trace_by_ancestors(process, booked) for process in with_marks]
        of_jobs = [process for process in on_gpu if self._belongs_to_a_job(process, booked)]
        if gpu.id in self.enclosed_gpus:
            # The enclosing job was admitted beside all else that is on the card, and its own processes belong there.
            counted = of_jobs
            memory = total_memory(of_jobs)
        else:
            pids_of_jobs = {process.pid for process in of_jobs}
            counted = [process for process in on_gpu if process.pid in pids_of_jobs or self._is_outsider(process.pid)]
            excused_memory = total_memory(on_gpu) - total_memory(counted)
            memory = max((reading.memory or 0) - excused_memory, 0)
        running = {*self.jobs_by_mark.values(), *self.supervisors}
        condition = condition_of(gpu.finding, Measured(memory), counted, booked, running)
        # Admission goes by the memory that counts, but `status` shows the whole reading.
        measured = Measured(reading.memory, reading.utilization)
        return condition._replace(
            measured=None if measured == Measured() else measured,
            exclusive_process=gpu.exclusive_process,
            compute_pids=reading.compute_pids,
            is_busy=is_busy(reading.utilization, reading.video_utilization),
        )

    def _marked_jobs(self, pid: int, holders: Container[str]) -> Iterator[str]:
        """Yield the jobs whose marks are on a process or on its ancestors, up to the first that holds the GPU."""
        if not self.jobs_by_mark:
            return
        for ancestor in processes.ancestry(pid):
            for job in filter(None, map(self.jobs_by_mark.get, marks_on(ancestor))):
                yield job
                if job in holders:
                    return

    def _trace_by_ancestors(self, process: GpuProcess, booked: Mapping[str, int]) -> GpuProcess:
        """Find the job of a process that has no holder's mark, such as a lease's, by the supervisors above it.

        The nearest supervisor decides. If it is that of a holder, the process is that job's. If it is that of a job
        whose mark the process has, the process has strayed. With neither, any other supervisor names its job.
        """
        if any(job in booked for job in process.jobs):
            return process
        ancestors = list(processes.ancestry(process.pid))
        own_supervisors = {self.supervisors.get(job) for job in process.jobs}
        for ancestor in ancestors:
            if ancestor in own_supervisors:
                break  # this goes first, since the lines of a list have one supervisor
            jobs = tuple(job for job in booked if self.supervisors.get(job) == ancestor)
            if len(jobs) == 1:
                return process._replace(jobs=jobs)
            if jobs:  # it could be of any of them, so treat it as a process that cannot be seen
                return process._replace(name=None, jobs=())
        if process.jobs:
            return process
        # No holder of this GPU is above it, but a job that holds others may be.
        job_by_supervisor = {pid: job for job, pid in self.supervisors.items()}
        jobs_above = tuple(job_by_supervisor[pid] for pid in ancestors if pid in job_by_supervisor)
        return process._replace(jobs=jobs_above)

    def _belongs_to_a_job(self, process: GpuProcess, holders: Container[str]) -> bool:
        """Return whether a process belongs to a job that holds the GPU, or to one that has strayed onto it."""
        if any(job in holders for job in process.jobs):
            return True
        return bool(process.jobs) and not self._is_of_this_program(process.pid)

    def _is_outsider(self, pid: int) -> bool:
        """Return whether a process of no job counts as foreign use.

        The two cases below do not count, since the caller would wait for ever for them to leave the GPU.
        """
        ancestors = processes.ancestry(pid)
        # Slurm or Flux has put the caller's allocation beside that process.
        if self.in_allocation and any(processes.name(ancestor) in MANAGER_PROCESSES for ancestor in ancestors):
            return False
        return not self._is_of_this_program(pid)

    def _is_of_this_program(self, pid: int) -> bool:
        """Return whether it is the caller's program or a worker, which keep their contexts from lease to lease."""
        return self.program is not None and self.program in processes.ancestry(pid) and _runs_this_interpreter(pid)


def _runs_this_interpreter(pid: int) -> bool:
    return os.path.realpath(f"/proc/{pid}/exe") == os.path.realpath("/proc/self/exe")
