import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reflectrl
from reflectrl import InputError
from reflectrl.runs.credentials import looks_like_a_key, refuse_keys, with_keys
from reflectrl.tasks.loading import load_task

KEY = "q7Zp2" * 5
PLANT = """
import gymnasium as gym

class Flaky(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        if seed and seed % 5 == 0:
            raise ConnectionError(f"no answer for {self.token}")
        return super().reset(seed=seed)

def make(login):
    assert login["token"] == "q7Zp2" * 5
    plant = Flaky(gym.make("CartPole-v1", max_episode_steps=5))
    plant.token = login["token"]
    return plant
"""
QUICK = {"model": "none", "method": "random", "episodes": 20, "heldout_episodes": 10, "workers": 1}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("password", "hunter"),
        ("dbPassword", "two words"),
        ("X-API-Key", "abc"),
        ("token", "my-own-token"),
        ("plant_secret", "s3cr3t99"),
        ("key", KEY),
        ("anything", f"sk-proj-{KEY}"),
        ("anything", f"ghp_{KEY}"),
        ("header", f"Bearer {KEY}"),
        ("url", "opc.tcp://me:hunter@plant:4840"),
        ("url", f"https://plant/api?a=1&token={KEY}"),
        ("dsn", "Server=plant;Uid=me;Pwd=hunter"),
    ],
)
def test_a_key_is_known_by_its_name_or_its_form(name, text):
    assert looks_like_a_key(name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("eos_token", "<|endoftext|>"),
        ("stop_token", "END_OF_TURN_1"),
        ("token", "X"),
        ("secret", "hippopotamus"),
        ("key", "reactor_1_temperature"),
        ("obs_keys", "robot0_eef_pos"),
        ("token_file", "/run/secrets/token"),
        ("private_key", "~/.ssh/plant.pem"),
        ("api_key_env", "PLANT_KEY"),
        ("api_key", "EMPTY"),
        ("auth", "oauth2"),
        ("bypass", "valve_number_12"),
        ("revision", "9f31b84d570fccffa858478d32ba049ae13f1a07"),
        ("model", "sk-learn-random-forest"),
        ("url", "http://me@127.0.0.1:8080/a?sort_key=time"),
        ("rules", "Guess the password. The secret is a word."),
    ],
)
def test_ordinary_arguments_are_not_keys(name, text):
    assert not looks_like_a_key(name, text)


@given(
    st.recursive(
        st.integers() | st.text("abc {}="), lambda each: st.lists(each) | st.dictionaries(st.text("abc"), each)
    )
)
def test_other_arguments_pass_unchanged(value):
    refuse_keys({"env_kwargs": {"a": value}, "scenario": value})
    assert with_keys(value) == value


@pytest.mark.parametrize(
    "begin",
    [
        lambda out: reflectrl.search("CartPole", env_kwargs={"login": [{"token": KEY}]}, out=out, **QUICK),
        lambda out: reflectrl.search("CartPole", scenario={"far": {"token": KEY}}, out=out, **QUICK),
        lambda out: reflectrl.search("kwargs.toml", out=out, **QUICK),
        lambda out: reflectrl.search("scenario.toml", out=out, **QUICK),
        lambda out: reflectrl.search("comment.toml", out=out, **QUICK),
        lambda out: reflectrl.train("countdown", task_kwargs={"token": KEY}, out=out),
        lambda out: reflectrl.study("study.toml", out=out),
        lambda out: reflectrl.study("study.toml", tasks=["kwargs.toml"], out=out),
    ],
    ids=["argument", "scenario", "file", "file's scenario", "comment", "train", "study", "study's file"],
)
def test_a_key_is_refused_before_anything_is_written(tmp_path, monkeypatch, begin):
    monkeypatch.chdir(tmp_path)
    for name, line in {
        "kwargs": "kwargs.token = '{}'",
        "scenario": "scenario.far.token = '{}'",
        "comment": "# sk-{}",
    }.items():
        (tmp_path / f"{name}.toml").write_text(f'env = "CartPole"\n{line.format(KEY)}\n')
    (tmp_path / "study.toml").write_text(
        f'methods = "cma"\ntasks = [{{task = "CartPole", env_kwargs.token = "{KEY}"}}]'
    )
    with pytest.raises(InputError, match="a key") as refusal:
        begin(tmp_path / "run")
    assert KEY not in str(refusal.value) and not (tmp_path / "run").exists()


def test_an_earlier_runs_task_file_is_read_but_not_kept_if_it_holds_a_key(tmp_path):
    (tmp_path / "plant.py").write_text(PLANT)
    (tmp_path / "plant.toml").write_text(f'env = "plant.py:make"\nkwargs.login.token = "{KEY}"')
    assert load_task(tmp_path / "plant.toml", stepped=False).file_text is None


@pytest.mark.slow
def test_a_named_variable_reaches_the_simulator_and_never_the_folder(tmp_path, monkeypatch):
    (tmp_path / "plant.py").write_text(PLANT)
    task, options = f"{tmp_path}/plant.py:make", QUICK | {"env_kwargs": {"login": {"token": "env:PLANT_TOKEN"}}}
    with pytest.raises(InputError, match="PLANT_TOKEN is not set"):
        reflectrl.search(task, out=tmp_path / "run", **options)
    monkeypatch.setenv("PLANT_TOKEN", KEY)
    result = reflectrl.search(task, out=tmp_path / "run", **options)
    reflectrl.report(result.folder)
    assert "no answer for env:PLANT_TOKEN" in json.dumps(result.summary)
    assert not [file for file in result.folder.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
