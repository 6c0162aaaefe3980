"""Users, as a policy names them, and GPUs as their limits count them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rverify.base import keys
from rverify.base.errors import InputError
from rverify.base.keys import NAME, key, list_of
from rverify.base.text import quoted
from rverify.rspec.scheduling import GpuShare

WHOLE_GPU = math.lcm(*range(1, 33))
"""Parts of GPUs are counted in this unit, so that their sums are exact and do not depend on their order."""


class User(NamedTuple):
    """As the resource manager gives it. The jobs of a job list that name nobody are all one user's."""

    uid: int | None = None
    name: str | None = None

    @property
    def key(self) -> int | str | None:
        return self.name if self.uid is None else self.uid

    @property
    def spellings(self) -> tuple[str, ...]:
        """A policy may give the name or the uid."""
        return tuple(str(each) for each in self if each is not None)

    def __str__(self) -> str:
        return self.name or ("the unnamed user" if self.uid is None else str(self.uid))


def parse_gpu_limit(value: object) -> float:
    text = str(value).strip().lower()
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if text in ("unlimited", "inf") and isinstance(value, str):
        return math.inf
    if not 0 <= limit < 1e15:
        raise InputError(f"expected a number of GPUs such as 4 or 0.5, or unlimited, not {quoted(value)}")
    return limit


USER_NAMES = list_of(NAME).then(frozenset).described("User names or uids")
_GPU_LIMIT = keys.parsed("gpu-limit", parse_gpu_limit, "GPUs held at once, such as 4 or 0.5, or unlimited")


@dataclass(frozen=True)
class UserRule:
    """Without `names`, it is about each user."""

    names: frozenset[str] | None = key(USER_NAMES)
    max_gpus: float | None = key(_GPU_LIMIT)


class UserLimits:
    """What the last rule about each user says, in parts of a GPU. Looking one up does not walk the rules."""

    def __init__(self, rules: Sequence[UserRule]) -> None:
        self._limits = [_in_parts(rule.max_gpus) for rule in rules if rule.max_gpus is not None]
        self._last_rule_of: dict[str | None, int] = {
            name: at
            for at, rule in enumerate(rule for rule in rules if rule.max_gpus is not None)
            for name in ([None] if rule.names is None else rule.names)
        }

    def __bool__(self) -> bool:
        return bool(self._limits)

    def of(self, user: User) -> float:
        at = max(self._last_rule_of.get(name, -1) for name in (None, *user.spellings))
        return math.inf if at < 0 else self._limits[at]


def parts_of(shares: Iterable[GpuShare]) -> int:
    return sum(part_of(share.sessions, share.max_sessions) for share in shares)


def part_of(sessions: int | None, limit: int | None) -> int:
    return WHOLE_GPU * sessions // limit if sessions and limit and sessions < limit else WHOLE_GPU


def format_gpus(parts: float) -> str:
    """`2 GPUs`, `0.25 GPU`."""
    return f"{round(parts / WHOLE_GPU, 3):,g} GPU{'s' * (parts > WHOLE_GPU or not parts)}"


def _in_parts(gpus: float) -> float:
    # A little more, so that 0.3 holds three tenths although the float is less.
    return gpus if gpus == math.inf else int(gpus * WHOLE_GPU * (1 + 1e-12))
