import json
import re
import shlex
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

import reflectrl
from reflectrl.base.errors import InputError
from reflectrl.identification import process
from reflectrl.tasks.linear.step_tests import Log
from reflectrl.tasks.linear.task_file import usual_margins
from reflectrl.tasks.linear.transfer import parse
from reflectrl.tasks.loading import load_task

ROOT = Path(__file__).parents[3]
HEATER = process.Path(0.6, (60.0,), 12.0)
MOVES = np.repeat([30.0, 55, 15, 40], [10, 50, 50, 50])
TIMES = 6.0 * np.arange(len(MOVES))
READINGS = (40 + HEATER.respond(MOVES - 30, 6) + np.random.default_rng(0).normal(0, 0.05, len(MOVES))).round(2)
KEYS = 'step_seconds = 6\nmax_steps = 50\nobserve = ["T", "sp"]\n'
KEYS += 'drive.Q = [0, 100]\nset.sp = 45\nreward = "-abs(T - sp)"\n'


def table(header="time,Q,T", time=lambda t: f"{t:g}", row="{},{:g},{:g}", order=1):
    rows = [row.format(time(t), q, y) for t, q, y in zip(TIMES, MOVES, READINGS, strict=True)]
    return "\n".join([header, *rows[::order]])


def stamp(form, start=datetime(2024, 3, 25, 23, 55)):
    return lambda seconds: (start + timedelta(seconds=seconds)).strftime(form)


def records_of(tmp_path, text):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    log = Log(tmp_path / "log.csv", ["Q", "T"])
    return log.records([log.find("Q")], [log.find("T")])


def task_of(tmp_path, keys="", times=TIMES, **columns):
    columns = {"time": times, "Q": MOVES, "T": READINGS} | columns
    rows = np.column_stack(list(columns.values()))
    np.savetxt(tmp_path / "log.csv", rows, "%.6g", ",", header=",".join(columns), comments="")
    (tmp_path / "plant.toml").write_text(f'env = "log.csv"\n{KEYS}{keys}')
    return load_task(tmp_path / "plant.toml")


def numbers(task, source="Q"):
    """Return the gain, the sum of the lags, and the delay."""
    [(above, below, delay)] = parse(task.fitted_model["outputs"]["T"]["transfer"][source])
    return above[-1], below[-2], delay


SAVED = {
    "stamps": table(time=stamp("%Y-%m-%dT%H:%M:%SZ")),
    "historian's stamps, newest first": table("Timestamp,Q,T", stamp("%d-%b-%y %I:%M:%S %p"), order=-1),
    "date and time": table("Date,Time,Q,T", stamp("%d/%m/%Y,%H:%M:%S")),
    "time of day": table("Uhrzeit,Q,T", stamp("%H:%M:%S")),
    "minutes": table("Time (min),Q [%],T [°C]", lambda t: f"{t / 60:g}"),
    "units row": table("Trend 7\n\nt,Q,T\nh,%,°C", lambda t: f"{t / 3600:.12f}") + "\nAverage,35,42",
    "decimal commas": table("Zeit (s);q;T", row="{};{:.1f};{:.2f}").replace(".", ","),
    "milliseconds since 1970": table("time_ms,Q,T", lambda t: f"{1.7e12 + 1000 * t:.0f}"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, name):
    records = records_of(tmp_path, SAVED[name])
    [(inputs, outputs)] = records.parts
    assert records.interval == pytest.approx(6)
    assert inputs[:, 0] == pytest.approx([30, *MOVES])
    assert outputs[1:, 0] == pytest.approx(READINGS)


def test_bad_values_and_spikes_are_left_out_and_an_input_holds(tmp_path):
    lines = table().splitlines()
    for row, cells in {20: "Bad Input,#DIV/0!", 30: ",", 40: "-9999,-9999", 50: "55,0"}.items():
        lines[row + 1] = f"{TIMES[row]},{cells}"
    [(inputs, outputs)] = records_of(tmp_path, "\n".join(lines)).parts
    assert inputs[1:, 0] == pytest.approx(MOVES)
    assert np.flatnonzero(np.isnan(outputs[1:])).tolist() == [20, 30, 40, 50]


def test_a_long_gap_or_a_clock_that_starts_again_begins_a_new_record(tmp_path):
    for later in (lambda t: t + 86_400, lambda t: t - 480):
        parts = records_of(tmp_path, table(time=lambda t, later=later: later(t) if t >= 480 else t)).parts
        assert np.concatenate([outputs[1:, 0] for _, outputs in parts]) == pytest.approx(READINGS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table("row,Q,T"), "no column of times"),
        (table(time=stamp("%Y-%m-%d %H:%M")), "same time as the row before"),
        (table(time=lambda t: 45_000 + t / 86_400), "do not look like seconds"),
        (table(row="{},{},Bad"), "holds no numbers"),
        (table()[:200], "has only"),
        (table(time=stamp("%Y-%m-%d %H:%M:%S")) + "\nyesterday,1,2", "Cannot read 'yesterday'"),
    ],
    ids=lambda value: value[:20],
)
def test_an_ambiguous_log_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        records_of(tmp_path, text)


