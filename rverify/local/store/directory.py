"""Open a state directory, after checking that nobody else can tamper with it."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError
from rverify.local.liveness.check import Liveness, Whereabouts
from rverify.local.liveness.folder_locks import jobs_with_locks
from rverify.local.liveness.job_ids import job_number
from rverify.local.liveness.pipes import JobPipes
from rverify.local.liveness.sockets import key_of_directory, list_sockets
from rverify.local.store.event_log import EventLog
from rverify.local.store.job_files import JobFiles
from rverify.local.store.json_files import JsonFiles
from rverify.local.store.layout import Layout, create_private
from rverify.local.store.permissions import require_protected, trusted_owner

_SECONDS_FOR_A_RESTORE = 4
_OWNERS_FILES = ("rules.json", "node.json")


def has_ledger(path: Path) -> bool:
    """Return whether a `run` or an `init` has stored a ledger in the state directory at this path."""
    return os.path.exists(path / "node.json")


class StateDirectory:
    """An open state directory, with a handle on each kind of file in it.

    With `create`, whatever is missing is made. A directory `within` a job is that of the runs inside that job, and
    `origin` is then the directory of the outermost job.
    """

    def __init__(
        self, path: Path, *, create: bool = False, within: str | None = None, origin: Path | None = None
    ) -> None:
        self.path = Path(os.path.abspath(path))
        self.may_create = create
        self.within = within
        self.origin = origin or self.path
        self.key = key_of_directory(self.path)
        self._require_access()
        self._wait_for_restore()
        if create and not self.path.exists():
            self._require_no_jobs_of_others()
            create_private(self.path)
        elif not create and not has_ledger(self.path):
            cause = "holds no ledger" if self.path.exists() else "does not exist"
            raise InputError(f"the state directory {cause}; `rverify run` starts one", str(self.path))
        # The folders above a directory within a job were checked when the outer one was opened.
        owner = self.path.stat().st_uid if within else trusted_owner(self.path)
        self.use_layout(Layout.detect(self.path, owner))
        self._require_protected_files()

    def use_layout(self, layout: Layout) -> None:
        """Look for the files where this layout has them. `init --group` changes it under running jobs."""
        self.layout = layout
        self.json_files = JsonFiles(layout, remembers=self.may_create)
        self.pipes = JobPipes(layout.pipes, layout.is_shared)
        self.events = EventLog(layout.queue, layout.group)
        self.job_files = JobFiles(layout)
        self._folders = (layout.pipes, layout.queue, layout.users) if layout.is_shared else (layout.pipes,)

    def new_group_layout(self) -> Layout | None:
        """Return the layout on disk if `init --group` has opened this private directory since, or else None."""
        if self.layout.is_shared:
            return None
        layout = Layout.detect(self.path, self.layout.owner)
        return layout if layout.is_shared else None

    def inside(self, job_id: str, uid: int, *, create: bool = False) -> StateDirectory:
        """Open the directory of the runs within one of this directory's jobs."""
        if create:
            self.layout.make_own_folder("jobs")
        path = Path(self.job_files.path(job_id, "within", uid))
        return StateDirectory(path, create=create, within=job_id, origin=self.origin)

    def liveness(self) -> Liveness:
        """Return a fresh view of which jobs are alive."""
        layout = self.layout
        return Liveness(
            self.pipes, Whereabouts(self.path, self.key, self.within, self.origin, layout.owner, layout.group)
        )

    def live_job_ids(self) -> list[str]:
        """Return the jobs that are alive, in order, whatever ledger.json says."""
        liveness = self.liveness()
        with_pipes = filter(liveness.is_alive, self.pipes.job_ids())
        with_sockets = (entry.job_id for entry in liveness.sockets if liveness.is_trusted(entry))
        return sorted({*with_pipes, *with_sockets}, key=job_number)

    def require_owner(self) -> None:
        """Raise InputError unless the caller owns the directory."""
        if not self.layout.is_mine:
            what = "the policy or control the queue" if self.layout.is_shared else "this state directory"
            raise InputError(f"only its owner, {name_of_uid(self.layout.owner)}, can change {what}", str(self.path))

    def restore_folders(self) -> None:
        """Make again any folder that has been deleted, and check once more that the directory is protected."""
        layout = self.layout
        if not all(map(os.path.isdir, self._folders)):
            if not layout.is_mine:
                raise self.json_files.lost_error("its folders")
            if self.may_create and self.within:
                self.path.mkdir(mode=0o700, exist_ok=True)
            elif self.may_create:
                create_private(self.path)
                trusted_owner(self.path)  # someone else may have made it, or a folder above it, in the meantime
            require_protected(self.path, layout.owner)
            layout.make_folders()
        require_protected(self.path, layout.owner)

    def _require_access(self) -> None:
        if self.path.is_dir() and not os.access(self.path, os.R_OK | os.X_OK):
            owner = name_of_uid(self.path.stat().st_uid)
            raise InputError(f"it is open only to {owner}, and to the group that {owner} has named", str(self.path))

    def _require_protected_files(self) -> None:
        names = list(_OWNERS_FILES)
        if not self.layout.is_shared:
            names += ["ledger.json", "leases"]
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                require_protected(self.path / name, self.layout.owner)

    def _wait_for_restore(self) -> None:
        """Give running jobs a moment to write back the policy and the drains, if those were deleted under them."""
        deadline = time.monotonic() + _SECONDS_FOR_A_RESTORE
        while not all(os.path.exists(self.path / name) for name in _OWNERS_FILES):
            has_jobs = any(list_sockets(self.key)) or jobs_with_locks(self.path)
            if time.monotonic() > deadline or not has_jobs:
                return
            time.sleep(0.1)

    def _require_no_jobs_of_others(self) -> None:
        """Refuse to create a private directory where a group's was deleted. It would hand out GPUs that are in use."""
        others = sorted({name_of_uid(entry.uid) for entry in list_sockets(self.key) if entry.uid != os.geteuid()})
        if others:
            cause = f"the state directory was deleted under jobs of {', '.join(others)}"
            raise InputError(f"{cause}. Its admin must run `rverify init --group` again", str(self.path))
