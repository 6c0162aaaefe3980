"""Split the output of `sacct -P` into rows, whatever its --delimiter.

sacct quotes nothing. So a value may hold the delimiter, as AllocTRES does under `--delimiter=,`, and a job's name may
hold a line break. A spreadsheet that saved the output again quotes as CSV does.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError

COLUMNS = (
    "JobID,User,Account,Partition,State,Submit,Eligible,Start,Elapsed,NTasks,NodeList,AllocTRES,ReqTRES,TRESUsageInTot"
)
COMMAND = f"sacct -aDP -S now-30days -o {COLUMNS}"

_ANCHOR_HEADING = re.compile(r"job ?id(?: ?raw)?|alloctres|reqtres", re.IGNORECASE)
# A line with an anchor, and with two of these headings in all, is sacct's header.
_SLURM_HEADING = re.compile(r"jobid(raw)?|(alloc|req)tres|elapsed(raw)?|nnodes|alloccpus|ncpus|exitcode")
_COMMAND_OR_COMMENT = re.compile(r"\bsacct |^\s*#")
_TRES_ENTRY = r"[a-z]+(?:/[^=,\s]+)?=(?:[-+.\w]+|[-0-9]+:[0-9]{2}:[0-9]{2})"
_TRES_LIST = re.compile(rf"(?:{_TRES_ENTRY}(?:,{_TRES_ENTRY})*)?")
_MAX_LINES_BEFORE_HEADER = 30
_MAX_HEADER_LENGTH = 8000
_MAX_COLUMNS = 300  # sacct has about 120
_MAX_DELIMITER_LENGTH = 16
_MAX_EXTRA_FIELDS = 200
_CSV_DELIMITERS = ("\t", ";", ",")
# These columns hold a user's own text, which may contain anything.
_FREE_TEXT = frozenset({"jobname", "submitline", "comment", "admincomment", "extra", "constraints", "workdir"})
# These may be lists of any words, but hardly ever are for a job that ran.
_SELDOM_LISTS = frozenset({"partition", "nodelist", "flags", "licenses", "qosreq", "reqgres", "allocgres"})


class Header(NamedTuple):
    """The first line of an output."""

    line: int
    delimiter: str
    columns: Sequence[str]  # the headings in lower case


class Row(NamedTuple):
    """A job or a step."""

    header: Header  # a file has several if outputs were joined in it
    line: int
    cells: Mapping[str, str]  # by heading in lower case


class _Form(NamedTuple):
    """What the values of a column look like."""

    punctuation: str  # the characters in them that someone might choose as a delimiter
    fits: Callable[[str], object]


def _is_one_tres_list(text: str) -> bool:
    """Return whether the text is `NAME=AMOUNT,...` with no name twice. A repeat is the start of the next column."""
    if not _TRES_LIST.fullmatch(text):
        return False
    names = re.findall("([^,=]+)=", text)
    return len(set(names)) == len(names)


_CLOCK = r"[0-9]+:[0-9]+(:[0-9]+)?(Z|[-+][0-9]{4})?"  # SLURM_TIME_FORMAT may add the zone
_TIME = _Form("-: ", re.compile(rf"[0-9][-./0-9]{{5,11}}([T ]{_CLOCK})?|Unknown|None|").fullmatch)
_ELAPSED = _Form("-:", re.compile(r"([0-9]+-)?[0-9]+(:[0-9]{2}){1,2}|[-+.0-9Ee]*|INVALID").fullmatch)
_COUNT = _Form("", re.compile(r"[-+.0-9EeK]*").fullmatch)
_TRES = _Form(",:/=._-", _is_one_tres_list)
_ONE_FIELD = _Form("", lambda text: True)
# For the other columns, such as Timelimit and ExitCode.
_CLOCK_OR_WORD = _Form(":", re.compile(r"[^:]*|[0-9]+:[0-9]+|[-0-9]+(:[0-9]{2}){1,2}(\.[0-9]+)?").fullmatch)
_HOSTS = r"[-a-zA-Z_.]*(?:(?:[0-9]|\[[-0-9,]+\])[-a-zA-Z_.]*)+"  # n1, gpu[1,3-4]-ib
_FORMS = {
    **dict.fromkeys(("submit", "eligible", "start", "end"), _TIME),
    **dict.fromkeys(("jobid", "jobidraw"), _Form(",", re.compile(r"[0-9][^\s,\[]*(\[[^\]]*\]?)?").fullmatch)),
    **dict.fromkeys(("alloctres", "reqtres"), _TRES),
    **dict.fromkeys(("elapsedraw", "nnodes", "ncpus", "alloccpus", "ntasks", "uid"), _COUNT),
    **dict.fromkeys(("user", "account", "cluster"), _ONE_FIELD),
    "elapsed": _ELAPSED,
    "state": _Form(" _", re.compile(r"[A-Z_]*|CANCELLED by [0-9]+").fullmatch),
    "nodelist": _Form(", -", re.compile(rf"None assigned|[-\w.]*|{_HOSTS}(,{_HOSTS})*").fullmatch),
    "flags": _Form(",", re.compile(r"\w*|(Sched|Start)\w+(,(Sched|Start)\w+)*").fullmatch),
}


def is_sacct(text: str) -> bool:
    """Return whether the text looks like sacct's output, with a header or without one."""
    return _first_header(text) is not None or bool(re.match(r"\s*[0-9][0-9_+]*\|.*\|", text))


