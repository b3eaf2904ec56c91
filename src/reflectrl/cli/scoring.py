"""The flags that `eval`, `compare` and `report` share."""

from typing import Annotated, Any

import typer

from reflectrl.cli.flags import decode_json

EpisodesFlag = Annotated[int, typer.Option(help="How many episodes, in each scenario.")]
SeedFlag = Annotated[int, typer.Option(help="Episode i starts from reset(seed=SEED+i).")]
TaskFlag = Annotated[str | None, typer.Option(help="The task of a controller file, or another for a run.")]
EnvKwargsFlag = Annotated[
    str | None, typer.Option(metavar="JSON", help="Keyword arguments of the environment. Default: the run's.")
]
MaxStepsFlag = Annotated[int | None, typer.Option(help="Cap on an episode's steps. Default: the run's.")]
LimitFlag = Annotated[
    list[str] | None, typer.Option(metavar="EXPR", help="Must hold at every step; repeatable. Default: the run's.")
]
ScenarioFlag = Annotated[
    list[str] | None, typer.Option(metavar="NAME=JSON", help="A variant of the plant; repeatable. Default: the run's.")
]
FailureReturnFlag = Annotated[
    float | None, typer.Option(help="What an episode earns if the simulator fails. Default: the worst return seen.")
]
PythonFlag = Annotated[str | None, typer.Option(metavar="PATH", help="The interpreter that runs the simulator.")]


def given(env_kwargs: str | None = None, **flags: Any) -> dict[str, Any]:
    """The flags that were set, as arguments of the library's function."""
    flags["env_kwargs"] = None if env_kwargs is None else decode_json("env_kwargs", env_kwargs)
    return {name: value for name, value in flags.items() if value not in (None, [])}
