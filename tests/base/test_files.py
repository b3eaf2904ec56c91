"""Reading TOML, and writing outputs: nothing of the user's is lost, and a set is written whole or not at all."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

import reflectrl
from reflectrl.base.errors import InputError
from reflectrl.base.files import read_toml, refresh_outputs, write_outputs
from reflectrl.models.replay import keep_replies

STORED = Path(__file__).parents[1] / "stored/2"
WRITERS = {
    "out.py": lambda out: reflectrl.export(STORED / "search", out=out),
    "out.csv": lambda out: reflectrl.evaluate("slow.py", task="tank.toml", episodes=1, workers=1, trace=out),
    "out.json": lambda out: keep_replies(STORED / "program", out),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def fail_once(monkeypatch, owner, name, call):
    calls, real = count(1), getattr(owner, name)

    def failing(*arguments):
        if next(calls) == call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.usefixtures("simulator_in_this_process")
def test_an_output_is_written_again_until_the_user_edits_it(plant, name):
    path, write = plant / name, WRITERS[name]
    write_outputs({path: "an earlier output"})
    write(path)
    path.write_bytes(edited := path.read_bytes() + b"# my interlock\n")
    with pytest.raises(InputError, match="has been edited"):
        write(path)
    assert path.read_bytes() == edited


@pytest.mark.parametrize(("flag", "name"), [("--trace", "log.csv"), ("--video", "film.gif")])
def test_eval_refuses_a_users_file_before_it_opens_the_task(cli, flag, name):
    Path(name).write_text("mine")
    refused = cli("eval", "absent.py", "--task", "absent.toml", flag, name)
    assert refused.status == 2 and f"another {flag}" in refused.stderr and Path(name).read_text() == "mine"


def test_an_edited_report_is_kept_beside_the_new_one(without_replays, tmp_path):
    run = shutil.copytree(STORED / "search", tmp_path / "run")
    page = reflectrl.report(run)
    reflectrl.report(run)
    assert not list(run.glob("*kept*"))
    page.write_bytes(edited := page.read_bytes() + b"<p>My notes")
    assert reflectrl.report(run).read_bytes() != edited == (run / "report.kept-1.html").read_bytes()


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_studys_edited_table_is_kept(plant, in_process):
    Path("s.toml").write_text('tasks = ["tank.toml"]\nmethods = ["random"]\nseeds = [0]\nepisodes = 20\nworkers = 1')
    table = reflectrl.study("s.toml", out="study").folder / "tables.tex"
    table.write_bytes(edited := table.read_bytes() + b"% my caption")
    reflectrl.study("s.toml", out="study")
    assert [path.read_bytes() for path in Path("study").glob("*kept*")] == [edited] != [table.read_bytes()]


def test_one_kept_copy_never_replaces_another(tmp_path):
    for text in ("first", "second", "new"):
        (tmp_path / "a.tex").write_text(text)
        refresh_outputs({tmp_path / "a.tex": "new"})
    assert contents(tmp_path) == {"a.tex": b"new", "a.kept-1.tex": b"first", "a.kept-2.tex": b"second"}


def test_a_link_stays_an_empty_file_is_free_and_a_folder_is_refused(tmp_path):
    (tmp_path / "real").touch()
    (tmp_path / "link").symlink_to("real")
    write_outputs({tmp_path / "link": "new"})
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "new"
    with pytest.raises(InputError, match="exists"):
        write_outputs({tmp_path: "new"})


@pytest.mark.parametrize(
    ("owner", "name", "call"), [*((os, "fsync", n) for n in (1, 2, 3)), *((Path, "replace", n) for n in (1, 2, 3, 4))]
)
def test_a_failure_at_any_point_leaves_the_old_files(tmp_path, monkeypatch, owner, name, call):
    write_outputs({tmp_path / "a": "old a", tmp_path / "c": "old c"})
    fail_once(monkeypatch, owner, name, call)
    new = {tmp_path / each: "new" for each in "abc"}
    with pytest.raises(InputError, match=r"No space left on device\. Make room"):
        write_outputs(new)
    assert contents(tmp_path) == {"a": b"old a", "c": b"old c"}
    write_outputs(new)
    assert contents(tmp_path) == dict.fromkeys("abc", b"new")


def test_a_full_disk_is_a_plain_error_and_leaves_an_export_whole(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no compiler, for speed
    assert cli("export", STORED / "search", "--out", "a.c", "--episodes", 0).status == 0
    before = contents(tmp_path)
    fail_once(monkeypatch, os, "fsync", 3)
    failed = cli("export", STORED / "program", "--out", "a.c", "--episodes", 0)
    assert failed.status == 2 and "No space left" in failed.stderr and contents(tmp_path) == before


@pytest.mark.slow
def test_a_full_disk_is_a_plain_error_when_a_budget_is_raised(cli, monkeypatch):
    shutil.copytree(STORED / "search", "run")
    fail_once(monkeypatch, os, "fsync", 1)
    failed = cli("resume", "run", "--episodes", 100_000)
    assert failed.status == 1 and "No space left" in failed.stderr


@pytest.mark.slow
def test_a_relay_leaves_a_users_file_in_its_folder(cli):
    Path("ended.txt").write_text("mine")
    refused = cli("search", "Nim", "--model", "relay:.", "--method", "props", "--timeout", 1)
    assert refused.status == 2 and "would overwrite" in refused.stderr and Path("ended.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (r'env = "C:\Users\ada\oven.py:Oven"', "Windows path.* single quotes"),
        (r'env = "sims\oven.py:Oven"', "Windows path.* single quotes"),
        (r'env = "C:\temp\new.py:Oven"', "Line 2 .* Windows path"),
        (r'env = "fmus\tank.fmu"', "Line 2 .* Windows path"),
        ("env = \N{LEFT DOUBLE QUOTATION MARK}Oven\N{RIGHT DOUBLE QUOTATION MARK}", "straight quotes"),
        ("```", "backticks"),
        ("step =\N{NO-BREAK SPACE}2", "no-break space"),
        ("env = Oven", "straight quotes"),
        ('env = "Oven', "Close each quote"),
        ("name = 'again'", "given twice"),
        ("verbose = True", "lower case"),
        ("step = 0,5", "Write numbers as 0.5"),
    ],
)
def test_a_toml_fault_gets_its_own_cause(tmp_path, line, cause):
    (tmp_path / "task.toml").write_text(f'name = "oven"\n{line}\n', encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        read_toml(tmp_path / "task.toml")


def test_backslashes_that_are_meant_are_kept(tmp_path):
    lines = [r"env = 'C:\temp\new.py:Oven'", r'python = "C:\\tools\\python.exe"', r'hint = "Be quick.\nSee oven.py"']
    (tmp_path / "task.toml").write_text("\n".join(lines))
    expected = [r"C:\temp\new.py:Oven", r"C:\tools\python.exe", "Be quick.\nSee oven.py"]
    assert list(read_toml(tmp_path / "task.toml").values()) == expected
