"""Write the files of `flux install`, `slurm install` and `slurm gres-conf`, and keep a copy of what they replace."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from rverify.base.atomic import write_atomic
from rverify.base.errors import InputError
from rverify.base.text import printable
from rverify.cli.options.common import json_option, options
from rverify.cli.render.terminal import echo_json

dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
install_options = options(
    dry_run_option,
    click.option("--uninstall", is_flag=True, help="Undo an installation."),
    json_option,
)

Texts = Mapping[Path, "str | None"]  # the text of each file, or None for no file


class FileChange(NamedTuple):
    """The change that is planned or made to one file."""

    path: Path
    action: str  # keep, create, update or remove
    backup: Path | None  # where the old content is kept


def install_files(files: Texts, dry_run: bool, as_json: bool, advice: str, unchanged: Texts | None = None) -> None:
    """Write each file, or remove it if its text is None, and say so. `advice` is printed if something changed.

    `unchanged` is as for `change_files`. By default, files that are replaced get a backup and removed ones do not.
    """
    if unchanged is None:
        unchanged = {path: _text_of(path) for path, text in files.items() if text is None}
    changes = change_files(files, dry_run, unchanged)
    if as_json:
        echo_json(changes_as_json(changes, dry_run))
        return
    echo_changes(changes, dry_run)
    if not dry_run and any(change.action != "keep" for change in changes):
        click.echo(advice)


def change_files(files: Texts, dry_run: bool, unchanged: Texts) -> list[FileChange]:
    """Write or remove each file. All backups are made first, so a failure half-way loses nothing.

    `unchanged` maps a file to a text that is not worth a backup, such as one that rverify can write again.
    """
    changes = [_planned_change(path, text, unchanged.get(path)) for path, text in files.items()]
    if dry_run:
        return changes
    for change in changes:
        if change.backup:
            _copy(change.path, change.backup)
    for change in changes:
        if change.action != "keep":
            _write(change.path, files[change.path])
    return changes


def changes_as_json(changes: Sequence[FileChange], dry_run: bool) -> dict[str, object]:
    """Return the changes as `--json` prints them."""
    files = [
        {"path": str(change.path), "action": change.action, "backup": change.backup and str(change.backup)}
        for change in changes
    ]
    return {"dry_run": dry_run, "files": files}


def echo_changes(changes: Sequence[FileChange], dry_run: bool) -> None:
    """Print a line for each file that changes, or else "nothing to change"."""
    made = [change for change in changes if change.action != "keep"]
    for change in made:
        verb = f"would {change.action}" if dry_run else change.action
        copy = f", with a copy of the old one in {change.backup.name}" if change.backup else ""
        click.echo(printable(f"{verb} {change.path}{copy}"))
    if not made:
        click.echo("nothing to change")
    elif dry_run:
        click.echo("nothing was changed")


def _planned_change(path: Path, text: str | None, unchanged: str | None) -> FileChange:
    """Decide what to do to a file. A script with the right text is still rewritten if it is not executable."""
    old = _text_of(path)
    if old is None:
        return FileChange(path, "keep" if text is None else "create", None)
    if old == text:
        cannot_run = _is_script(path, old) and not path.stat().st_mode & stat.S_IXUSR
        return FileChange(path, "update" if cannot_run else "keep", None)
    backup = None if old == unchanged else _free_backup_name(path)
    return FileChange(path, "remove" if text is None else "update", backup)


def _text_of(path: Path) -> str | None:
    """Return a file's text, decoded so that it encodes to the same bytes, or None if there is no such file."""
    with _explained("read it", path):
        return path.read_bytes().decode(errors="surrogateescape") if path.exists() else None


def _is_script(path: Path, text: str) -> bool:
    """Tell whether a file must be executable. A daemon only reads Lua, even if the site has begun it with #!."""
    return text.startswith("#!/") and path.suffix != ".lua"


def _free_backup_name(path: Path) -> Path:
    """Return an unused NAME.rverify-N.bak. It matches no *.conf, *.py or *.lua, so Slurm and Flux do not read it."""
    names = (path.with_name(f"{path.name}.rverify-{number}.bak") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _copy(path: Path, backup: Path) -> None:
    """Copy a file with its owner and permissions, but so that it cannot be run, and never over another file."""
    with _explained("write a backup there", backup):
        old = path.stat()
        with open(os.open(backup, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(path.read_bytes())
            file.flush()
            os.fsync(file.fileno())
        _give_owner(backup, old)
        backup.chmod(old.st_mode & 0o666)


def _write(path: Path, text: str | None) -> None:
    """Replace or remove one file. A replaced file keeps its owner and permissions, but a script becomes executable."""
    if text is None:
        with _explained("remove it", path):
            path.unlink()
        return
    with _explained("make it", path.parent):
        _make_folder(path.parent)
    old = path.stat() if path.exists() else None
    if _is_script(path, text):
        write_atomic(path, text, 0o755)
    else:
        write_atomic(path, text, None if old else 0o644)
    if old:
        _give_owner(path, old)


def _make_folder(folder: Path) -> None:
    """Make any missing folders, open to all whatever the umask, since jobs run our scripts as their users."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir()
        folder.chmod(0o755)


def _give_owner(path: Path, old: os.stat_result) -> None:
    """Give a file the old file's owner, so that a daemon can still read it. Only root can, and only root needs to."""
    with contextlib.suppress(PermissionError):
        os.chown(path, old.st_uid, old.st_gid)


@contextlib.contextmanager
def _explained(action: str, path: Path) -> Iterator[None]:
    """Turn an OSError into the message "cannot ACTION" about `path`."""
    try:
        yield
    except OSError as error:
        hint = "; this may need root" if isinstance(error, PermissionError) else ""
        raise InputError(f"cannot {action}: {error.strerror}{hint}", str(path)) from None