def test_uneven_sampling_and_a_measured_disturbance_give_the_true_model(tmp_path):
    rng, fine = np.random.default_rng(1), np.arange(960.0)
    moves, feed = np.repeat(MOVES, 6), np.repeat([10.0, 14, 8, 10], [200, 260, 300, 200])
    readings = 40 + HEATER.respond(moves - 30) + process.Path(-1.0, (30.0,)).respond(feed - 10)
    rows = (rng.random(960) < 0.25) | (np.diff(moves + feed, prepend=0) != 0)
    columns = {"Q": moves, "T": readings + rng.normal(0, 0.05, 960), "feed": feed, "sp": readings.round()}
    task = task_of(tmp_path, "set.feed = 10", fine[rows], **{name: each[rows] for name, each in columns.items()})
    assert numbers(task) == pytest.approx((0.6, 60, 12), rel=0.05)
    assert numbers(task, "feed")[:2] == pytest.approx((-1, 30), rel=0.08)
    assert task.fitted_model["rest"] == pytest.approx({"Q": 30, "feed": 10, "T": 40}, abs=0.1)


def test_a_plant_that_answers_within_the_row_of_its_step_is_fitted(tmp_path):
    gain, lag, delay = numbers(task_of(tmp_path, T=2 * MOVES + np.random.default_rng(4).normal(0, 0.1, len(MOVES))))
    assert gain == pytest.approx(2, rel=0.01)
    assert lag + delay < 6


def test_the_default_margins_follow_the_dead_time():
    margins = usual_margins(load_task(ROOT / "examples/step_test/heater.toml"))
    assert str(margins) == "gain=2.5,delay=6,offset=0.1"  # 15 s, and half a step of 5 s


def test_an_integrator_rests_at_the_input_that_balances_it(tmp_path):
    levels = 50 + process.Path(0.01, (), 12.0, integrator=True).respond(np.append([32] * 5, MOVES) - 32, 6)[5:]
    fit = task_of(tmp_path, T=levels + np.random.default_rng(2).normal(0, 0.05, len(MOVES))).fitted_model
    assert fit["rest"]["Q"] == pytest.approx(32, abs=0.2)


