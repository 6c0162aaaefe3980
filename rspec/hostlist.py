"""Lists of host names, written as in Flux RFC 29.

    >>> list(Hostlist.parse("gpu[08-10],login,gpu08"))
    ['gpu08', 'gpu09', 'gpu10', 'login', 'gpu08']

Order and duplicates are kept, because a host's position is its rank. Runs of hosts are never expanded.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.limits import MAX_ID
from rverify.base.text import quoted
from rverify.rspec.idset import IdSet

_NAME = r"[!-+\--Z\\^-~]*"  # printable ASCII but for commas and brackets; the negated class is slow to compile
_EXPRESSION = re.compile(rf" *({_NAME})(?:\[([^\]]*)\]({_NAME}))? *(?:,|\Z)")
_RANGE = re.compile(r" *([0-9]{1,18})(?:-([0-9]{1,18}))? *")
_MAX_NAME_LENGTH = 255


class _Run(NamedTuple):
    """Hosts with consecutive numbers. A name without a number has a width of 0."""

    prefix: str
    suffix: str = ""
    width: int = 0
    first: int = 0
    last: int = 0

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    def digits(self, number: int) -> str:
        return str(number).zfill(self.width) if self.width else ""

    def name(self, number: int) -> str:
        return f"{self.prefix}{self.digits(number)}{self.suffix}"

    def number_of(self, host: str) -> int | None:
        digits = host[len(self.prefix) : len(host) - len(self.suffix)]
        number = int(digits) if digits.isascii() and digits.isdigit() and len(digits) <= 18 else 0
        return number if self.first <= number <= self.last and self.name(number) == host else None


class Hostlist:
    """An immutable sequence of host names."""

    __slots__ = ("_offsets", "_runs")

    def __init__(self, hosts: Iterable[str] = ()) -> None:
        self._set_runs(map(_single_host, hosts))

    def _set_runs(self, runs: Iterable[_Run]) -> None:
        self._runs = _joined(runs)
        self._offsets = [0, *accumulate(run.size for run in self._runs)]
        if self._offsets[-1] > MAX_ID:
            raise InputError(f"the hostlist names more than the limit of {MAX_ID:,} hosts")

    @classmethod
    def _of_runs(cls, runs: Iterable[_Run]) -> Hostlist:
        hostlist = cls.__new__(cls)
        hostlist._set_runs(runs)
        return hostlist

    @classmethod
    def parse(cls, text: str | Iterable[str]) -> Hostlist:
        """From one hostlist, or from several to be joined, as in R's `nodelist`."""
        parts = [text] if isinstance(text, str) else text
        return cls._of_runs(run for part in parts for run in _read_runs(part))

    @classmethod
    def concatenate(cls, hostlists: Iterable[Hostlist]) -> Hostlist:
        return cls._of_runs(run for hostlist in hostlists for run in hostlist._runs)

    def index(self, host: str) -> int:
        """The first position of a host. Raises ValueError if it is absent, as a list does."""
        positions = self.positions(host)
        if not positions:
            raise ValueError(f"{host!r} is not in the hostlist")
        return positions.first

    def positions(self, host: str) -> IdSet:
        """Every position of a host: several brokers can run on one."""
        numbers = ((offset - run.first, run.number_of(host)) for offset, run in zip(self._offsets, self._runs))
        return IdSet(shift + number for shift, number in numbers if number is not None)

    def select(self, positions: IdSet) -> Hostlist:
        """The hosts at these positions. Positions past the end select nothing."""
        runs = []
        for low, high in (positions & IdSet(range(len(self)))).spans:
            for index in range(bisect_right(self._offsets, low) - 1, bisect_right(self._offsets, high)):
                run = self._runs[index]
                shift = run.first - self._offsets[index]
                runs.append(run._replace(first=max(low + shift, run.first), last=min(high + shift, run.last)))
        return Hostlist._of_runs(runs)

    def differences(self, other: Hostlist) -> IdSet:
        """The positions, among those that both have, at which they name different hosts."""
        end = min(len(self), len(other))
        cuts = sorted({offset for offset in self._offsets + other._offsets if offset < end} | {end})
        # Between two cuts both count up by one, so they agree at both ends or, but for padding, nowhere.
        pieces = [(low, high - 1) for low, high in zip(cuts, cuts[1:])]
        return IdSet.from_spans(piece for piece in pieces if any(self[at] != other[at] for at in piece))

    def __getitem__(self, position: int) -> str:
        position = range(len(self))[position]
        index = bisect_right(self._offsets, position) - 1
        run = self._runs[index]
        return run.name(run.first + position - self._offsets[index])

    def __contains__(self, host: object) -> bool:
        return isinstance(host, str) and any(run.number_of(host) is not None for run in self._runs)

    def __iter__(self) -> Iterator[str]:
        return (run.name(number) for run in self._runs for number in range(run.first, run.last + 1))

    def __len__(self) -> int:
        return self._offsets[-1]

    def __add__(self, other: Hostlist) -> Hostlist:
        return Hostlist.concatenate((self, other))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Hostlist):
            return NotImplemented
        # The same hosts can be cut into runs in more than one way: n[10-11] and n1[0-1].
        return self._runs == other._runs or (len(self) == len(other) and not self.differences(other))

    def __hash__(self) -> int:
        return hash((len(self), self[0], self[-1]) if self else ())

    def __str__(self) -> str:
        groups = groupby(self._runs, lambda run: (run.prefix, run.suffix, run.width))
        return ",".join(_format_alike(list(runs)) for _, runs in groups)

    def __repr__(self) -> str:
        return f"Hostlist.parse({str(self)!r})"


