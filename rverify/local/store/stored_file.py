"""Read and replace one of the JSON files of a state directory, each of which has a version."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from rverify.base.atomic import replace_file
from rverify.base.errors import InputError
from rverify.base.files import read_regular

_Value = TypeVar("_Value")


class DamagedError(InputError):
    """A file holds something that no release of rverify writes."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"the file is damaged ({cause!r:.200}). Remove it; running jobs keep their place", str(path))


class LaterVersionError(InputError):
    """A file was written by a later release. It is never written over."""


@contextlib.contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn any error that bad data causes within the block into a DamagedError for this file."""
    try:
        yield
    except (LaterVersionError, DamagedError):
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise DamagedError(path, error) from None


class StoredFile(Generic[_Value]):
    """A JSON file that is parsed again only once its bytes have changed. Until then `read` returns the same object.

    `parse` takes any version up to `latest_version`. With an `owner`, a file of another user counts as damaged.
    """

    def __init__(
        self, path: Path, latest_version: int, parse: Callable[[dict[str, Any]], _Value], owner: int | None
    ) -> None:
        self.path = path
        self.version: int | None = None  # as last read or written; None if the file was absent or damaged
        self._latest_version = latest_version
        self._parse = parse
        self._owner = owner
        self._cached_bytes: bytes | None = None
        self._cached_value: _Value | None = None
        self._cached_version: int | None = None

    def read(self) -> _Value | None:
        """Return the parsed file, or None if it is absent or a loss of power has left it empty or full of NULs."""
        self.version = None
        try:
            data = read_regular(self.path, self._owner)
        except PermissionError as error:
            raise InputError(f"cannot read it: {error.strerror}", str(self.path)) from None
        except OSError as error:
            raise DamagedError(self.path, error.strerror) from None
        if not data or not data.strip(b"\0"):
            return None
        if data != self._cached_bytes:
            with reporting_damage(self.path):
                stored = json.loads(data)
                if stored["version"] not in range(1, self._latest_version + 1):
                    message = f"has version {stored['version']!r:.20}; upgrade rverify to read it"
                    raise LaterVersionError(message, str(self.path))
                self._cache(data, self._parse(stored), stored["version"])
        self.version = self._cached_version
        return self._cached_value

    def write(self, folder: int, value: _Value, stored: dict[str, Any], *, durable: bool) -> None:
        """Replace the file, in its open folder and under the lock. `value` is what `stored` would be parsed to."""
        data = json.dumps(stored).encode()
        try:
            replace_file(self.path.name, data, 0o644, dir_fd=folder, durable=durable, sole_writer=True)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(self.path)) from None
        self._cache(data, value, stored["version"])
        self.version = stored["version"]

    def _cache(self, data: bytes, value: _Value, version: int) -> None:
        self._cached_bytes = data
        self._cached_value = value
        self._cached_version = version
