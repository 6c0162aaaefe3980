"""Change some lines of one of Slurm's files, and leave every other byte as it is."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from rverify.base.errors import InputError
from rverify.base.files import read_bytes
from rverify.base.limits import MAX_XML_BYTES
from rverify.plugins.slurm.conf.lines import Line, encoding_problem, physical_lines, split_comment
from rverify.plugins.slurm.slurmd.identity import ID_COMMENT, NEAR_COMMENT

_ID_COMMENT_PATTERN = re.compile(rf"# {ID_COMMENT} [0-9,-]+( {NEAR_COMMENT} [0-9,-]+)?\s*")


class ConfText:
    """The text of one file, with pending changes to some of its lines. An absent file counts as empty.

    Each change names a `Line` that was read from this file. Line numbers stay those of the original throughout.
    """

    def __init__(self, path: str) -> None:
        data = read_bytes(path, MAX_XML_BYTES) if os.path.exists(path) else b""
        if problem := encoding_problem(data):
            raise InputError(problem, path)
        self._original = physical_lines(data, path)
        self._changed: dict[int, str] = {}  # the new text, by index into _original

    def text(self) -> str:
        """Return the whole text, with the changes."""
        return "".join(self._changed.get(index, line) for index, line in enumerate(self._original))

    def replace(self, line: Line, texts: Iterable[str], *, moves_last_comment: bool = False) -> None:
        """Replace a line, and its continuation lines, with `texts`.

        The site's comments on it are kept as lines of their own. With `moves_last_comment`, the comment at its end is
        dropped, because the caller writes that elsewhere.
        """
        start = line.number - 1
        indexes = range(start, min(start + line.length, len(self._original)))
        comments = [split_comment(self._original[index].rstrip("\r\n"))[1] for index in indexes]
        if moves_last_comment and line.comment:
            comments.pop()
        kept = [comment for comment in comments if comment and not _ID_COMMENT_PATTERN.fullmatch(comment)]
        self._changed.update(dict.fromkeys(indexes, ""))
        self._changed[start] = "".join(f"{text}\n" for text in (*kept, *texts))

    def remove(self, line: Line) -> None:
        """Delete a line, and keep the site's comments on it."""
        self.replace(line, ())

    def set_hosts(self, line: Line, hosts: str) -> None:
        """Make a line of gres.conf apply to only this hostlist, and keep the rest of it as it is written."""
        index = line.number - 1
        first = self._original[index]
        if line.first_key != "nodename":
            self._changed[index] = f"NodeName={hosts} {first.lstrip(' ')}"
            return
        written = line.pairs()["nodename"].value
        found = re.match(rf"(\s*nodename\s*=\s*){re.escape(written)}", first, re.IGNORECASE)
        if found:
            self._changed[index] = found[1] + hosts + first[found.end() :]
        else:  # the hostlist continues in the next line
            comment = f"  # {line.comment}" if _ID_COMMENT_PATTERN.fullmatch(f"# {line.comment}") else ""
            self.replace(line, [f"NodeName={hosts} {without_node_name(line)}{comment}"])


def without_node_name(line: Line) -> str:
    """Return the pairs of a line without its NodeName=."""
    return " ".join(str(pair) for key, pair in line.pairs().items() if key != "nodename")


def append_lines(text: str, lines: Iterable[str]) -> str:
    """Return a file's text with lines added at its end, even if it ends in a backslash or with no line break."""
    added = "".join(f"{line}\n" for line in lines)
    if not added:
        return text
    if text and not text.endswith("\n"):
        text += "\n"
    last_line = text[:-1].rpartition("\n")[2]
    if split_comment(last_line)[0].rstrip().endswith("\\"):
        text += "\n"  # or the first new line would continue the last old one
    return text + added
