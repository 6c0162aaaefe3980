"""Define what rverify keeps with a Flux job: a record in its jobspec, and memos for what becomes known later.

The record is `attributes.user.rverify`. Flux shows a jobspec only to its user and the instance's owner. Field names are
stored keys. Commands may hold any bytes and JSON may not, so they are stored in the form of `encode_word`.
"""

import os
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Optional, Union
from urllib.parse import quote_from_bytes, unquote_to_bytes

from rverify.base.errors import InputError
from rverify.base.records import from_json
from rverify.formats.batch_options import BatchOptions
from rverify.formats.command_list import ListLine

VERSION = 1
ATTRIBUTE = "rverify"

# The roles of a Flux job. The package's docstring explains the first three.
RUN = "run"
PLACEHOLDER = "placeholder"
FOLLOW_UP = "follow-up"
UNSENT = "unsent"  # it never runs. It keeps the lines that a stopped list had read from a pipe and not submitted
COPY = "copy"  # the `rerun` of a job that rverify did not submit
GIVEN_UP = "given-up"  # it never runs. It says that the user has cancelled an interrupted job, which Flux cannot note

# The keys of memos, which any user can read.
STATE_MEMO = "rverify_state"  # of a placeholder: how its list or job has ended
EXIT_STATUS_MEMO = "rverify_exit_status"  # the exit status, where Flux's own is not that of the command
SUBMITTED_MEMO = "rverify_submitted"  # of a list: no more lines will come. It is 0, or the exit status for bad input
SHUTDOWN_MEMO = "rverify_shutdown"  # the job was running when the instance began to shut down

_UNESCAPED = " " + string.punctuation.replace("%", "")


class Settings(NamedTuple):
    """What all runs of a job or list have in common, beyond their jobspec."""

    name: str
    urgency: int
    batch: BatchOptions  # with the ids in `after` as Flux prints them
    umask: int
    odd_variables: Sequence[str] = ()  # each NAME=VALUE that a jobspec or /bin/sh would lose, encoded

    @property
    def may_run_again(self) -> bool:
        """Return whether a command may have more than one run."""
        return bool(self.batch.retries or self.batch.requeue)


class StoredLine(NamedTuple):
    """A line of a list that has no run yet."""

    number: int
    command: str  # encoded


class Service(NamedTuple):
    """The address at which a `rverify run` answers for as long as it lives."""

    name: str
    rank: int


class Record(NamedTuple):
    """The record of one Flux job."""

    role: str
    settings: Optional[Settings] = None  # COPY and GIVEN_UP have none
    argv: Sequence[str] = ()  # encoded. For the placeholder of a list, it is `--each FILE`
    placeholder: Optional[int] = None  # the id of the one that it belongs to
    line: Optional[int] = None  # its number in a list
    run: int = 0  # how many runs of the command came before this one
    retries_used: int = 0
    follows: Optional[int] = None  # of a follow-up: the run that it may have to repeat
    rerun_of: Optional[str] = None
    cancels: Optional[str] = None  # of GIVEN_UP: the interrupted job
    is_list: bool = False  # this and the next three are for a placeholder
    is_input_open: bool = False  # the list is read from a pipe, which had not ended yet
    template: Any = None  # the jobspec of its runs, without the environment, which is its own
    submitter: Optional[Service] = None
    lines: Sequence[StoredLine] = ()  # for a list's placeholder those that it began with, and for UNSENT later ones
    version: int = VERSION


def read_record(jobspec: Mapping[str, Any]) -> Optional[Record]:
    """Return the record in a jobspec, or None for a job that rverify did not submit."""
    data = (jobspec["attributes"].get("user") or {}).get(ATTRIBUTE)
    if not isinstance(data, dict) or not {"role", "version"} <= data.keys():
        return None
    if data["version"] != VERSION:
        raise InputError(f"a job's record has version {data['version']}, and this rverify reads {VERSION}. Upgrade it")
    try:
        return from_json(Record, data)
    except (TypeError, AttributeError, IndexError):  # its user has written something else there
        return None


def encode_word(word: Union[str, bytes]) -> str:
    r"""Return an argument as ASCII, with other bytes escaped as in a URL.

    >>> encode_word(b"echo 5% \xff")
    'echo 5%25 %FF'
    """
    return quote_from_bytes(os.fsencode(word), _UNESCAPED)


def decode_word(word: str) -> bytes:
    """Undo `encode_word`."""
    return unquote_to_bytes(word)


def store_lines(lines: Iterable[ListLine]) -> list[StoredLine]:
    """Return lines of a list as a record holds them."""
    return [StoredLine(line.number, encode_word(line.command)) for line in lines]


def lines_of(record: Record) -> list[ListLine]:
    """Return the lines that a record holds. The run of a line holds its own."""
    if record.line is not None:
        return [ListLine(record.line, decode_word(record.argv[-1]))]
    return [ListLine(line.number, decode_word(line.command)) for line in record.lines]
