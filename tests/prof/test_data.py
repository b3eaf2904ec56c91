import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectrl.base.errors import InputError
from reflectrl.prof.data.csv_columns import Columns
from reflectrl.prof.data.formats import load_dataset, load_expert

# Two episodes: two steps that end in a terminal, and three that are cut short.
ARRAYS = {
    "observations": np.array([[0, 0.5], [1, 0.5], [10, 1.5], [11, 1.5], [12, 1.5]]),
    "actions": np.array([[0.1], [0.2], [0.3], [0.4], [0.5]]),
    "next_observations": np.array([[1, 0.5], [2, 0.5], [11, 1.5], [12, 1.5], [13, 1.5]]),
    "terminals": np.array([0, 1, 0, 0, 0], bool),
    "timeouts": np.array([0, 0, 0, 0, 1], bool),
}
CSV = """episode,step,x,y,action,next_x,next_y,terminal
1,0,0,0.5,0.1,1,0.5,0
1,1,1,0.5,0.2,2,0.5,1
2,0,10,1.5,0.3,11,1.5,0
2,1,11,1.5,0.4,12,1.5,0
2,2,12,1.5,0.5,13,1.5,0
"""
FINAL_ROWS = """episode,x,y,action,done
a,0,0.5,0.1,false
a,1,0.5,0.2,false
a,2,0.5,,TRUE
b,10,1.5,0.3,
b,11,1.5,0.4,
b,12,1.5,0.5,
b,13,1.5,,
"""


def without(*keys):
    return {key: value for key, value in ARRAYS.items() if key not in keys}


def assert_reads_back(reference, **options):
    for name, array in load_dataset(reference, **options).transitions.arrays().items():
        np.testing.assert_array_equal(array, ARRAYS[name])


def csv_file(tmp_path, text, name="log.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


def test_npz_and_hdf5(tmp_path):
    np.savez_compressed(tmp_path / "log.npz", **ARRAYS, infos=np.array([{}], object))
    assert_reads_back(tmp_path / "log.npz")
    with pytest.importorskip("h5py").File(tmp_path / "log.hdf5", "w") as file:
        file.update(ARRAYS | {"infos/qpos": np.zeros(5), "terminals": ARRAYS["terminals"][:, None] * 1.0})
    assert_reads_back(tmp_path / "log.hdf5")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_by_id_and_by_folder(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from gymnasium.spaces import Box, Dict

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = []
    for rows in (slice(0, 2), slice(2, 5)):
        states = np.vstack([ARRAYS["observations"][rows], ARRAYS["next_observations"][rows][-1]])
        steps = {"terminations": ARRAYS["terminals"][rows], "truncations": ARRAYS["timeouts"][rows]}
        steps |= {"actions": ARRAYS["actions"][rows], "rewards": np.ones(len(states) - 1), "infos": {}}
        buffers.append(
            minari.data_collector.EpisodeBuffer(observations={"y": states[:, 1:], "x": states[:, :1]}, **steps)
        )
    entry = Box(-99, 99, (1,), np.float64)
    minari.create_dataset_from_buffers(
        "toy/log-v0", buffers, observation_space=Dict(x=entry, y=entry), action_space=entry
    )
    assert_reads_back("minari:toy/log-v0")
    assert_reads_back(tmp_path / "toy/log-v0")
    with pytest.raises(InputError, match="minari download toy/other-v0"):
        load_dataset("minari:toy/other-v0")


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        FINAL_ROWS,
        CSV.replace("\n", ",checked\n"),
        "\ufeffTest rig 4\n\n" + CSV.upper().replace(",", ";").replace(".", ",") + ";;;\n",
        "\n".join(line.partition(",")[2] for line in CSV.splitlines()),
        "\n".join(f"{index or ''},{line}" for index, line in enumerate(CSV.splitlines())),
    ],
)
def test_csv_as_people_save_it(tmp_path, text):
    assert_reads_back(csv_file(tmp_path, text))


def test_csv_columns_can_be_named_and_rewards_never_become_observations(tmp_path):
    assert_reads_back(csv_file(tmp_path, CSV.replace("action", "Valve %")), columns=Columns(["x", "Y"], ["valve"]))
    text = "episode,speed,u0,reward,episode_return,true reward\n1,2,3,4,5,6\n1,2,3,4,5,6\n"
    assert load_dataset(csv_file(tmp_path, text)).observation_names == ("speed",)


