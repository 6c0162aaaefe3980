"""Build the command of a run's jobspec, which starts the user's command as `run` does on one box.

Flux alone would expand `{{...}}` in the arguments, refuse bytes that are not UTF-8, and go on in /tmp where the
directory is missing. So a few lines of /bin/sh come first, and then execute the command.
"""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rverify.plugins.fluxcore.queue.records import Settings, decode_word

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_NEEDS_ESCAPING = re.compile(rb"([\x80-\xff]+|\{)")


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
    if all(map(_is_plain, words)):
        command = ["/bin/sh", "-c", "\n".join([*script, 'exec "$@"']), "rverify", *(word.decode() for word in words)]
    else:
        command = ["/bin/sh", "-c", "\n".join([*script, "exec " + " ".join(map(_shell_word, words))]), "rverify"]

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


def _is_plain(word: bytes) -> bool:
    """Return whether Flux passes an argument on as it is."""
    return b"{{" not in word and is_utf8(word)


def _shell_word(word: bytes) -> str:
    r"""Quote any bytes for the shell, as ASCII in which no two braces meet.

    >>> print(_shell_word(b"a {{b}} \xff"))
    'a '\{\{'b}} '"$(printf '\377')"
    """
    pieces = []
    for piece in filter(None, _NEEDS_ESCAPING.split(word)):
        if piece == b"{":
            pieces.append("\\{")
        elif piece.isascii():
            pieces.append(shlex.quote(piece.decode()))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in piece)
            pieces.append(f"\"$(printf '{octal}')\"")
    return "".join(pieces) or "''"
