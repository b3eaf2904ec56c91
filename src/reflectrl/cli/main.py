"""The `reflectrl` command: its subcommands and exit statuses."""

import importlib
import logging
import sys
from typing import Annotated

import typer

from reflectrl import __version__
from reflectrl.base.errors import InputError, RunError
from reflectrl.cli.display import NoticeHandler, say
from reflectrl.cli.flags import GroupedHelp

# Each is a module of this package with a function `command`.
COMMANDS = [
    "search",
    "resume",
    "eval",
    "compare",
    "export",
    "report",
    "study",
    "reward",
    "record",
    "explore",
    "train",
    "tasks",
    "check",
]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name in COMMANDS:
    app.command(_name, cls=GroupedHelp)(importlib.import_module(f"reflectrl.cli.{_name}").command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Reinforcement learning in which a language model reads what happened and says what to try next."""


def main(arguments: list[str] | None = None) -> None:
    logging.getLogger("reflectrl").handlers = [NoticeHandler()]
    try:
        app(arguments, prog_name="reflectrl")
    except (InputError, RunError) as error:
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        say(f"Error: The system refused: {error}. Check disk space and permissions, then try again.")
        sys.exit(1)
