"""CSV files as historians, loggers and spreadsheets write them."""

from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectrl import design_reward
from reflectrl.base.csv_files import read_clock
from reflectrl.base.errors import InputError
from reflectrl.prof.data.csv_columns import Columns
from reflectrl.prof.data.dataset import in_episodes
from reflectrl.prof.data.formats import load_dataset, load_expert

START = datetime(2024, 3, 1, 23, 57)  # the first episode crosses midnight
STEPS = [(episode, step) for episode in (9, 10) for step in range(5)]
LEVELS = [100 * episode + step for episode, step in STEPS]


@pytest.fixture
def read(tmp_path):
    def read(header, rows, encoding="utf-8", **chosen):
        lines = [row if isinstance(row, str) else ",".join(map(str, row)) for row in rows]
        (tmp_path / "log.csv").write_text("\n".join([header, *lines]), encoding=encoding)
        return load_dataset(tmp_path / "log.csv", Columns(**chosen))

    return read


def moment(episode, step):
    return START + timedelta(hours=episode - 9, minutes=step)


def rows_with(clock):
    return [(episode, clock(episode, step), 100 * episode + step, step / 10) for episode, step in STEPS]


def assert_whole(data):
    steps = data.transitions
    assert data.observation_names == ("level",) and steps.lengths.tolist() == [4, 4]
    assert steps.observations[:, 0].tolist() == [level for level in LEVELS if level % 100 < 4]
    assert (steps.next_observations - steps.observations == 1).all()


CLOCKS = {
    "step": lambda episode, step: step,
    "t": lambda episode, step: step / 2,
    "time": lambda episode, step: step / 2,
    "Time (min)": lambda episode, step: step,
    "t [s]": lambda episode, step: 60 * step,
    "elapsed_ms": lambda episode, step: f"{step * 250} ms",
    "timestamp": lambda *at: moment(*at).timestamp(),
    "datetime": lambda *at: moment(*at).isoformat(),
    "Timestamp (UTC)": lambda *at: f"{moment(*at):%Y-%m-%dT%H:%M:%S.%f}Z",
    "TIME_STAMP": lambda *at: f"{moment(*at):%Y-%m-%d %H:%M:%S} CEST",
    "Date/Time": lambda *at: f"{moment(*at):%m/%d/%Y %I:%M:%S %p}",
    "Date Time": lambda *at: f"{moment(*at):%d/%m/%Y %H:%M}",
    "Zeitstempel": lambda *at: f"{moment(*at):%d.%m.%y %H:%M:%S}",
    "when": lambda *at: f"{moment(*at):%d-%b-%Y %H:%M:%S}",
    "logged": lambda *at: f"{moment(*at):%B %d %Y %I:%M %p}",
    "timestamp_local": lambda *at: f"{moment(*at):%a %b %d %H:%M:%S %Y}",
    "stamp": lambda *at: f"{moment(*at):%y-%m-%d %H:%M:%S:000}",
    "Time": lambda *at: f"{moment(*at):%H:%M:%S}",
    "Date,Time": lambda *at: f"{moment(*at):%d.%m.%Y,%H:%M}",
}


@pytest.mark.parametrize("name", CLOCKS)
def test_any_clock_is_known_and_puts_the_newest_row_last(read, caplog, name):
    rows = rows_with(CLOCKS[name])
    assert_whole(read(f"episode,{name},level,action", rows))
    assert "order" not in caplog.text and "gap" not in caplog.text
    assert_whole(read(f"episode,{name},level,action", rows[::-1]))
    assert "newest first" in caplog.text
    assert_whole(read(f"{name},level,action", [row[1:] for row in rows[::-1]]))


@pytest.mark.parametrize("name", ["step", "time", "datetime"])
@given(order=st.permutations(range(10)), repeats=st.lists(st.integers(0, 9), max_size=3))
def test_rows_in_any_order_and_with_repeats_give_the_same_episodes(tmp_path_factory, name, order, repeats):
    rows, path = rows_with(CLOCKS[name]), tmp_path_factory.getbasetemp() / "shuffled.csv"
    lines = [",".join(map(str, rows[place])) for place in [*order, *repeats]]
    path.write_text("\n".join([f"episode,{name},level,action", *lines]))
    steps = load_dataset(path).transitions
    assert sorted(steps.observations[:, 0]) == [level for level in LEVELS if level % 100 < 4]
    assert steps.lengths.tolist() == [4, 4] and (steps.next_observations - steps.observations == 1).all()