def test_the_fits_uncertainty_and_unmeasured_loads_enter_the_episodes(tmp_path):
    drift = np.cumsum(np.random.default_rng(3).normal(0, 0.1, len(MOVES)))
    task = task_of(tmp_path, T=READINGS + drift)
    fit = task.fitted_model["outputs"]["T"]
    gains = [parse(variant["T"]["Q"])[0].numerator[-1] for variant in task.fitted_model["variants"]]
    assert np.std(gains) / np.mean(gains) == pytest.approx(fit["gain_errors"]["Q"], rel=0.4)

    def ends(plant, command):
        return [(plant.reset(seed=seed), [plant.step([command]) for _ in range(20)])[1][-1][4] for seed in range(20)]

    assert 1.5 < np.std([info["load.Q"] for info in ends(task.make(), 30)]) < 4
    resting, moved = (np.array([info["T"] for info in ends(task.make(**{"load.Q": 0}), q)]) for q in (30, 80))
    assert 0.3 * fit["load"] < resting.std() < 1.5 * fit["load"]
    assert 0.002 < np.std(moved - resting) / np.mean(moved - resting) < 0.1


@pytest.mark.parametrize(
    ("keys", "columns", "cause"),
    [
        ("", {"Q": 0 * MOVES + 30}, "'Q' never moves"),
        ("drive.fan = [0, 1]", {"fan": MOVES / 100}, "'Q' and 'fan' move together"),
        ("drive.fan = [0, 1]", {"fan": np.sin(TIMES / 40) > 0}, "no effect of 'fan'"),
        ("", {"T": np.abs(READINGS - 42)}, "does not explain 'T'"),
        ("drive.Fan_2 = [0, 1]", {"Fan": MOVES}, "no column 'Fan_2'"),
        ("rest.T = 3", {}, "gives `transfer` and `rest` itself"),
    ],
)
def test_a_log_that_cannot_give_a_model_is_refused_with_the_reason(tmp_path, keys, columns, cause):
    with pytest.raises(InputError, match=cause):
        task_of(tmp_path, keys, **columns)


def test_the_starter_file_runs_as_it_is(cli):
    Path("log.csv").write_text(table("Time,TIC 1.OP (%),TIC 1.PV,TIC 1.SP,row", row="{0},{1:g},{2:g},45,{0}"))
    Path("plant.toml").write_text(cli("check", "log.csv").stdout)
    task = load_task("plant.toml")
    assert (task.observation.names, task.action.names) == (("TIC 1.PV", "setpoint"), ("TIC 1.OP",))
    assert "plant.toml` writes one" in cli("search", "log.csv", "--model", "none").stderr


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_the_tutorial_goes_from_a_log_to_c_and_its_run_outlives_the_log(cli, tmp_path):
    shutil.copytree(ROOT / "examples/step_test", tmp_path, dirs_exist_ok=True)
    printed = {}
    for command in re.findall(r"(?m)^reflectrl ([^>\n]*)", (ROOT / "docs/step-test.md").read_text(encoding="utf-8")):
        shorter = command.replace("--episodes 600", "--episodes 200").replace("heater.c", "heater.c --episodes 5")
        outcome = cli(*shlex.split(shorter))
        assert outcome.status == 0, outcome.stderr
        printed[command.split()[0]] = outcome.stdout
    assert re.search(r"from Q: 0\.600\d \* exp\(-1[45]", printed["check"])
    assert "policy_step" in Path("heater.c").read_text()
    assert "model fitted to steptest.csv" in printed["search"] and "fitted" not in printed["eval"]

    fitted = reflectrl.evaluate("runs/heater", episodes=5)
    promised = json.loads(Path("runs/heater/summary.json").read_text())["heldout_return"]
    assert reflectrl.evaluate("runs/heater", task="true_heater.toml")["mean_return"] == pytest.approx(
        promised, rel=0.15
    )
    for name in ("steptest.csv", "heater.toml"):
        Path(name).unlink()
    assert reflectrl.evaluate("runs/heater", episodes=5) == fitted
    assert reflectrl.compare("runs/heater", "runs/heater", episodes=2)["warnings"] == fitted["warnings"] != []
    assert "model fitted to steptest.csv" in reflectrl.report("runs/heater").read_text(encoding="utf-8")
    assert "model fitted to steptest.csv" in printed["export"]
    again = cli("export", "runs/heater", "--out", "again.py")
    assert again.status == 0 and "is gone" not in again.stderr
    assert cli("resume", "runs/heater").status == 0
