import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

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
    python: Annotated[str | None, typer.Option(metavar="PATH", help="The interpreter that runs the simulator.")] = None,
    episode_timeout: Annotated[float, typer.Option(help="Seconds after which an episode counts as hung.")] = 120,
    as_json: JsonFlag = False,
) -> None:
    """Try a task's environment and name what is wrong with it. No model is called."""
    about_fmu = _introduce_fmu(task, as_json) if is_fmu(task) else {}
    with redirect_stdout(sys.stderr):
        findings = reflectrl.check(
            task,
            env_kwargs=decode_json("env_kwargs", env_kwargs),
            max_steps=max_steps,
            python=python,
            episode_timeout=episode_timeout,
        )
    for warning in findings["warnings"]:
        say(f"Note: {warning}")
    with redirect_stdout(sys.stderr if about_fmu and not as_json else sys.stdout):
        print_summary(
            findings | about_fmu if as_json else findings | {"warnings": None, "verdict": "ready for search"}, as_json
        )


def _introduce_fmu(path: str, as_json: bool) -> dict[str, Any]:
    """Print its variables and a task file. Nothing else goes to stdout, so `> plant.toml` keeps a valid one."""
    from reflectrl.tasks.fmu.archive import read_model
    from reflectrl.tasks.fmu.task_file import listing, starter_task_file, survey

    model = read_model(path)
    if not as_json:
        print(listing(model))
        print(starter_task_file(model), end="", flush=True)
    return {"fmu": survey(model), "task_file": starter_task_file(model)}
