import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from reflectrl.cli.display import ProgressDisplay, print_summary, say
from reflectrl.cli.flags import JsonFlag


def command(
    file: Annotated[Path, typer.Argument(metavar="STUDY.toml", help="The study file.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The study's folder. Default: runs/STUDY.")] = None,
    model: Annotated[str | None, typer.Option(help="Use this model in place of the file's.")] = None,
    base_url: Annotated[str | None, typer.Option(help="Address of your own model server.")] = None,
    workers: Annotated[int | None, typer.Option(help="Runs at a time. Default: one for each core.")] = None,
    ray: Annotated[str | None, typer.Option(help="Do the runs on the Ray cluster at this address.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check the file and say what it will spend.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare methods over tasks and seeds. Run it again to go on with it."""
    from reflectrl.studies.study import study

    keys = {"model": model, "base_url": base_url, "workers": workers, "ray": ray}
    try:
        with redirect_stdout(sys.stderr), ProgressDisplay() as display:
            result = study(file, out=out, dry_run=dry_run, callback=display, **keys)
    except KeyboardInterrupt:
        say("Interrupted. Run the same command to go on.")
        raise typer.Exit(130) from None
    print_summary(result.summary, as_json)
    if dry_run:
        return
    if not as_json:
        print(f"\nSaved in {result.folder}: report.html, results.csv, tables.md and tables.tex.")
    if result.finished < result.runs:
        say("Not every run finished; the report says why. Run the same command to try those again.")
        raise typer.Exit(1)
