import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectrl.runs.blocks import Section, Table
from reflectrl.studies.tables import to_csv, to_latex, to_markdown


def one_table(*row):
    return [Section("Result", [Table(["task", "value"], [row], "A caption.")])]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\t1"])
def test_a_cell_that_starts_like_a_formula_stays_text(text):
    [row] = csv.DictReader(io.StringIO(to_csv([{"task": text, "heldout_return": -120.5}])))
    assert row == {"task": f"'{text}", "heldout_return": "-120.5"}


def test_markup_in_a_name_stays_text():
    assert r"| a\|b \<img> [x\](y) | -1.5 |" in to_markdown(one_table("a|b\n<img> [x](y)", -1.5))
    assert r"\textbackslash{}input\{a\_b\} 5\% & $-$1.5 $\pm$ 2 \\" in to_latex(
        one_table(r"\input{a_b} 5%", "-1.5 ± 2")
    )


@given(st.text())
def test_no_text_adds_a_column_or_a_row(text):
    markdown, latex = to_markdown(one_table(text, 1)), to_latex(one_table(text, 1))
    assert re.sub(r"\\.", "", markdown).count("|") == 9
    assert re.sub(r"\\.", "", latex).count("&") == 2
    assert latex.count("\\\\\n") == 2
