"""Build the command of a run's jobspec, which starts the user's command as `run` does on one box.

Flux alone would expand `{{...}}` in the arguments, refuse bytes that are not UTF-8, and go on in /tmp where the
directory is missing. So a few lines of /bin/sh come first, and then execute the command.
"""

from __future__ import annotations

import itertools
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rverify.plugins.fluxcore.queue.records import Settings, decode_word

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_NEEDS_ESCAPING = re.compile(r"([\udc80-\udcff]+|\{)")  # bytes that are not UTF-8, or a brace


def task_command(argv: Sequence[str], settings: Settings, directory: str, *, merge_output: bool) -> list[str]:
    """Return the command for a jobspec. `argv` is encoded. With `merge_output`, stderr goes to stdout, in order."""
    words = [decode_word(word) for word in argv]
    if settings.odd_variables:
        if b"=" in words[0]:  # `env` would take the command for one more variable. This `nice` only executes it
            words = [b"nice", b"-n", b"0", b"--", *words]
        words = [b"env", b"--", *map(decode_word, settings.odd_variables), *words]

    script = ["exec 2>&1"] if merge_output else []
    script.append(_directory_check(directory))
    script.append(f"umask {settings.umask:03o}")
    script.append(_exec_line(words))
    plain_words = [word.decode() for word in words if _is_plain(word)]
    command = ["/bin/sh", "-c", "\n".join(script), "rverify", *plain_words]

    if settings.batch.grace is None:
        return command
    return [sys.executable, "-I", "-S", str(_SUPERVISOR), str(settings.batch.grace), *command]


def is_utf8(data: bytes) -> bool:
    """Return whether these bytes can be text in a jobspec."""
    return data.decode(errors="replace").encode() == data


def _directory_check(directory: str) -> str:
    """Return a line of shell that ends the job unless it runs in this directory."""
    word = _shell_word(directory.encode())
    complaint = f'printf "rverify: %s cannot enter the directory %s\\n" "$(uname -n)" {word} >&2'
    return f"[ . -ef {word} ] || {{ {complaint}; exit 126; }}"


def _exec_line(words: Sequence[bytes]) -> str:
    """Return a line of shell that executes these words, of which the plain ones are the shell's arguments.

    They are not quoted in the line, since Linux limits the script, like any one argument, to 128 KiB.
    """
    if all(map(_is_plain, words)):
        return 'exec "$@"'
    positions = itertools.count(1)
    quoted = ['"${' + str(next(positions)) + '}"' if _is_plain(word) else _shell_word(word) for word in words]
    return "exec " + " ".join(quoted)


def _is_plain(word: bytes) -> bool:
    """Return whether Flux passes an argument on as it is."""
    return b"{{" not in word and is_utf8(word)


def _shell_word(word: bytes) -> str:
    r"""Quote any bytes for the shell, as text in which no two braces meet.

    >>> print(_shell_word(b"a {{b}} \xff"))
    'a '\{\{'b}} '"$(printf '\377')"
    """
    pieces = []
    for piece in filter(None, _NEEDS_ESCAPING.split(word.decode(errors="surrogateescape"))):
        if piece == "{":
            pieces.append("\\{")
        elif _NEEDS_ESCAPING.fullmatch(piece):
            octal = "".join(f"\\{byte:03o}" for byte in piece.encode(errors="surrogateescape"))
            pieces.append(f"\"$(printf '{octal}')\"")
        else:
            pieces.append(shlex.quote(piece))
    return "".join(pieces) or "''"
