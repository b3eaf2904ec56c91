"""A study's tables as CSV, Markdown and LaTeX. Cells are escaped, so that no name becomes a formula or markup."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from reflectrl.base.csv_tables import inert
from reflectrl.reports.html import numeric_columns
from reflectrl.runs.blocks import MISSING, Block, Fold, Section, Table, show

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # after \\ they would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", MISSING: "--"}
)


def to_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Return the rows as CSV, with a column for every key that any of them has."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list({column: None for row in rows for column in row}))
    writer.writeheader()
    writer.writerows({column: inert(value) for column, value in row.items()} for row in rows)
    return text.getvalue()


def to_markdown(sections: Sequence[Section]) -> str:
    """Return the sections' tables as Markdown, each under its caption."""

    def escaped(cell: Any) -> str:
        return re.sub(r"[\\`*_|&$~]|<(?! )|\](?=[(:])", r"\\\g<0>", _one_line(cell))

    lines = []
    for section in sections:
        tables = list(_tables(section.blocks))
        lines += [f"## {section.title}", ""] if tables else []
        for table in tables:
            numeric = numeric_columns(table)
            rule = ["--:" if place in numeric else "---" for place in range(len(table.header))]
            lines += [escaped(table.caption), ""]
            lines += [f"| {' | '.join(map(escaped, row))} |" for row in (table.header, rule, *table.rows)] + [""]
    return "\n".join(lines)


def to_latex(sections: Sequence[Section]) -> str:
    """Return the sections' tables as LaTeX, in the style of booktabs."""

    def escaped(cell: Any) -> str:
        return re.sub(r"(?<![\w-])-(?=\d)", "$-$", _one_line(cell).translate(_LATEX))

    lines = [r"% Needs \usepackage{booktabs}."]
    for table in _tables([block for section in sections for block in section.blocks]):
        numeric = numeric_columns(table)
        columns = "".join("r" if place in numeric else "l" for place in range(len(table.header)))
        header, *rows = [" & ".join(map(escaped, row)) + r" \\" for row in (table.header, *table.rows)]
        lines += ["", r"\begin{table}", r"\centering\small", rf"\caption{{{escaped(table.caption)}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        lines += [r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _tables(blocks: Sequence[Block]) -> Iterator[Table]:
    """Yield the tables among the blocks, including those inside folds."""
    for block in blocks:
        if isinstance(block, Table):
            yield block
        elif isinstance(block, Fold):
            yield from _tables(block.blocks)


def _one_line(cell: Any) -> str:
    return " ".join(show(cell).split())