def test_flags_keep_their_rows_when_a_file_is_turned_round(read):
    rows = [(moment(9, place), level, 0.5, int(level % 100 == 4)) for place, level in enumerate(LEVELS)]
    steps = read("timestamp,level,action,done", rows[::-1]).transitions
    assert steps.observations[:, 0].tolist() == LEVELS and steps.observations[steps.terminals, 0].tolist() == [
        904,
        1004,
    ]


def test_a_countdown_is_not_turned_round(read):
    rows = [(episode, 4 - step, 100 * episode + step, 0.5, int(step == 4)) for episode, step in STEPS]
    assert read("episode,time,level,action,done", rows).transitions.observations[:, 0].tolist() == LEVELS
    assert_whole(read("episode,step,time,level,action", [(e, s, 4 - s, 100 * e + s, 0.5) for e, s in STEPS]))


def test_an_hour_that_is_repeated_in_autumn_is_not_interleaved(read, caplog):
    rows = [(moment(9, step), 100 * episode + step, 0.5) for episode, step in STEPS]
    assert_whole(read("time,level,action", rows))
    assert "jumps after line 6 (1 in all)" in caplog.text


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("episode", ["", "1,"])
@pytest.mark.parametrize(("tick", "back"), [(61, 3600), (7, 3600), (2500, 3600), (61, 1800), (10, 95)])
def test_a_clock_that_is_set_back_splits_the_episode_there(read, order, episode, tick, back):
    half = 4000 // tick + 4
    stamps = [START + timedelta(seconds=tick * row - back * (row >= half)) for row in range(2 * half)]
    rows = [f"{episode}{stamp},{row**2},0.5" for row, stamp in enumerate(stamps)]
    steps = read(f"{'episode,' * bool(episode)}time,level,action", rows[::order]).transitions
    assert steps.lengths.tolist() == [half - 1] * 2
    assert (np.sqrt(steps.next_observations) - np.sqrt(steps.observations) == 1).all()


@pytest.mark.parametrize("tick", [60, 61, 900])
def test_no_transition_joins_two_hours_that_the_file_has_already_mixed(read, caplog, tick):
    times = range(0, 8 * 3600, tick)
    rows = sorted((START + timedelta(seconds=time - 3600 * (time >= 4 * 3600)), time**2, 0.5) for time in times)
    steps = read("time,level,action", rows).transitions
    assert (np.sqrt(steps.next_observations) - np.sqrt(steps.observations) == tick).all()
    assert len(steps) >= 6 * 3600 // tick - 6 and "export the log in UTC" in caplog.text


def test_a_change_of_the_clocks_with_its_offset_loses_no_step(read):
    for summer, winter in (("+02:00", "+01:00"), (" GMT+2", " GMT+1")):
        stamps = [f"2024-10-27 02:{minute}:00{zone}" for zone in (summer, winter) for minute in (10, 30, 50)]
        assert read("time,level,action", [(stamp, 1, 0.5) for stamp in stamps]).transitions.lengths.tolist() == [5]


def test_misplaced_rows_and_overlapping_exports_are_still_sorted(read):
    places = [*range(5), 9, *range(5, 9), *range(10, 30), *range(20, 40)]
    steps = read("time,level,action", [(moment(9, place), place**2, 0.5) for place in places]).transitions
    assert steps.observations[:, 0].tolist() == [place**2 for place in range(39)]


def test_dates_that_may_have_the_day_or_the_month_first_get_a_message(read, caplog):
    def on(*days):
        return read("time,level,action", [(f"{day}/2024 10:0{row}", row**2, 0.5) for day in days for row in range(3)])

    on("01/02"), on("12/02", "13/02"), on("02/12", "02/13")
    assert "first" not in caplog.text
    on("03/01", "03/02")
    assert "are read month first" in caplog.text and "could be day first" in caplog.text
    with pytest.raises(InputError, match=r"column 'time' .* '01/02/2024 10:00', can be read .* first or .* first"):
        on("01/02", "02/01")
    on("13/02", "02/14")
    assert "Not every cell of the column 'time'" in caplog.text


