"""Turn Slurm's accounting records into a job list, for a cluster that need not be the one that they ran on."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from math import ceil
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import plural, quoted
from rverify.formats.sacct import NO_GPUS_RECORDED, Accounting, SacctJob
from rverify.formats.sacct_values import Tres
from rverify.placement.model.gpu_requests import matches_model, model_of
from rverify.placement.model.job import Job
from rverify.placement.model.node import Node
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Request
from rverify.placement.simulate.entry import JobEntry
from rverify.topology.mig import card_in, profile_in
from rverify.topology.model import Topology

MPS_PER_GPU = 100  # the usual count in gres.conf, which makes a job's count a percentage
_FIRST_HOST = re.compile(r"([^,\[]*)(?:\[([0-9]+)[^\]]*\]([^,\[]*))?")  # prefix, first number, suffix
_MAX_COUNT = 100_000_000


class Replay(NamedTuple):
    """The jobs to simulate, in order of arrival, with warnings about what had to be assumed."""

    jobs: list[JobEntry]
    warnings: list[str]


def replay(
    accounting: Accounting,
    nodes: Sequence[Node] = (),
    policies: Sequence[Policy] = (),
    cpus_per_core: int | None = None,
) -> Replay:
    """Convert sacct's records to jobs for the cluster that `nodes` and `policies` describe.

    Without `nodes`, each of Slurm's CPUs is taken for a core, and each GPU type for a model's name.
    """
    records = accounting.jobs
    if not records:
        cause = "; ".join(accounting.warnings) or "by default sacct shows only your own, of today: add -a and -S"
        raise InputError(f"lists no job that has started; {cause}", accounting.source)
    threads = [cpus_per_core] * len(records) if cpus_per_core else _infer_cpus_per_core(records, nodes)
    gpu_types = _GpuTypes(nodes, policies)
    cached_request_of = cache(request_of)
    first_arrival = min(record.arrival or 0 for record in records)
    jobs = []
    for record, threads_per_core in zip(records, threads):
        models = gpu_types.models_of_all(types_of(record))
        try:
            request = cached_request_of(record.held, record.tasks, threads_per_core, models)
        except InputError as error:
            raise InputError(error.message, accounting.source, record.line) from None
        submitted = round((record.arrival or 0) - first_arrival)
        job = Job("", request, record.id, duration=record.elapsed, submitted=submitted, user_name=record.user)
        jobs.append(JobEntry(job))
    jobs.sort(key=lambda entry: entry.job.submitted)

    warnings = [*_record_warnings(accounting), *_type_warnings(records, gpu_types), *_share_warnings(records, policies)]
    if not cpus_per_core:
        warnings += _cpu_warnings(records, threads, nodes)
    return Replay(jobs, warnings)


def request_of(held: Tres, step_tasks: int, cpus_per_core: int, models: tuple[str, ...]) -> Request:
    """Return a request for the resources that a job held. `step_tasks` is the task count of its widest step.

    sacct has only the job's totals. Cores and memory that do not divide among the nodes are rounded down. GPUs are
    never rounded down.
    """
    if max(held.nodes, held.cpus, held.gpus, held.shards) > _MAX_COUNT:
        raise InputError(f"the job has more than {_MAX_COUNT:,} nodes, CPUs, GPUs or shards")
    nodes = held.nodes
    cores = held.cpus // cpus_per_core
    is_shared = bool(held.shards or held.mps)
    tasks = nodes if is_shared else _task_count(nodes, cores, held.gpus, step_tasks)
    # Divide as if every node had as many tasks as the fullest one. No node then needs more than the job's mean per
    # node, which is known to have fitted.
    task_slots = nodes * ceil(tasks / nodes)
    gpu_fraction = None
    if held.mps and not held.shards:
        gpu_fraction = min(held.mps / nodes / MPS_PER_GPU, 1)
    return Request.of(
        nodes=nodes,
        tasks=tasks if tasks > nodes else None,
        cores=max(cores // task_slots, 1),
        memory=held.memory // task_slots,
        gpus=1 if is_shared else ceil(held.gpus / tasks),
        sessions=ceil(held.shards / nodes) or None,
        gpu_fraction=gpu_fraction,
        gpu_model=models if held.gpus or is_shared else (),
    )


def _task_count(nodes: int, cores: int, gpus: int, step_tasks: int) -> int:
    """Choose how many equal tasks a job with whole GPUs is split into."""
    if step_tasks > nodes and step_tasks % nodes == 0 and gpus % step_tasks == 0 and cores % step_tasks == 0:
        return step_tasks
    if gpus % nodes:  # 3 GPUs on 2 nodes become 3 tasks with one each
        return max(gpus, nodes)
    return nodes


def types_of(record: SacctJob) -> tuple[str, ...]:
    """Return the GPU types that a job asked for, or without ReqTRES the types that it got.

    ReqTRES is the better source, since AllocTRES names a type even if the job would have taken any.
    """
    tres = record.held if record.asked is None else record.asked
    return tres.types


class _GpuTypes:
    """Maps Slurm's GPU types, such as `a100`, to the GPU models of a cluster."""

    def __init__(self, nodes: Sequence[Node], policies: Sequence[Policy]) -> None:
        self._has_cluster = bool(nodes)
        self._type_names_by_model = _type_names_by_model(nodes, policies)
        self.models_of = cache(self._find_models)

    @property
    def has_several_models(self) -> bool:
        """Return whether the cluster has more than one GPU model, so that a job's type can matter."""
        return len(self._type_names_by_model) > 1

    def models_of_all(self, types: Sequence[str]) -> tuple[str, ...]:
        """Return the models that these types stand for. If one type has no model, return (), which allows any GPU."""
        models: list[str] = []
        for gpu_type in types:
            found = self.models_of(gpu_type)
            if not found:
                return ()
            models += found
        return tuple(dict.fromkeys(models))

    def _find_models(self, gpu_type: str) -> tuple[str, ...]:
        """Return the models to which a policy gives this `type_name`, or else those whose own name matches it."""
        if not self._has_cluster:
            return (gpu_type,)
        wanted = gpu_type.lower()
        named = [model for model, names in self._type_names_by_model.items() if wanted in names]
        candidates = named or [model for model in self._type_names_by_model if matches_model(model, wanted)]
        # A type that names their card, or that covers other GPUs too, is not the type of MIG instances.
        profiles = {profile_in(model.rpartition(" ")[2]) for model in named}
        models = []
        for model in candidates:
            card = card_in(model)
            if card is None or (len(profiles) <= 1 and not matches_model(card, wanted)):
                models.append(model)
        if candidates and not models:
            return (gpu_type,)  # every such card is divided into instances, so the job can never run
        # A request would split a model's name at these characters.
        return tuple(re.sub("[,;|]", " ", model) for model in models)