def read_header(text: str, source: str) -> Header:
    """Return the first header. Raise InputError if there is none, or if the output is not of `sacct -P`."""
    header = _first_header(text)
    if not text.strip():
        raise InputError(f"the file is empty. Make it with: {COMMAND}", source)
    if header is None and text.lstrip().startswith("{"):
        raise InputError(f"this is JSON, and only the output of sacct -P is read. Make it with: {COMMAND}", source)
    if header is None:
        raise InputError(f"the header is missing, so the columns are unknown. Leave out -n: {COMMAND}", source, 1)
    headings, following = [*text.split("\n", header.line + 1), ""][header.line - 1 : header.line + 1]
    is_aligned = len(set(re.findall(" +", headings))) > 1 or following.startswith("--")
    if is_aligned and not header.delimiter.strip(" "):
        raise InputError(f"sacct cuts values short in this form. Add -P: {COMMAND}", source, header.line)
    return header


def read_rows(text: str, header: Header, source: str) -> Iterator[Row]:
    """Yield the rows after the first header, each with exactly one value for each column.

    A line break in free text spreads a row over several lines, and a delimiter in a value adds fields. Both are undone.
    """
    fields: list[str] = []  # of the row that is being collected
    row_line = 0
    for line_number, line in enumerate(text.split("\n")[header.line :], header.line + 1):
        columns = header.columns
        line_fields = _split(line, header.delimiter)
        if fields:
            fields += line_fields[1:]  # the first is the rest of the broken text, which is not needed
        elif later_header := _later_header(line, line_number):
            header = later_header
            continue
        elif _is_no_row(line, line_fields, header):
            continue
        else:
            fields = line_fields
            row_line = line_number
        if len(fields) == len(columns) - 1 and not columns[-1]:
            fields.append("")  # `sacct -p` ends each line with a delimiter, which an editor may have dropped
        if len(fields) < len(columns) and not _FREE_TEXT.isdisjoint(columns):
            continue
        values = fields if len(fields) == len(columns) else _rejoin(fields, header)
        if values is None:
            break
        yield Row(header, row_line, dict(zip(columns, map(str.strip, values))))
        fields = []
    if fields:
        expected = len(header.columns)
        cause = "is the file truncated?" if len(fields) < expected else f"does a value hold a {header.delimiter!r}?"
        raise InputError(f"the row has {len(fields)} fields, and the header has {expected}; {cause}", source, row_line)


def _first_header(text: str) -> Header | None:
    first_lines = text.split("\n", _MAX_LINES_BEFORE_HEADER)[:_MAX_LINES_BEFORE_HEADER]
    headers = (_parse_header(line, number) for number, line in enumerate(first_lines, 1))
    return next(filter(None, headers), None)


def _later_header(line: str, number: int) -> Header | None:
    """Return the header of another output that was appended. A job's row has digits, even if its name is a heading."""
    return None if re.search("[0-9]", line) else _parse_header(line, number)


