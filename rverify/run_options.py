"""Turn the options of `rverify run` or `rverify.lease` into a client of the right ledger.

This lies above `local`, because it also asks the Flux and Slurm plugins which GPUs the caller may use.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.files import FilePath
from rverify.base.text import named_ids
from rverify.formats.batch_options import BatchOptions
from rverify.formats.policy_flags import PolicyFlags
from rverify.local.client.caller_policy import read_caller_policy
from rverify.local.client.confinement import reach_gpus_outside_job
from rverify.local.client.enclosing_job import find_enclosing_job
from rverify.local.client.lookup import find_dependency, first_unused_number
from rverify.local.client.node_choice import choose_node
from rverify.local.client.outer_environment import outer_environment
from rverify.local.client.queue_client import QueueClient
from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.submission import CallerPolicy, Submission
from rverify.local.store.dependencies import Dependency
from rverify.local.store.directory import StateDirectory
from rverify.local.store.locations import STATE_DIR_VARIABLE, default_state_dir
from rverify.local.store.saved_run import RerunOf, SavedRun
from rverify.local.store.stored_node import StoredNode
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.job import DEFAULT_PRIORITY, Job
from rverify.placement.model.node import Inherited, Offer
from rverify.placement.model.policy import Policy
from rverify.placement.model.request import ANY, Request
from rverify.plugins.enclosing import UsableResources, explain_withheld_gpus, usable_resources
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology

_PRIORITY_BOUND = 2**32


class RunOptions(NamedTuple):
    """The options that `run` and `lease` share, parsed. Sizes are in bytes, and times in seconds."""

    flags: PolicyFlags
    topology: FilePath | None = None
    state_dir: FilePath | None = None
    sessions: int | None = None
    exclusive: bool = False
    gpu_count: int = 1
    tasks: int | None = None
    cores: int = 0
    memory: int | None = None
    gpu_memory: int | None = None
    gpu_model: Sequence[str] | None = None
    gpu_fraction: float | None = None
    resource: str | None = None
    needs: Mapping[str, int] | None = None
    job_type: str | None = None
    priority: int = DEFAULT_PRIORITY
    duration: float | None = None
    preemptible_after: float | None = None
    pin: IdSet | None = None
    no_wait: bool = False
    batch: BatchOptions = BatchOptions()
    saved_run: SavedRun | None = None  # what `rerun` needs; a lease has none
    rerun_of: RerunOf | None = None


def open_client(options: RunOptions, env: Mapping[str, str], warn: Callable[[str], None]) -> QueueClient:
    """Return a client that is ready to submit jobs with these options. Nothing is queued yet."""
    # 1. Check all that can be checked before a state directory is made.
    request = request_of(options)
    given_topology = None
    if options.topology:
        from rverify.topology.reader import load_topology  # slow to import, and most runs use the stored node

        given_topology = load_topology(options.topology)
    policy = None
    if given_topology and options.flags.given:
        policy = read_caller_policy(options.flags, given_topology)

    # 2. Find the ledger and the node: those of the job that the caller runs in, if there is one.
    if request.need.gpus or options.saved_run:  # a lease without GPUs has no use for them, and starts no job
        reach_gpus_outside_job()
    named = options.state_dir or env.get(STATE_DIR_VARIABLE)
    named_path = Path(named) if named else None
    enclosing = find_enclosing_job(env, named_path, wants_gpus=bool(request.need.gpus))
    parent = enclosing.parent if enclosing else None
    outer_cpus = None
    if parent or not enclosing:
        env, outer_cpus = outer_environment(env)
    if enclosing:
        ledger = enclosing.ledger
        node = enclosing.node
    else:
        ledger = Ledger(StateDirectory(named_path or default_state_dir(env), create=True), env)
        node = StoredNode(given_topology) if given_topology else choose_node(ledger)
    if policy is None and options.flags.given:
        policy = read_caller_policy(options.flags, node.topology)

    # 3. Keep to the part of the node that the caller's masks, cgroups and allocation leave it.
    ledger.health.refresh(node.topology)
    topology = ledger.health.live_topology(node.topology)
    usable = usable_resources(topology, env)
    withheld = enclosing.description if enclosing else None
    withheld = withheld or explain_withheld_gpus(topology, usable, env)
    if outer_cpus:
        usable = usable._replace(cores=topology.cores_of(outer_cpus))
    if parent and usable.gpus.mask & ~parent.request.need.gpu_mask:
        usable = usable._replace(gpus=IdSet.from_mask(usable.gpus.mask & parent.request.need.gpu_mask))
        withheld = f"This run is within job {parent.id}, whose --gpus leaves it {named_ids('GPU', usable.gpus)}."
    if not enclosing:
        node = node._replace(offer=_offer_of_allocation(ledger.directory, node, policy, usable))

    submission = Submission(
        template=_job_template(options, request, topology, usable),
        node=node,
        env=env,
        policy=policy,
        pin=options.pin,
        wait=not options.no_wait,
        accessible_gpus=usable.accessible,
        withheld=withheld,
        enclosing_rules=enclosing.rules if enclosing else None,
        enclosing_supervisors=enclosing.supervisors if enclosing else (),
        min_job_number=first_unused_number(ledger.directory),
        batch=options.batch,
        saved_run=_with_policy_file(options.saved_run, policy),
        rerun_of=options.rerun_of,
        dependencies=_dependencies_of(options, ledger.directory),
        enclosing_ids=enclosing.job_ids if enclosing else (),
        parent=parent.id if parent else None,
        outer_cpus=outer_cpus,
    )
    return QueueClient(ledger, submission, warn)


def _with_policy_file(saved_run: SavedRun | None, policy: CallerPolicy | None) -> SavedRun | None:
    """Add the content of the file of --policy, which may be gone by the time that the job is run again."""
    if saved_run and policy and policy.limits:
        return saved_run._replace(policy=policy.limits.file)
    return saved_run


def _dependencies_of(options: RunOptions, directory: StateDirectory) -> tuple[Dependency, ...]:
    """Look up the jobs of --after. As for `wait`, the search starts from the outermost state directory."""
    if options.batch.after and directory.within:
        directory = StateDirectory(directory.origin)
    return tuple(find_dependency(directory, job_id) for job_id in options.batch.after)


def request_of(options: RunOptions) -> Request:
    """Return what the options ask for. Raise InputError if they contradict each other."""
    shares = {"--sessions": options.sessions, "--exclusive": options.exclusive, "--gpu-fraction": options.gpu_fraction}
    given = [flag for flag, value in shares.items() if value]
    if len(given) > 1:
        raise InputError(f"give {given[0]} or {given[1]}, not both")
    if abs(options.priority) >= _PRIORITY_BOUND:
        raise InputError(
            f"a priority must lie between -{_PRIORITY_BOUND:,} and {_PRIORITY_BOUND:,}; got {options.priority:,}"
        )
    return Request.of(
        cores=options.cores,
        gpus=options.gpu_count,
        sessions=options.sessions if options.gpu_count else None,
        gpu_memory=options.gpu_memory,
        resource=options.resource,
        resources=options.needs,
        type=options.job_type,
        tasks=options.tasks,
        gpu_model=options.gpu_model,
        gpu_fraction=options.gpu_fraction,
        memory=options.memory,
        gpu_exclusive=options.exclusive,
        fallback_sessions=1 if options.gpu_count else 0,
    )


def _job_template(options: RunOptions, request: Request, topology: Topology, usable: UsableResources) -> Job:
    """Return a job without an id, which may use only the caller's GPUs and cores."""
    need = request.need._replace(
        gpu_mask=ANY if usable.gpus == topology.gpu_ids else usable.gpus.mask,
        core_mask=usable.cores.mask if options.cores else ANY,
    )
    durations = [seconds for seconds in (options.duration, options.batch.time_limit) if seconds is not None]
    return Job(
        id="",
        request=request._replace(need=need),
        priority=options.priority,
        duration=min(durations, default=None),
        preemptible_after=options.preemptible_after,
    )


def _offer_of_allocation(
    directory: StateDirectory, node: StoredNode, policy: CallerPolicy | None, usable: UsableResources
) -> Offer:
    """Return the part of the node to schedule. In a Slurm job that holds shards, there are only that many sessions."""
    if not usable.shares or directory.layout.is_shared:
        return Offer()  # the whole node
    rules = directory.json_files.read_setup().rules
    in_force = rules.policy if rules else Policy()
    if policy and not (rules and rules.standing):
        in_force = in_force.overlaid(policy.whole.data)
    # Slurm knows nothing of counted resources, so the allocation has all that the policy gives the node.
    resources = NodeType.of(node._replace(offer=Offer()).node, in_force).resources
    return Offer(inherited=Inherited(usable.shares, tuple(resources.items())))
