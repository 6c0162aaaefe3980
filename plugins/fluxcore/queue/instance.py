"""Ask a Flux instance what it can do for a job, so that an option which it would ignore is refused."""

from __future__ import annotations

import errno
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.units import parse_duration
from rverify.plugins.fluxcore.queue.connection import Connection

_DEFAULT_KILL_TIMEOUT = "5s"
_KILL_TIMEOUTS_UNTIL_THE_SHELL_IS_KILLED = 5  # see flux-config-exec(5)
_SECONDS_TO_KILL_A_COMMAND = 1


class Abilities(NamedTuple):
    """What one instance offers to the caller."""

    scheduler: str | None  # the name of its module, or None if none is loaded
    has_plugins: bool
    is_owner: bool  # the caller owns the instance
    max_grace: float  # in seconds


def read_abilities(connection: Connection) -> Abilities:
    """Return what the instance offers. Any user may ask all of this."""
    modules = connection.call("module.list", rank=0)["mods"]
    schedulers = [module["name"] for module in modules if "sched" in module["services"]]
    initrc = connection.call("attr.get", {"name": "conf.shell_initrc"})["value"]  # see broker/shell_plugin.py
    return Abilities(
        scheduler=schedulers[0] if schedulers else None,
        has_plugins=initrc.endswith(".rverify-initrc.lua"),
        is_owner=connection.is_owner,
        max_grace=_max_grace(connection.call("config.get", rank=0).get("exec", {})),
    )


def why_infeasible(connection: Connection, jobspec: Any) -> str | None:
    """Return why the scheduler could never run a job, or None if it could or does not say."""
    reply = connection.request("feasibility.check", {"jobspec": jobspec})
    return str(reply.payload) if reply.error not in (0, errno.ENOSYS) else None


def _max_grace(exec_config: dict[str, Any]) -> float:
    """Return the longest grace period that ends before Flux gives up on a job, and takes its GPUs back."""
    limit = _KILL_TIMEOUTS_UNTIL_THE_SHELL_IS_KILLED * _seconds(exec_config.get("kill-timeout", _DEFAULT_KILL_TIMEOUT))
    if "max-kill-timeout" in exec_config:  # after this long, Flux would drain the node
        limit = min(limit, _seconds(exec_config["max-kill-timeout"]))
    return max(limit - _SECONDS_TO_KILL_A_COMMAND, 0)


def _seconds(duration: str) -> float:
    """Read a Flux standard duration (RFC 23)."""
    try:
        return parse_duration(duration)
    except InputError:
        return float(duration.removesuffix("s"))  # `inf`, or a number with an exponent