def _parse_header(line: str, number: int) -> Header | None:
    """Return a line as a header, or None if it is not one.

    The delimiter is some of the text just before or after a heading such as JobID: whichever gives the most known
    headings, then the fewest others, and then is the longest.
    """
    unquoted = line.replace('"', "")
    anchor = _ANCHOR_HEADING.search(unquoted)
    if anchor is None or len(line) > _MAX_HEADER_LENGTH or _COMMAND_OR_COMMENT.search(line):
        return None
    candidates = set()
    for length in range(1, _MAX_DELIMITER_LENGTH + 1):
        for nearby in (unquoted[anchor.end() :][:length], unquoted[: anchor.start()][-length:]):
            candidates.add(nearby.strip(" ") or nearby)  # spaces around a delimiter may only be there to align it

    def columns_under(delimiter: str) -> list[str]:
        return [name.strip().lower().replace(" ", "") for name in unquoted.split(delimiter)]

    def merit(delimiter: str) -> tuple[int, int, int]:
        columns = columns_under(delimiter)
        return len(_FORMS.keys() & columns), -len(columns), len(delimiter)

    delimiter = max(sorted(candidates - {""}), key=merit, default="|")
    columns = columns_under(delimiter)
    if len(columns) > _MAX_COLUMNS or sum(1 for column in columns if _SLURM_HEADING.fullmatch(column)) < 2:
        return None
    return Header(number, delimiter, columns)


def _is_no_row(line: str, fields: Sequence[str], header: Header) -> bool:
    """Return whether a line is empty, a rule, a comment, a Markdown fence, or the rest of the last row's text."""
    if not line.strip(f"{header.delimiter} -"):
        return True
    return len(fields) == 1 and (header.columns[-1] in _FREE_TEXT or line[0] in "#`")


def _split(line: str, delimiter: str) -> list[str]:
    """Split a line into fields, and take off the quotes that a spreadsheet may have added."""
    if '"' not in line:
        return line.split(delimiter)
    if delimiter not in _CSV_DELIMITERS and not (len(delimiter) == 1 and f'"{delimiter}"' in line and line[0] == '"'):
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:
        return [line]


def _rejoin(fields: Sequence[str], header: Header) -> list[str] | None:
    """Join a row's extra fields back into the values that held the delimiter. Return None if no way of doing so fits.

    Under `JobID|JobName|Elapsed`, the fields of `7|a|b|00:10` become `7`, `a|b` and `00:10`.
    """
    if not 0 < len(fields) - len(header.columns) <= _MAX_EXTRA_FIELDS:
        return None
    values = _best_reading(fields, header, _FREE_TEXT)
    if values is None and header.delimiter == ",":
        values = _best_reading(fields, header, _FREE_TEXT | _SELDOM_LISTS)
    return values


def _best_reading(fields: Sequence[str], header: Header, any_text: frozenset[str]) -> list[str] | None:
    """Divide fields among the columns, so that each gets a value of its form. Those in `any_text` may get any.

    A column with a form takes as many fields as fit that form, and one in `any_text` as few as it must.
    """
    columns = header.columns
    dead_ends = set()

    def read_from(position: int, first: int) -> list[str] | None:
        """Return the values of the columns from `position` on, which start with the field `first`."""
        if position == len(columns):
            return [] if first == len(fields) else None
        if (position, first) in dead_ends:
            return None
        last_end = len(fields) - (len(columns) - position - 1)  # each later column needs a field
        ends: Sequence[int] = range(first + 1, last_end + 1)
        form = None if columns[position] in any_text else _form_of(columns[position], header.delimiter)
        if form:
            ends = ends[::-1] if header.delimiter in form.punctuation else ends[:1]
        for end in ends:
            value = header.delimiter.join(fields[first:end])
            if form is None or form.fits(value.strip()):
                rest = read_from(position + 1, end)
                if rest is not None:
                    return [value, *rest]
        dead_ends.add((position, first))
        return None

    return read_from(0, 0)


def _form_of(column: str, delimiter: str) -> _Form:
    if column.startswith("tresusage"):
        return _TRES
    return _FORMS.get(column, _CLOCK_OR_WORD if delimiter == ":" else _ONE_FIELD)
