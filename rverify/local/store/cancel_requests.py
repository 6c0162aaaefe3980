"""Ask a job to end, in a way that shows who asks: by a file, cancel/ID, in the caller's own home."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rverify.base.atomic import create_file, discard_file
from rverify.base.files import read_regular
from rverify.local.store.job_record import JobRecord
from rverify.local.store.layout import Layout


@contextlib.contextmanager
def cancel_request(layout: Layout, record: JobRecord) -> Iterator[None]:
    """Ask a job to end. The request is withdrawn after the block, and stays if the block fails."""
    path = layout.make_own_folder("cancel") / record.id
    discard_file(path)
    create_file(path, _token(record), 0o644)
    yield
    discard_file(path)


def is_cancel_requested(layout: Layout, record: JobRecord) -> bool:
    """Return whether the job's user, the admin or root has asked it to end."""
    for uid in filter(layout.has_home, {record.user, layout.owner, 0}):
        with contextlib.suppress(OSError):
            if read_regular(layout.home(uid) / "cancel" / record.id, uid) == _token(record):
                return True
    return False


def _token(record: JobRecord) -> bytes:
    """Return the content of a cancel request. It keeps a stale one from ending a later job with the same id."""
    return repr(record.submitted).encode()
