"""Run the commands of `make test-gpu`, so that the whole of it ends within five minutes whatever hangs."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, NamedTuple

RVERIFY = str(Path(sys.executable).with_name("rverify"))

# In seconds.
_MAX_PER_COMMAND = 90
_GRACE = 15  # for a command to end once it is told to
_DEADLINE = time.monotonic() + 210  # leaves time to end a job and its Flux instance

_MAX_QUOTED = 400  # characters of a command's output


class FailedError(Exception):
    """A row has failed, for the reason in the message."""


class SkippedError(Exception):
    """A row cannot be tried on this machine, for the reason in the message."""


class Background(NamedTuple):
    """A command that is running, and has printed a line of JSON."""

    process: subprocess.Popen
    errors: IO[bytes]
    printed: dict

    def wait_for_message(self, text, seconds):
        """Return whether the command's standard error has this text, or gets it within the time."""
        deadline = time.monotonic() + min(seconds, require_time_left())
        while text not in _text_of(self.errors):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    def wait_for_end(self):
        """Return the exit status of a command that is being ended, or None if it runs on."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_GRACE)
        return self.process.returncode


def require_time_left():
    """Return the seconds that the next command may take. Raise FailedError if the time is up."""
    left = _DEADLINE - time.monotonic()
    if left <= 0:
        raise FailedError("not tried: the rows before it took all the time")
    return min(left, _MAX_PER_COMMAND)


def run_for_json(words, env=None):
    """Run a command to its end, and return the JSON that it prints. A report with errors counts too."""
    with _started(words, env) as (process, errors):
        seconds = require_time_left()
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise FailedError(f"a command did not end in {seconds:.0f} s") from None
        return _parse(output, process, errors)


@contextlib.contextmanager
def run_in_background(words, env=None):
    """Start a command that prints one line of JSON and then waits for its input to end. Yield a `Background`.

    It must then exit 0, unless the block has waited for its end.
    """
    with _started(words, env) as (process, errors):
        seconds = require_time_left()
        if not select.select([process.stdout], [], [], seconds)[0]:
            raise FailedError(f"a command printed nothing in {seconds:.0f} s")
        yield Background(process, errors, _parse(process.stdout.readline(), process, errors))
        process.stdin.close()
        if process.returncode is None and process.wait(_GRACE) != 0:
            raise _error_of(process, errors)


@contextlib.contextmanager
def _started(words, env):
    """Start a command, and yield it with the file that has its standard error. It is ended after the block."""
    with tempfile.TemporaryFile() as errors:
        pipe = subprocess.PIPE
        process = subprocess.Popen(list(map(str, words)), env=env, stdin=pipe, stdout=pipe, stderr=errors)
        try:
            yield process, errors
        finally:
            process.stdin.close()
            process.terminate()  # `run` and Flux then end their jobs
            try:
                process.wait(_GRACE)
            except subprocess.TimeoutExpired:
                process.kill()


def _parse(output, process, errors):
    try:
        return json.loads(output)
    except ValueError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
        raise _error_of(process, errors) from None


def _error_of(process, errors):
    return FailedError(f"exit status {process.returncode}: {_text_of(errors).strip()[-_MAX_QUOTED:]}")


def _text_of(file):
    """Read a file that a command is writing, without moving the offset that it shares with that command."""
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), size, 0).decode(errors="replace")
