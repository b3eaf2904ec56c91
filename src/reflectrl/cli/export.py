import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from reflectrl.cli import scoring


def command(
    path: Annotated[Path, typer.Argument(metavar="DIR|FILE.py", help="A search's run folder, or a controller.")],
    out: Annotated[Path, typer.Option(help="A new file, or an unedited export: .py, .c or .fmu.")] = Path("policy.py"),
    precision: Annotated[str, typer.Option(metavar="double|float", help="The type of the C's numbers.")] = "double",
    prefix: Annotated[str, typer.Option(help="Of the C's symbols, as in policy_step.")] = "policy",
    episodes: Annotated[
        int | None, typer.Option(help="On which the C is scored; 0 for none. Default: the run's held-out ones.")
    ] = None,
    task: scoring.TaskFlag = None,
    python: scoring.PythonFlag = None,
) -> None:
    """Write a policy as Python that needs only NumPy, as C, or as an FMU."""
    from reflectrl.exporting.export import write_export

    plant = scoring.given(task=task, python=python)
    with redirect_stdout(sys.stderr):
        paths, findings = write_export(path, out, precision=precision, prefix=prefix, episodes=episodes, **plant)
    offers = {".py": " It defines act(observation) and reset().", ".c": f" Call {prefix}_reset, then {prefix}_step."}
    print(f"Wrote {', '.join(map(str, paths))}.{offers.get(out.suffix.lower(), '')}", *findings.notes, sep="\n")
