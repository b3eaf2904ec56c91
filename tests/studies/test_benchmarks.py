"""The benchmarks' harness. The measurements themselves are not tests."""

from pathlib import Path

import pytest

import reflectrl

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    import benchmarks.__main__

    return benchmarks.__main__


def test_the_list_describes_every_benchmark(command, capsys):
    command.run()
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.split("\n\n")[-1].splitlines())
    assert list(listed) == list(command.BENCHMARKS) and all(text.endswith(".") for text in listed.values())
    with pytest.raises(SystemExit, match="no benchmark 'plant'"):
        command.run("plant")


@pytest.mark.slow
def test_every_benchmark_imports_and_gives_its_flags(command, capsys):
    for name in command.BENCHMARKS:
        with pytest.raises(SystemExit, match="0"):
            command.run(name, "--help")
        assert f"python -m benchmarks {name}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_study_file_prints_the_chosen_rows_and_is_not_run_twice(in_process, command, capsys, tmp_path):
    flags = ["search", "--tasks", "Nim", "--methods", "auto", "--seeds", "0", "--out", str(tmp_path)]
    command.run(*flags)
    first, [summary] = capsys.readouterr().out, tmp_path.glob("runs/*/summary.json")
    assert f"| Nim | {reflectrl.resume(summary.parent).heldout_return:.4g} |" in first and "CartPole" not in first
    written = summary.stat().st_mtime_ns
    command.run(*flags)
    assert capsys.readouterr().out == first and summary.stat().st_mtime_ns == written