def _type_names_by_model(nodes: Sequence[Node], policies: Sequence[Policy]) -> dict[str, set[str]]:
    """Return every GPU model in the cluster, with the `type_name`s that the policies give it, in lower case."""
    naming_rules = []
    for policy in policies:
        for node_rule in policy.nodes:
            if any(gpu_rule.settings.type_name for gpu_rule in node_rule.gpus):
                naming_rules.append(node_rule)

    # Nodes with the same GPUs under the same rules give the same names, so one of them is enough.
    distinct_nodes = {}
    for node in nodes:
        rules_that_apply = tuple(rule.applies_to(node.host) for rule in naming_rules)
        distinct_nodes[id(node.topology.gpus), rules_that_apply] = node

    names_by_model: dict[str, set[str]] = {}
    for node in distinct_nodes.values():
        gpu_rules = [gpu_rule for rule in naming_rules if rule.applies_to(node.host) for gpu_rule in rule.gpus]
        for gpu in node.topology.gpus:
            type_name = None
            for gpu_rule in gpu_rules:  # the last rule that matches wins
                if gpu_rule.settings.type_name and gpu_rule.match.matches(gpu):
                    type_name = gpu_rule.settings.type_name
            names = names_by_model.setdefault(model_of(gpu), set())
            if type_name:
                names.add(type_name.lower())
                names.add(f"{type_name}_{gpu.profile}".lower())  # gres-conf's name where one covers several profiles
    return names_by_model


def _threads_per_core(topology: Topology) -> int:
    return min((len(core.pus) for core in topology.cores), default=1) or 1


