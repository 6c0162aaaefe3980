"""A job's `submit` and the ends of a report's window: times and dates as people and spreadsheets write them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple, Union

from rverify.base import keys
from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.base.units import parse_duration

_LOOKS_LIKE_A_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.I)
_DATE_AND_TIME = re.compile(
    r"(?P<date>.*?)(?:(?:,? |T)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?"
)
_DAY_NUMBER = re.compile(r"[3-6]\d{4}(?:\.\d+)?")
_UNAMBIGUOUS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DAY_FIRST, _MONTH_FIRST = ("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y")
_ADVICE = "write it as 2026-03-01 08:00:00"


class WrittenDate(NamedTuple):
    """The two readings of 01/03/2026. They are the same for most ways to write a date, and one may be impossible."""

    text: str
    day_first: datetime | None
    month_first: datetime | None


Submit = Union[float, WrittenDate]


class DateError(InputError):
    """A time that does not go with the others. `at` is its position among them."""

    def __init__(self, message: str, at: int) -> None:
        super().__init__(message)
        self.at = at


def parse_submit(value: object) -> Submit:
    return _written_date(value) if _LOOKS_LIKE_A_DATE.search(str(value).strip()[:80]) else parse_duration(value)


def _written_date(value: object) -> WrittenDate:
    text = " ".join(str(value).split())
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return WrittenDate(text, moment, moment)
    written = WrittenDate(text, _read(text, _DAY_FIRST), _read(text, _MONTH_FIRST if "." not in text[:3] else ()))
    if not (written.day_first or written.month_first):
        raise InputError(f"{quoted(value)} is not a date and time; {_ADVICE}")
    return written


SUBMIT = keys.parsed("submit", parse_submit, "Seconds, a time such as 10m, or a date and time")


def parse_moment(value: object, now: float) -> float:
    """Seconds since the epoch, from a date and time, `today`, `yesterday`, or how long ago: `7d`, `7 days ago`."""
    text = " ".join(str(value).lower().split())
    if text == "now":
        return now
    if text in ("today", "yesterday"):
        day = datetime.fromtimestamp(now) - timedelta(days=text == "yesterday")
        return datetime(day.year, day.month, day.day).timestamp()
    if re.fullmatch(r"@?[0-9]{10}(\.[0-9]*)?", text):  # as `date +%s` prints it
        return float(text.lstrip("@"))
    if re.fullmatch(r"20[0-9]{6}", text):
        raise InputError(f"{quoted(value)} could be a date or seconds; {_ADVICE}, or add the unit s")
    if not _LOOKS_LIKE_A_DATE.search(text[:80]):
        span = text.removeprefix("-").removesuffix(" ago")
        weeks = re.fullmatch(r"([0-9]{1,4}) ?w(?:eeks?)?", span)
        try:
            return now - parse_duration(f"{7 * int(weeks[1])}d" if weeks else span)
        except InputError:
            raise InputError(f"expected a date such as 2026-03-01, or a time such as 7d, not {quoted(value)}") from None
    written = _written_date(value)
    readings = {each.timestamp() for each in (written.day_first, written.month_first) if each and each.year > 1970}
    if len(readings) != 1:
        cause = "could have the day or the month first" if readings else "is too long ago"
        raise InputError(f"{quoted(value)} {cause}; {_ADVICE}")
    return readings.pop()


def are_day_numbers(cells: Sequence[str]) -> bool:
    """Whether these are the numbers that a spreadsheet keeps for dates of this century, such as 46082.3333."""
    return all(_DAY_NUMBER.fullmatch(cell) for cell in cells) and any(len(cell) > len("46082.333") for cell in cells)


def seconds_from_start(times: Sequence[Submit]) -> list[float]:
    """The earliest date is time 0. The dates as a whole must tell whether the day or the month comes first."""
    dates = {at: time for at, time in enumerate(times) if isinstance(time, WrittenDate)}
    readings: list[dict[int, float]] = []
    if dates:
        for at, time in enumerate(times):
            if time and at not in dates:
                raise DateError("is a time from the start, and other jobs have dates; use one or the other", at)
        day_first = {at: date.day_first for at, date in dates.items() if date.day_first}
        month_first = {at: date.month_first for at, date in dates.items() if date.month_first}
        readings = [_from_earliest(moments) for moments in (day_first, month_first) if len(moments) == len(dates)]
        if not readings:
            at = next(at for at in dates if at not in day_first)
            raise DateError(f"{quoted(dates[at].text)} has the month first, and others the day; {_ADVICE}", at)
        if readings[0] != readings[-1]:
            at = next(at for at in dates if day_first[at] != month_first[at])
            raise DateError(f"{quoted(dates[at].text)} could have the day or the month first; {_ADVICE}", at)
    return [readings[0][at] if isinstance(time, WrittenDate) else time for at, time in enumerate(times)]


def _from_earliest(moments: dict[int, datetime]) -> dict[int, float]:
    zoned = next(iter(moments.values())).tzinfo is not None
    for at, moment in moments.items():
        if (moment.tzinfo is not None) != zoned:
            raise DateError("some dates have a time zone and some have none; give it for all or for none", at)
    earliest = min(moments.values())
    seconds = ((at, (moment - earliest).total_seconds()) for at, moment in moments.items())
    return {at: int(value) if value.is_integer() else value for at, value in seconds}


def _read(text: str, numeric_orders: Sequence[str]) -> datetime | None:
    parts = _DATE_AND_TIME.fullmatch(text[:80].upper())
    if parts is None:
        return None
    words = " ".join(re.split(r"[-/., ]+", parts["date"]))
    hour = int(parts["hour"] or 0)
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"] == "PM")
    second = float((parts["second"] or "0").replace(",", "."))
    zone = {"Z": "+0000", "UTC": "+0000", "GMT": "+0000"}.get(parts["zone"], parts["zone"] or "").replace(":", "")
    clock = f"{hour}:{parts['minute'] or 0}:{second:.6f}{zone and zone.ljust(5, '0')}"
    for layout in (*numeric_orders, *_UNAMBIGUOUS):
        with suppress(ValueError):
            return datetime.strptime(f"{words} {clock}", f"{layout} %H:%M:%S.%f{zone and '%z'}")
    return None
