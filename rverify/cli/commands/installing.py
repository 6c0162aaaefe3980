"""What `flux install` and `slurm install` have in common."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import click

from rverify.base.errors import InputError
from rverify.base.files import write_atomic
from rverify.base.text import printable
from rverify.cli.options.common import json_option, options
from rverify.cli.render.terminal import echo_json

install_options = options(
    click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing."),
    click.option("--uninstall", is_flag=True, help="Undo an installation."),
    json_option,
)


def put_files(files: Mapping[Path, str | None], dry_run: bool, as_json: bool, advice: str) -> None:
    """Write each file, or remove it if its text is None. Scripts are made executable."""
    actions = {path: _action(path, text) for path, text in files.items()}
    for path, text in files.items():
        if dry_run or actions[path] == "keep":
            continue
        try:
            path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make it: {error.strerror}; this may need root", str(path.parent)) from None
        if text is None:
            path.unlink()
        else:
            write_atomic(path, text, 0o755 if text.startswith("#!") else None if path.exists() else 0o644)
    if as_json:
        echo_json(
            {"dry_run": dry_run, "files": [{"path": str(path), "action": action} for path, action in actions.items()]}
        )
        return
    for path, action in actions.items():
        if action != "keep":
            click.echo(printable(f"{'would ' * dry_run}{action} {path}"))
    click.echo(
        "nothing to change" if set(actions.values()) <= {"keep"} else "nothing was changed" if dry_run else advice
    )


def _action(path: Path, text: str | None) -> str:
    if not path.exists():
        return "keep" if text is None else "create"
    return (
        "remove" if text is None else "keep" if path.read_bytes() == text.encode(errors="surrogateescape") else "update"
    )