def _infer_cpus_per_core(records: Sequence[SacctJob], nodes: Sequence[Node]) -> list[int]:
    """Return how many of Slurm's CPUs make a core, for each job.

    Slurm's CPUs are normally threads, and a job holds whole cores, so its CPU count is a multiple of the threads per
    core. On nodes with two threads to a core, a single job with an odd count shows that the site counts cores.
    """
    topology_by_id = {id(node.topology): node.topology for node in nodes}  # many nodes share one
    threads_by_id = {key: _threads_per_core(topology) for key, topology in topology_by_id.items()}
    threads_by_host = {node.host: threads_by_id[id(node.topology)] for node in nodes}
    max_threads = max(threads_by_id.values(), default=1)  # for a host that this cluster lacks
    presumed = [threads_by_host.get(first_host(record.hosts), max_threads) for record in records]
    refuted = {threads for record, threads in zip(records, presumed) if record.held.cpus % threads}
    return [1 if threads in refuted else threads for threads in presumed]


def first_host(hosts: str) -> str:
    """Return the first host of a Slurm hostlist without expanding it: `gpu03` for `gpu[03-64],big1`."""
    found = _FIRST_HOST.match(hosts)
    return "".join(found.groups("")) if found else ""


def _record_warnings(accounting: Accounting) -> Iterator[str]:
    """Yield warnings about jobs that were left out, and about columns that the file lacks."""
    if accounting.never_started:
        yield f"left out {plural(accounting.never_started, 'record')} of jobs that never started"
    yield from accounting.warnings
    if "alloctres" not in accounting.columns:
        yield "it has no column AllocTRES, so jobs hold what they asked for, memory too. Slurm often gives more"
    if accounting.jobs[0].arrival is None:
        yield "it has no column Submit, so all jobs arrive at once"
    if not any(job.has_gpus for job in accounting.jobs):
        yield NO_GPUS_RECORDED


def _type_warnings(records: Sequence[SacctJob], gpu_types: _GpuTypes) -> Iterator[str]:
    """Yield warnings about GPU types that the cluster lacks, or that jobs may not have asked for."""
    jobs_by_type = Counter(gpu_type for record in records for gpu_type in types_of(record))
    for gpu_type, count in jobs_by_type.items():
        if not gpu_types.models_of(gpu_type):
            advice = "If it is one of these nodes' GPUs, give that its type_name in the policy"
            yield f"no GPU is of the type {quoted(gpu_type)}, so any will do for {plural(count, 'job')}. {advice}"
    if records[0].asked is None and gpu_types.has_several_models and any(map(gpu_types.models_of, jobs_by_type)):
        yield "it has no column ReqTRES, so each job keeps to the type of GPU that it got, asked for or not"


def _share_warnings(records: Sequence[SacctJob], policies: Sequence[Policy]) -> Iterator[str]:
    """Yield a warning if jobs held shards or MPS shares, and no policy lets jobs share a GPU."""
    count = sum(1 for record in records if record.held.shards or record.held.mps)
    node_rules = [rule for policy in policies for rule in policy.nodes]
    gpu_rules = [gpu_rule for rule in node_rules for gpu_rule in rule.gpus]
    shares_gpus = any(rule.settings.max_sessions not in (None, 1) or rule.settings.session_memory for rule in gpu_rules)
    if count and policies and not shares_gpus:
        advice = "Give the shards of each GPU as --max-sessions"
        yield f"no GPU is shared, and {plural(count, 'job')} held a share of one. {advice}"


def _cpu_warnings(records: Sequence[SacctJob], threads: Sequence[int], nodes: Sequence[Node]) -> Iterator[str]:
    """Yield a warning if Slurm's CPUs were taken for threads, or were taken for cores and some job then cannot fit."""
    if max(threads) > 1:
        counts = " or ".join(map(str, sorted(set(threads) - {1})))
        yield f"Slurm's CPUs are taken for threads, {counts} to a core. If they are cores, give --cpus-per-core 1"
        return
    max_cores = max((len(node.topology.cores) for node in nodes), default=0)
    too_large = sum(1 for record in records if record.held.cpus // record.held.nodes > max_cores)
    if max_cores and too_large:
        found = f"no node has a core for each CPU of {plural(too_large, 'job')}"
        yield f"{found}. If Slurm's CPUs are threads, give --cpus-per-core"
