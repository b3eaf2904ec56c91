import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

import reflectrl
from reflectrl.cli.display import print_summary, say
from reflectrl.cli.flags import JsonFlag, decode_json
from reflectrl.tasks.fmu import is_fmu


def command(
    task: Annotated[
        str, typer.Argument(help="A catalogue name, a Gymnasium id, file.py:factory, an FMU or a TOML file.")
    ],
    env_kwargs: Annotated[str, typer.Option(metavar="JSON", help="Keyword arguments of the environment.")] = "{}",
    max_steps: Annotated[int | None, typer.Option(help="Cap on an episode's steps.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Try a task's environment and name what is wrong with it. No model is called."""
    prints_task_file = is_fmu(task) and not as_json
    if prints_task_file:
        from reflectrl.tasks.fmu.archive import read_model
        from reflectrl.tasks.fmu.starter import listing, starter_task_file

        print(listing(read_model(task)))
        print(starter_task_file(read_model(task)), end="", flush=True)
    with redirect_stdout(sys.stderr):
        findings = reflectrl.check(task, env_kwargs=decode_json("env_kwargs", env_kwargs), max_steps=max_steps)
    for warning in findings["warnings"]:
        say(f"Note: {warning}")
    with redirect_stdout(sys.stderr if prints_task_file else sys.stdout):  # so that `> plant.toml` gives a task file
        print_summary(findings if as_json else findings | {"warnings": None, "verdict": "ready for search"}, as_json)
