"""What the throw-away Flux instance and Slurm cluster share: a folder, a process that keeps them alive, and `run`."""

from __future__ import annotations

import os
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from rverify.base.errors import UnavailableError

Self = TypeVar("Self", bound="Sandbox")
_START_SECONDS, _STOP_SECONDS = 120, 60


class Sandbox:
    def __init__(self, name: str) -> None:
        self.folder = Path()
        self.env: dict[str, str] = {}
        self._name = name
        self._process: subprocess.Popen[str] | None = None

    def __enter__(self: Self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="rverify-"))
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def command(self, *words: object) -> list[str]:
        """The command line that runs `words` against this sandbox, given `env`."""
        return [str(word) for word in words]

    def run(
        self, *words: object, check: bool = True, timeout: float = 120, env: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end. With `check`, a failure raises an error that holds its output."""
        line = shlex.join(map(str, words))
        try:
            done = subprocess.run(
                self.command(*words),
                env={**self.env, **(env or {})},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise UnavailableError(
                f"{self._name}: `{line}` did not end in {timeout:g} s\n{self.log()[-2000:]}"
            ) from None
        if check and done.returncode:
            raise UnavailableError(f"{self._name}: `{line}` exited {done.returncode}\n{done.stdout}{done.stderr}")
        return done

    def out(self, *words: object) -> str:
        """The standard output of a command that must succeed, stripped."""
        return self.run(*words).stdout.strip()

    def wait_until(self, condition: Callable[[], object], what: str = "the condition", seconds: float = 60) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                raise UnavailableError(f"{self._name}: waited {seconds:g} s for {what}\n{self.log()[-2000:]}")
            time.sleep(0.05)

    def log(self) -> str:
        """What the daemons have written to their standard error."""
        return (self.folder / "log").read_text(errors="replace") if (self.folder / "log").exists() else ""

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        try:
            process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self) -> None:
        raise NotImplementedError

    def _spawn(self, command: Sequence[str]) -> str:
        """Start the process, which must end when its input does, and return the first line that it prints."""
        with open(self.folder / "log", "a") as log:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                command,
                env=self.env,
                cwd=self.folder,
                stdin=pipe,
                stdout=pipe,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        assert self._process.stdout is not None
        ready = select.select([self._process.stdout], [], [], _START_SECONDS)[0]
        line = self._process.stdout.readline().strip() if ready else ""
        if not line:
            raise UnavailableError(f"{self._name} did not start\n{self.log()[-2000:]}")
        return line
