from pathlib import Path
from typing import Annotated

import typer

import reflectrl
from reflectrl.cli.flags import FolderArgument


def command(
    folder: FolderArgument, out: Annotated[Path, typer.Option(help="The file to write.")] = Path("policy.py")
) -> None:
    """Write a search's policy as a Python file that needs only NumPy."""
    print(f"Wrote {reflectrl.export(folder, out=out)}. It defines act(observation).")
