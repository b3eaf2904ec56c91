from pathlib import Path
from typing import Annotated

import typer


def command(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="A run, several runs, or a study.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: report.html in DIR or, for several, in the working directory."),
    ] = None,
) -> None:
    """Write one HTML page that shows what happened, finished or not."""
    from reflectrl.studies.report import report

    print(report(*folders, out=out))
