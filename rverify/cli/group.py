"""The top-level `rverify` command, which imports each subcommand only when it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module

import click

from rverify import __version__
from rverify.base.text import suggestion

# The sections of `rverify --help`. Each maps its commands to their modules in `rverify.cli.commands`.
_SECTIONS = {
    "Verify": {"show": "show", "dump": "dump", "restrict": "restrict", "check": "check", "doctor": "doctor"},
    "Place and bind": {"place": "place", "env": "env"},
    "One box": {
        "run": "run",
        "init": "init",
        "calibrate": "calibrate",
        **dict.fromkeys(("jobs", "wait", "logs", "cancel", "rerun"), "jobs"),
    },
    "Operate": {
        **dict.fromkeys(("status", "why", "events"), "observe"),
        "usage": "usage",
        **dict.fromkeys(("drain", "undrain", "set", "pin", "hold", "release", "pause", "resume"), "operate"),
    },
    "Plug in": {"flux": "flux", "slurm": "slurm"},
    "Test": {"nest": "nest", "synth": "synth"},
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _LazyGroup(click.Group):
    """A group that imports only the command that runs, which keeps `check` and `run` quick to start."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the names of all commands, without importing any."""
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and return a command, or return None if there is none of that name."""
        if cmd_name not in _MODULES:
            return None
        module = import_module(f"rverify.cli.commands.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Find the command that `args` start with, and suggest the nearest one for a misspelling."""
        name = args[0]
        if name not in _MODULES and not name.startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {name!r}{suggestion(name, _MODULES)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands in `--help`, section by section."""
        for title, names in _SECTIONS.items():
            commands = [(name, self.get_command(ctx, name)) for name in names]
            with formatter.section(title):
                formatter.write_dl([(name.ljust(9), cmd.get_short_help_str(70)) for name, cmd in commands if cmd])


@click.group(
    "rverify", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="rverify")
def cli() -> None:
    """Make sure that a job gets the GPUs it was allocated, at any nesting depth, and that they are the right ones.

    Exit status: 0 for success; 1 if a check found an error or a job was not placed; 2 for bad usage or input.

    \b
    Examples:
      rverify show                               list the GPUs of this machine
      rverify check R.json --topology node.xml   check a Flux allocation against its hardware
      rverify run --max-sessions 4 -- ./encode   share this machine's GPUs
      eval "$(_RVERIFY_COMPLETE=bash_source rverify)"   shell completion (also zsh_, fish_)
    """


def import_command(arguments: Sequence[str]) -> None:
    """Import the module of the command that the command-line arguments name, without running it."""
    name = arguments[0] if arguments else ""
    cli.get_command(click.Context(cli), name)


def run_command_line() -> int | None:
    """Run the command in `sys.argv`, and return its exit status. None means 0."""
    try:
        status: int | None = cli.main(prog_name="rverify", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return 2
    except click.Abort:  # click's name for Ctrl-C
        raise KeyboardInterrupt from None
    return status
