"""The `rverify` command: finds each subcommand when it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module

import click

from rverify import __version__
from rverify.base.text import suggestion

# Importing only the command that runs keeps `check` and `run` quick to start.
_SECTIONS = {
    "Verify": {"show": "show", "dump": "dump", "restrict": "restrict", "check": "check", "doctor": "doctor"},
    "Place and bind": {"place": "place", "env": "env"},
    "One box": {"run": "run", "init": "init", **dict.fromkeys(("wait", "logs", "cancel"), "jobs")},
    "Operate": {
        **dict.fromkeys(("status", "why", "events"), "observe"),
        "usage": "usage",
        **dict.fromkeys(("drain", "undrain", "set", "pin", "hold", "release", "pause", "resume"), "operate"),
    },
    "Plug in": {"flux": "flux", "slurm": "slurm"},
    "Test": {"nest": "nest", "synth": "synth"},
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(
            import_module(f"rverify.cli.commands.{_MODULES[cmd_name]}"), f"{cmd_name}_command"
        )
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}{suggestion(args[0], _MODULES)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = [(name, self.get_command(ctx, name)) for name in names]
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), cmd.get_short_help_str(70)) for name, cmd in commands if cmd])


@click.group(
    "rverify", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="rverify")
def cli() -> None:
    """Make sure that a job gets the GPUs it was allocated, at any nesting depth, and that they are the right ones.

    Exit status: 0 fine; 1 an error finding, or a job not placed; 2 bad usage or input.

    \b
    Examples:
      rverify show                               the GPUs of this machine
      rverify check R.json --topology node.xml   is this allocation sound?
      rverify run --max-sessions 4 -- ./encode   share this machine's GPUs
      eval "$(_RVERIFY_COMPLETE=bash_source rverify)"   shell completion (also zsh_, fish_)
    """


def load_typed_command(words: Sequence[str]) -> None:
    """Do the imports of the command that is about to run."""
    cli.get_command(click.Context(cli), words[0] if words else "")


def run_typed_command() -> int | None:
    """The exit status of the command that was typed."""
    try:
        status: int | None = cli.main(prog_name="rverify", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return 2
    except click.Abort:
        raise KeyboardInterrupt from None
    return status
