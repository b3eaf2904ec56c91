import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

import reflectrl
from reflectrl.cli.display import print_summary, say
from reflectrl.cli.flags import JsonFlag, decode_json


def command(
    task: Annotated[str, typer.Argument(help="A catalogue name, a Gymnasium id, file.py:factory or a TOML file.")],
    env_kwargs: Annotated[str, typer.Option(metavar="JSON", help="Keyword arguments of the environment.")] = "{}",
    max_steps: Annotated[int | None, typer.Option(help="Cap on an episode's steps.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Try a task's environment and name what is wrong with it. No model is called."""
    with redirect_stdout(sys.stderr):
        findings = reflectrl.check(task, env_kwargs=decode_json("env_kwargs", env_kwargs), max_steps=max_steps)
    for warning in findings["warnings"]:
        say(f"Note: {warning}")
    print_summary(findings if as_json else findings | {"warnings": None, "verdict": "ready for search"}, as_json)