def test_the_expert_s_columns_are_matched_by_name(tmp_path):
    data = load_dataset(csv_file(tmp_path, CSV))
    expert = load_expert(csv_file(tmp_path, "y,x,action\n5,1,0.1\n6,2,0.1\n", "expert.csv"), data, Columns())
    assert expert.transitions.next_observations.tolist() == [[2, 6]]
    with pytest.raises(InputError, match="observations have 1 entries, but the data's have 2"):
        load_expert(csv_file(tmp_path, "x,action\n1,0\n2,0\n", "expert.csv"), data, Columns())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("0.4", "NaN"), "Line 5 .* NaN .* 'action'"),
        (CSV.replace("2,1,11,1.5", "2,1,11,"), "Line 5 .* empty.* 'y'"),
        (CSV.replace("0.4", "fast"), "Line 5 .* 'fast' in the column 'action'"),
        (CSV.replace("13", '"1,300"'), "Line 6 .* ambiguous"),
        (CSV.replace("action", "valve"), "--action-columns"),
        (CSV.replace("next_y", "time"), "no column 'next_y'"),
        (CSV.replace("2,2,12", "1,2,12"), "episode '1' are out of order"),
        (CSV.replace("2,2,12", "2,0,12"), "episode '2' are out of order"),
        (CSV.replace("0.5,13", ",13"), "Line 6 .* no action"),
        (CSV.splitlines()[0], "no rows"),
        ("1,2\n3,4\n", "Add a header row"),
    ],
)
def test_a_bad_csv_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_dataset(csv_file(tmp_path, text))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (without("actions"), "no array 'actions'"),
        (ARRAYS | {"observations": np.zeros((4, 2))}, "observations has 4 rows, but actions has 5"),
        (ARRAYS | {"next_observations": np.zeros((5, 3))}, r"next_observations has shape \(5, 3\)"),
        (ARRAYS | {"observations": np.zeros((5, 8, 8))}, "one row for each step"),
        (ARRAYS | {"actions": [0, 0, np.nan, 0, 0]}, r"actions\[2, 0\] is NaN"),
        (ARRAYS | {"actions": list("abcde")}, "not an array of numbers"),
        (ARRAYS | {"terminals": [0, 0, 0.5, 0, 0]}, r"terminals\[2\] is 0.5"),
        (ARRAYS | {"timeouts": [1, 4]}, "timeouts has 2 rows"),
        (ARRAYS | {"observation_names": ["x"]}, "1 names for 2 entries"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    with pytest.raises(InputError, match=message):
        load_dataset(arrays)


def test_a_file_that_is_not_a_data_set_is_named(tmp_path):
    np.savez(tmp_path / "pickled.npz", **ARRAYS | {"actions": np.array([{}], object)})
    for path in (tmp_path / "pickled.npz", csv_file(tmp_path, "text", "a.npz"), csv_file(tmp_path, "text", "a.xlsx")):
        with pytest.raises(InputError, match=r"Save .*npz|numpy\.savez"):
            load_dataset(path)


def test_next_observations_never_cross_an_episode_s_end(caplog):
    read = load_dataset(without("next_observations") | {"rewards": np.arange(5)})
    assert read.transitions.next_observations[:, 0].tolist() == [1, 1, 11, 12]
    assert read.transitions.lengths.tolist() == [2, 2] and read.true_rewards.tolist() == [0, 1, 2, 3]
    assert "dropped (1 in all)" in caplog.text and "repeats its own (1 in all)" in caplog.text


def test_unmarked_ends_are_kept_and_reported(caplog):
    assert_reads_back(without("timeouts"))
    assert "last 3 steps" in caplog.text
    assert load_dataset(without("terminals")).transitions.lengths.tolist() == [2, 3]
    assert "first at row 1" in caplog.text


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5))
def test_episodes_with_their_final_observations_lose_no_step(lengths):
    states = np.concatenate([100 * episode + np.arange(length + 1) for episode, length in enumerate(lengths)])
    timeouts = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    read = load_dataset({"observations": states, "actions": np.zeros(sum(lengths)), "timeouts": timeouts}).transitions
    assert read.lengths.tolist() == lengths and (read.next_observations - read.observations == 1).all()


@pytest.mark.parametrize(
    ("values", "chosen", "names"),
    [([20, 19, 21, 18], (), ["T", "P"]), ([0, 1, 2, 3], ("T", "P"), ["T", "P"]), ([0, 0.5, 1, 1.5], (), ["P"])],
)
def test_a_temperature_is_not_taken_for_a_clock(tmp_path, values, chosen, names):
    rows = "".join(f"0,{value},1,0.5\n" for value in values)
    data = load_dataset(csv_file(tmp_path, f"episode,T,P,action\n{rows}"), columns=Columns(observations=chosen))
    assert list(data.observation_names) == names and data.transitions.episode_count == 1


@pytest.mark.parametrize("with_following", [False, True])
def test_an_episode_that_plays_on_at_the_goal_ends_at_its_first_terminal(caplog, with_following):
    steps, goals = np.tile(np.arange(100), 3), np.repeat([20, 100, 50], 100)
    arrays = {"observations": steps, "actions": steps / 100, "terminals": (steps >= goals) & (steps != 70)}
    arrays |= {"next_observations": steps + 1} if with_following else {"timeouts": steps == 99}
    read = load_dataset(arrays).transitions
    assert read.lengths.tolist() == [21, 99 + with_following, 51] and read.terminals.sum() == 2
    assert "128 steps after those are dropped" in caplog.text


def test_episodes_of_one_step_are_not_taken_for_playing_on():
    terminals = np.arange(10) > 0
    arrays = {"observations": np.arange(10), "actions": np.zeros(10), "terminals": terminals}
    assert load_dataset(arrays).transitions.episode_count == 9


def test_a_package_that_minari_lacks_is_named(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")

    def load(name):
        raise ImportError('pyarrow is not installed. Please install it using `pip install "minari[arrow]"`')

    monkeypatch.setattr(minari, "load_dataset", load)
    with pytest.raises(InputError, match=r"pip install .minari\[arrow\]"):
        load_dataset("minari:toy/log-v0")