@given(
    start=st.datetimes(datetime(1990, 1, 1), datetime(2040, 1, 1)),
    layout=st.sampled_from(["%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%Y.%m.%d %H:%M:%S,%f", "%d %b %Y %H:%M:%S"]),
)
def test_a_month_of_stamps_is_read_with_its_true_spacing(start, layout):
    cells = [(start + timedelta(seconds=50_001 * row)).strftime(layout) for row in range(60)]
    clock = read_clock(cells, "the clock")
    assert clock.is_dated and np.diff(clock.seconds) == pytest.approx([50_001] * 59)


COUNTERS = {
    "of the file": lambda row: row + 1,
    "of each episode": lambda row: row % 60,
    "with lost rows": lambda row: 5000 + row + row // 10,
    "that wraps": lambda row: (row + 200) % 256,
    "downwards": lambda row: -row,
    "in tenths": lambda row: row / 10,
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_a_column_that_only_counts_rows_is_no_observation(read, caplog, tmp_path, kind):
    rows = [(row // 60, COUNTERS[kind](row), row % 24, row**2 % 7, 0.5) for row in range(180)]
    data = read("episode,Zeile,hour,level,action", rows)
    assert data.observation_names == ("hour", "level") and "not used: Zeile" in caplog.text
    assert data.transitions.observations[:3].tolist() == [[0, 0], [1, 1], [2, 4]]
    assert read("episode,Zeile,hour,level,action", rows, observations=["Zeile"]).observation_names == ("Zeile",)
    read("episode,Zeile,hour,level,action", rows[:3])
    assert load_expert(tmp_path / "log.csv", data, Columns()).transitions.observations.tolist() == [[0, 0], [1, 1]]


def test_a_counter_needs_no_next_column(read):
    rows = [(row, row**2, 0.5, (row + 1) ** 2) for row in range(12)]
    assert read("k,level,action,next_level", rows).observation_names == ("level",)


def continuous(steps):
    return {"observations": np.arange(steps + 1.0) ** 2, "actions": np.zeros(steps)}


@pytest.mark.parametrize(
    ("expert_steps", "stated", "lengths", "expert_lengths"),
    [(15, None, [15] * 6 + [10], [15]), (50, None, [20] * 5, [20, 20]), (15, 60, [60, 40], [15])],
)
def test_a_continuous_run_is_one_episode_or_is_cut_without_loss(expert_steps, stated, lengths, expert_lengths):
    run = load_dataset(continuous(100))
    assert in_episodes(run, None, None)[0].transitions.lengths.tolist() == [100]
    data, expert = in_episodes(run, load_dataset(continuous(expert_steps)), stated)
    assert data.transitions.lengths.tolist() == lengths and expert.transitions.lengths.tolist() == expert_lengths
    assert (data.transitions.next_observations == run.transitions.next_observations).all()


def test_gaps_do_not_make_a_run_episodic_but_marks_do(read):
    expert = load_dataset(continuous(10))
    rows = [(row // 51, moment(9, row + 30 * (row // 51)), row**2, 0.5) for row in range(102)]
    split, marked = read("time,level,action", [row[1:] for row in rows]), read("episode,time,level,action", rows)
    assert [in_episodes(each, expert, None)[0].transitions.episode_count for each in (split, marked)] == [10, 2]


def test_a_reward_is_designed_from_one_continuous_run(tmp_path):
    generator = np.random.default_rng(0)
    for name, rows, spread in (("log", 201, 1), ("expert", 21, 0.1)):
        lines = [f"{row},{moment(9, row)},{generator.normal(0, spread)},{generator.random()}" for row in range(rows)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["n,time,error,action", *lines]))
    options = {"model": "none", "candidates": 2, "rounds": 0, "tuning": 0, "copies": 20, "out": tmp_path / "run"}
    result = design_reward(tmp_path / "log.csv", expert=tmp_path / "expert.csv", **options)
    with np.load(result.folder / "relabelled.npz") as stored:
        assert stored["observations"].shape == (200, 1) and stored["timeouts"].sum() == result.episodes == 10


@pytest.mark.parametrize("name", ["step", "time", "datetime"])
def test_no_transition_spans_a_gap(read, caplog, name):
    rows = [(1, CLOCKS[name](9, step), step, 0.5) for step in (0, 1, 50, 51, 52, *range(54, 61))]
    steps = read(f"episode,{name},level,action", rows).transitions
    assert steps.observations[:, 0].tolist() == [0, 50, 51, *range(54, 60)] and steps.lengths.tolist() == [1, 2, 6]
    assert "jumps after line 3 (2 in all)" in caplog.text
    with_final_row = read(f"episode,{name},level,action", [*rows[:-1], (*rows[-1][:-1], "")])
    assert with_final_row.transitions.digest() == steps.digest()


@pytest.mark.parametrize(
    "times",
    [np.arange(200) + np.random.default_rng(0).uniform(0, 0.3, 200), np.arange(200) * 1.3 // 1, np.arange(200) // 60],
)
def test_a_jittering_rounded_or_coarse_clock_loses_no_row(read, times):
    rows = [(1, time, place // 3, 0.5) for place, time in enumerate(times)]
    assert read("episode,time,level,action", rows).transitions.lengths.tolist() == [199]


def test_doubled_rows_are_dropped_but_a_steady_plant_is_kept(read, caplog):
    doubled = [row for row in rows_with(CLOCKS["step"]) for _ in range(2)]
    assert_whole(read("episode,step,level,action", doubled))
    assert "Line 3" in caplog.text and "duplicate. Such rows are dropped (10 in all)" in caplog.text
    assert_whole(read("episode,level,action", [(row[0], *row[2:]) for row in doubled]))
    assert len(read("episode,level,action", [(1, level, 0.5) for level in (1, 2, 2, 2, 3, 3)]).transitions) == 5


def test_a_clock_that_cannot_be_read_is_said_to_be_unused(read, caplog):
    assert_whole(read("episode,time,level,action", rows_with(lambda episode, step: "morning")))
    assert "column 'time'" in caplog.text and "out of order or missing" in caplog.text


def test_what_each_column_became_is_always_said(read, caplog):
    header = "id,Batch No,Time (min),level,return_temp,act_temp,action_cost,dead_time,action,episode_return,note"
    data = read(header, [(place, 1, place, 5.5, 40, 60, 2, 3, 0.5, 9, "ok") for place in range(3)])
    assert data.observation_names == ("level", "return_temp", "act_temp", "action_cost", "dead_time")
    assert data.action_names == ("action",)
    for part in ("observations: level, return_temp", "actions: action;", "episode: Batch No;", "time: Time (min);"):
        assert part in caplog.text
    assert "not used: id, episode_return, note." in caplog.text


def test_names_that_differ_only_in_case_are_two_columns(read, tmp_path):
    data = read("episode,t,T,P,p,id,action", [(1, step, 20 + step**2, 1, 2, 0.5, 0.5) for step in range(4)])
    assert data.observation_names == ("T", "P", "p", "id")
    (tmp_path / "expert.csv").write_text("p,id,P,T,action\n2,0.5,1,20,0\n2,0.5,1,20,1\n")
    assert load_expert(tmp_path / "expert.csv", data, Columns()).transitions.observations.tolist() == [[20, 1, 2, 0.5]]
    chosen = read("episode,P,p,next_P,next_p,action", ["1,1,2,3,4,0"], observations=["p", "P"]).transitions
    assert (chosen.observations.tolist(), chosen.next_observations.tolist()) == ([[2, 1]], [[4, 3]])


def test_a_pump_that_runs_is_not_the_number_of_a_run(read, caplog):
    rows = [(place // 2 % 2, place, 0.5, int(place % 4 == 3)) for place in range(8)]
    assert read("run,level,action,done", rows).observation_names == ("run", "level")
    with pytest.raises(InputError, match=r"'run' .* switches on and off.* Add a column 'episode'"):
        read("run,level,action", [row[:3] for row in rows])
    assert read("run,level,action", [row[:3] for row in rows[:4]]).transitions.episode_count == 2


def test_a_wandering_t_is_not_sorted_by(read):
    with pytest.raises(InputError, match=r"'t' .* does not count steadily"):
        read("episode,t,level,action", [(1, t, 1, 0.5) for t in (20.5, 19, 21, 18, 22.5)])


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["50%", "7.5 %", "100%"], [50, 7.5, 100]),
        (["2,694.9", "1,300", "12.5"], [2694.9, 1300, 12.5]),
        (["1,234,567", "1,300", "2"], [1234567, 1300, 2]),
        (["2.694,9", "1.300", "12,5"], [2694.9, 1300, 12.5]),
        (["2\N{NO-BREAK SPACE}694,9", "1,300", "1,5E-3"], [2694.9, 1.3, 0.0015]),
        (["2'694.9", "(5)", "\N{MINUS SIGN}3"], [2694.9, -5, -3]),
        (["ON", "off", "Open"], [1, 0, 1]),
        (["21.5 °C", "-3°C", "0"], [21.5, -3, 0]),
        (["$1,200.50", "-$3.00", "$4"], [1200.5, -3, 4]),
    ],
)
def test_numbers_as_they_are_shown(read, cells, numbers):
    steps = read("episode;level;action;done", [f"1;{cell};1;{place // 2}" for place, cell in enumerate(cells)])
    assert steps.transitions.observations[:, 0].tolist() == numbers


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,300", "2,500"], "Line 2 .* ambiguous"),
        (["1.300", "2,5"], "Line 3 .* ambiguous"),
        (["2,694.9", "2,5"], "Line 3 .* ambiguous"),
        (["900 kW", "1.1 MW"], "Line 3 .* Earlier rows are in kW"),
        (["900", "1.1k"], "Line 3 .* Earlier rows are plain numbers"),
        (["50%", "0.6"], "Line 3 .* Earlier rows are in %"),
        (["1", "1.2.3"], "Line 3 .* plain number"),
        (["1", "Bad Input"], "Line 3 .* 'Bad Input' in the column 'level'"),
    ],
)
def test_a_number_that_could_mean_two_things_is_refused(read, cells, message):
    with pytest.raises(InputError, match=message):
        read("episode;level;action", [f"1;{cell};1" for cell in cells])


@given(
    numbers=st.lists(st.integers(-(10**9), 10**9), min_size=2, max_size=4), marks=st.sampled_from([",.", ".,", " ,"])
)
def test_grouped_thousands_are_read_back(tmp_path_factory, numbers, marks):
    path = tmp_path_factory.getbasetemp() / "grouped.csv"
    cells = [f"{number / 100:,.2f}".translate(str.maketrans(",.", marks)) for number in numbers]
    path.write_text("level;action;done\n" + "".join(f"{cell};{place};1\n" for place, cell in enumerate(cells)))
    assert load_dataset(path).transitions.observations[:, 0].tolist() == [number / 100 for number in numbers]


def test_a_row_of_units_and_a_summary_are_skipped(read, caplog):
    assert_whole(
        read("episode,time,level,action", [",s,m,%", *rows_with(CLOCKS["time"]), "Total,,9520,2", "End of report"])
    )
    assert "row of units" in caplog.text and "'Total', so it is skipped" in caplog.text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_it_is_named(tmp_path, encoding):
    (tmp_path / "log.csv").write_text("episode,écart (°C),action\n1,2,3\n1,3,4\n", encoding=encoding)
    assert load_dataset(tmp_path / "log.csv", Columns(encoding=encoding)).observation_names == ("écart (°C)",)
    with pytest.raises(InputError, match=r"not UTF-8 text.* --encoding"):
        load_dataset(tmp_path / "log.csv")
    with pytest.raises(InputError, match="no text encoding 'ansi-9'"):
        load_dataset(tmp_path / "log.csv", Columns(encoding="ansi-9"))
