import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectrl.base.csv_files import plain_name, read_table
from reflectrl.base.errors import InputError


def read(path, text):
    path.write_bytes(text.encode())
    table = read_table(path, {"problem", "answer"}.__contains__, "problem and answer")
    return table.names, [cells for _, cells in table.rows()]


@pytest.mark.parametrize(
    "text",
    [
        "problem,answer\na b,1\nc,\n",
        "\ufeffproblem,answer\r\na b,1\r\nc,\r\n",
        "problem,answer\ra b,1\rc",
        "Problem;ANSWER\na b;1\nc;\n",
        "problem\tanswer\na b\t1\nc\t\n",
        "sep=;\nproblem;answer\na b;1\nc;\n",
        "Problem,\nExported today,\n,\n problem , answer \n\na b, 1\n,\nc,,,\n",
        '"problem","answer"\n"a b","1"\n"problem","answer"\n"c",""\n',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path / "t.csv", text) == (["problem", "answer"], [["a b", "1"], ["c", ""]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Add a header row that names problem and answer"),
        ("a,b\n1,2\n", "Add a header row"),
        ("problem,Problem\n1,2\n", "two columns named 'problem'"),
        ("problem,answer\n\n1,2,3\n", "Line 3 .* has 3 cells"),
        ('problem,answer\n1,2\n"3,4\n5,6\n', "starts on line 3"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "t.csv", text)


def test_names_are_matched_whatever_their_case_and_punctuation():
    assert {plain_name(name) for name in ("Next Obs-1", "next_obs[1]", " NEXT.OBS 1 ")} == {"next_obs_1"}


cell = st.text('xy1,;\t|"\n é', max_size=8).map(str.strip).filter(bool)


@given(rows=st.lists(st.lists(cell, min_size=2, max_size=2), max_size=5), separator=st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["problem", "answer"], *rows])
    assert read(tmp_path_factory.getbasetemp() / "t.csv", text.getvalue())[1] == rows
