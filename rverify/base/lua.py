"""Write data as Lua, for the plugins that Flux's job shell and Slurm load."""

from __future__ import annotations

import json
import os
import string
from collections.abc import Mapping

# None of these can end a string, a line or an escape.
_PLAIN_BYTES = frozenset(f"{string.ascii_letters}{string.digits} _-.,:/[]".encode())


def to_lua(value: object) -> str:
    """Return the Lua literal for a value that is made of dicts, lists, strings, numbers, booleans and None."""
    if value is None:
        return "nil"
    if isinstance(value, str):
        return '"' + "".join(map(_lua_character, os.fsencode(value))) + '"'
    if isinstance(value, Mapping):
        return "{" + ",".join(f"[{to_lua(key)}]={to_lua(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "{" + ",".join(map(to_lua, value)) + "}"
    return json.dumps(value)


def _lua_character(byte: int) -> str:
    """Spell one byte of a Lua string. All but the plain ones are escaped, so no text can become code."""
    return chr(byte) if byte in _PLAIN_BYTES else f"\\{byte:03d}"
