"""Read an environment that was saved with `env`, `env -0`, `export -p` or from /proc/PID/environ."""

from __future__ import annotations

import re

from rverify.base.errors import InputError
from rverify.base.files import FilePath, read_text, source_name
from rverify.base.limits import MAX_XML_BYTES

_ASSIGNMENT = re.compile(r"(?:[0-9]+: +)?\s*(?:export\s+|declare\s+-\w+\s+)?([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)


def load_environment(path: FilePath) -> dict[str, str]:
    text = read_text(path, MAX_XML_BYTES, allow_nul=True)
    env = {}
    for entry in text.split("\0" if "\0" in text else "\n"):
        match = _ASSIGNMENT.fullmatch(entry)
        if match:
            value = match[2].strip()
            in_quotes = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            env[match[1]] = value[1:-1] if in_quotes else value
    if not env or text.lstrip().startswith(("<", "{")):
        cause = "holds no NAME=value lines" if text.strip() else "the file is empty"
        raise InputError(f"{cause}; save an environment with: env > FILE", source_name(path))
    return env
