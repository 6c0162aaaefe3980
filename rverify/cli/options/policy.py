"""The POLICY flags that `place`, `run`, `flux` and `slurm` share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import click

from rverify.base.errors import InputError
from rverify.base.text import named_ids, plural, printable, quoted
from rverify.binding.nics import MaxHca, parse_max_hca
from rverify.cli.options.common import PATH, Parsed, options
from rverify.placement.model.job_options import PARSERS
from rverify.placement.model.policy import MODES, Policy, parse_id_list
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology


def _limits(text: str) -> tuple[int, ...]:
    limits = tuple(map(PARSERS["sessions"], text.replace(",", " ").split()))
    if not limits:
        raise InputError(f"expected a limit such as 4, or one for each GPU such as 18,15,22, not {quoted(text)}")
    return limits


ID_LIST = Parsed("ids", parse_id_list)
LIMITS = Parsed("n[,n...]", _limits)
MAX_HCA = Parsed("inf|closest|n", parse_max_hca)
MODE = click.Choice(MODES, case_sensitive=False)


class PolicyFlags(NamedTuple):
    policy_file: str | None
    gpus: tuple[int, ...] | None
    max_sessions: tuple[int, ...] | None
    gpu_preference: tuple[int, ...] | None
    mode: str | None
    max_hca_per_gpu: MaxHca | None

    @property
    def given(self) -> bool:
        return any(value is not None for value in self)

    def resolve(self, topologies: Iterable[Topology]) -> Policy:
        """The policy file with the flags laid over it."""
        policy = Policy()
        if self.policy_file is not None:
            from rverify.formats.policy_file import load_policy

            policy = load_policy(self.policy_file)
        present = IdSet.union(topology.gpu_ids for topology in topologies)
        for flag, ids in (("--gpus", self.gpus), ("--gpu-preference", self.gpu_preference)):
            if IdSet(ids or ()) - present:
                absent = named_ids("GPU", IdSet(ids or ()) - present)
                raise click.UsageError(f"{flag} names {absent}, but the topology has {named_ids('GPU', present)}")
        rules: list[dict[str, Any]] = []
        if self.gpus is not None:
            rules += [{"enabled": False}, {"ids": sorted(self.gpus), "enabled": True}]
        rules += limit_rules(self.max_sessions, self.gpus or tuple(present)) + preference_rules(self.gpu_preference)
        top = {key: value for key in ("mode", "max_hca_per_gpu") if (value := getattr(self, key)) is not None}
        return policy.overlaid({**top, **({"nodes": [{"gpus": rules}]} if rules else {})})


def limit_rules(limits: Sequence[int] | None, gpus: Sequence[int]) -> list[dict[str, Any]]:
    if limits is None:
        return []
    if len(limits) == 1:
        return [{"max_sessions": limits[0]}]
    if len(limits) != len(gpus):
        counts = f"{plural(len(limits), 'value')} for {plural(len(gpus), 'GPU')}"
        raise click.UsageError(f"--max-sessions has {counts}; give one for all, or one for each GPU in --gpus")
    return [{"ids": gpu, "max_sessions": limit} for gpu, limit in sorted(zip(gpus, limits))]


def preference_rules(preference: Sequence[int] | None) -> list[dict[str, Any]]:
    if preference is None:
        return []
    return [{"priority": 0}, *({"ids": gpu, "priority": len(preference) - at} for at, gpu in enumerate(preference))]


def policy_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags, and pass them to the command as one `flags` argument."""

    @options(
        click.option("--policy", "policy_file", type=PATH, metavar="FILE", help="A policy; the flags override it."),
        click.option("--gpus", type=ID_LIST, help="Use only these GPUs."),
        click.option("--max-sessions", type=LIMITS, help="One limit for all GPUs, or one for each in --gpus."),
        click.option("--gpu-preference", type=ID_LIST, help="GPUs, best first. Unlisted ones come last."),
        click.option("--mode", type=MODE, help="How to choose among GPUs with room. Default: load."),
        click.option("--max-hca-per-gpu", type=MAX_HCA, help="How many NICs each GPU may use. Default: inf."),
    )
    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        flags = PolicyFlags(*(arguments.pop(name) for name in PolicyFlags._fields))
        command(flags=flags, **arguments)

    return with_flags


def warn(messages: Iterable[str], source: str | None = None) -> None:
    for message in messages:
        click.echo(printable(f"rverify: warning: {f'{source}: ' if source else ''}{message}"), err=True)
