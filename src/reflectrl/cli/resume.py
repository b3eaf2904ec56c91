from typing import Annotated, Any

import typer

from reflectrl.cli.display import run_and_print
from reflectrl.cli.flags import FolderArgument, JsonFlag, RayFlag, WorkersFlag
from reflectrl.jobs import resume


def command(
    folder: FolderArgument,
    episodes: Annotated[int | None, typer.Option(help="A larger total budget for a search, finished or not.")] = None,
    steps: Annotated[int | None, typer.Option(help="A new total of steps for train, finished or not.")] = None,
    task: Annotated[str | None, typer.Option(help="The task's file, if it has moved.")] = None,
    base_url: Annotated[str | None, typer.Option(help="The model server's new address.")] = None,
    api_key_env: Annotated[str | None, typer.Option(help="Environment variable that holds the key.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds to wait for one reply.")] = None,
    python: Annotated[str | None, typer.Option(help="The interpreter that runs the simulator.")] = None,
    workers: WorkersFlag = None,
    ray: RayFlag = None,
    device: Annotated[str | None, typer.Option(help="The torch device.")] = None,
    parallel: Annotated[int | None, typer.Option(help="For train: episodes that a process plays at once.")] = None,
    batch_tokens: Annotated[int | None, typer.Option(help="For train: tokens in one backward pass.")] = None,
    gradient_checkpointing: Annotated[bool | None, typer.Option(help="For train: compute activations twice.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Finish an interrupted run, repeating no finished call. A search goes on with its own copy of the task file."""
    flags: dict[str, Any] = {"base_url": base_url, "api_key_env": api_key_env, "timeout": timeout, "steps": steps}
    flags |= {"workers": workers, "ray": ray, "device": device, "task": task, "episodes": episodes, "python": python}
    flags |= {"parallel": parallel, "batch_tokens": batch_tokens, "gradient_checkpointing": gradient_checkpointing}
    changes = {name: value for name, value in flags.items() if value is not None}
    run_and_print(lambda callback: resume(folder, callback=callback, **changes), as_json)
