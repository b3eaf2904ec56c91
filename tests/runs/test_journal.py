import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectrl import InputError
from reflectrl.runs.run import Run
from reflectrl.runs.stored import read_entries


def count_to(folder, last, computed):
    run = Run(folder)
    for number in range(last):
        run.recall("number", number, lambda number=number: computed.append(number) or {"value": number})
    run.journal.close()


@given(st.integers(0, 400))
def test_a_journal_cut_at_any_byte_resumes_to_the_same_entries(length):
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "journal.jsonl")
        count_to(path.parent, 5, [])
        kept = path.read_bytes()[:length]
        path.write_bytes(kept)
        computed = []
        count_to(path.parent, 5, computed)
        assert computed == list(range(kept.count(b"\n"), 5))
        assert [json.loads(line)["data"]["value"] for line in path.read_text().splitlines()] == list(range(5))


def test_damage_in_the_middle_is_named_and_nothing_is_overwritten(tmp_path):
    count_to(tmp_path, 4, [])
    path = tmp_path / "journal.jsonl"
    damaged = path.read_text().replace('"value":1}', '"value":')
    path.write_text(damaged)
    with pytest.raises(InputError, match="Line 2"):
        count_to(tmp_path, 4, [])
    assert path.read_text() == damaged


def test_a_changed_request_is_not_answered_from_the_journal(tmp_path):
    count_to(tmp_path, 2, [])
    with pytest.raises(InputError, match="no longer follows line 1"):
        Run(tmp_path).recall("number", 7, dict)
    assert len(list(read_entries(tmp_path / "journal.jsonl"))) == 2


def test_running_out_of_time_is_repeated_at_the_same_check(tmp_path):
    first = Run(tmp_path)
    assert [first.out_of_time(1e9), first.out_of_time(1e9), first.out_of_time(0)] == [False, False, True]
    again = Run(tmp_path)
    assert [again.out_of_time(0) for _ in range(3)] == [False, False, True]