def _format_alike(runs: list[_Run]) -> str:
    head = runs[0]
    if not head.width or (len(runs) == 1 and head.size == 1):
        return ",".join(run.name(run.first) for run in runs)
    if len(runs) > 1 and head.width > 1 and not head.digits(head.first).startswith("0"):
        # A reader takes the padding from the first number, and this one shows none.
        return ",".join(_format_alike([run]) for run in runs)
    ranges = (run.digits(run.first) + (f"-{run.digits(run.last)}" if run.size > 1 else "") for run in runs)
    return f"{head.prefix}[{','.join(ranges)}]{head.suffix}"


def _joined(runs: Iterable[_Run]) -> list[_Run]:
    joined: list[_Run] = []
    for run in runs:
        before = joined[-1] if joined else None
        if before and before.width and run.width and before[:2] == run[:2]:
            if before.digits(run.first) == run.digits(run.first):
                run = run._replace(width=before.width)
            if run.width == before.width and run.first == before.last + 1:
                joined[-1] = before._replace(last=run.last)
                continue
        joined.append(run)
    return joined


def _width(digits: str) -> int:
    return len(digits) if digits.startswith("0") else 1


def _single_host(name: str) -> _Run:
    prefix = name.rstrip("0123456789")
    digits = name[len(prefix) :]
    if not 0 < len(digits) <= 18:
        return _Run(name)
    return _Run(prefix, "", _width(digits), int(digits), int(digits))


def _read_runs(text: str) -> Iterator[_Run]:
    def refuse(cause: str) -> InputError:
        return InputError(f"bad hostlist {quoted(text)}: {cause}")

    text = " ".join(text.split())
    position = 0
    while position < len(text):
        match = _EXPRESSION.match(text, position)
        if not match or (not match[1] and match[2] is None):
            raise refuse(f"expected a name such as gpu1 or gpu[1-4] at character {position + 1}")
        prefix, ranges, suffix = match.groups()
        if len(prefix) + len(suffix or "") > _MAX_NAME_LENGTH:
            raise refuse(f"a name is longer than the limit of {_MAX_NAME_LENGTH} characters")
        position = match.end()
        if ranges is None:
            yield _single_host(prefix)
            continue
        width = 0
        for word in ranges.split(","):
            bounds = _RANGE.fullmatch(word)
            if not bounds:
                raise refuse(f"expected a number or a range such as 1-4, not {quoted(word)}")
            first, last = int(bounds[1]), int(bounds[2] or bounds[1])
            if first > last:
                raise refuse(f"the range {word} runs backwards")
            # The first number's zeros pad the whole list, but a number written with zeros keeps them.
            width = width or _width(bounds[1])
            yield _Run(prefix, suffix, max(width, _width(bounds[1])), first, last)
