import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

from reflectrl import InputError, export, load_policy
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.source import policy_source
from reflectrl.policies.storage import save_policy
from reflectrl.tasks.spaces import Layout

finite_leaves = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 3), start=st.integers(-2, 2)),
    st.builds(lambda start: spaces.MultiDiscrete([2, 3], start=[start, 0]), st.integers(-1, 1)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 2, [1, 2]])),
)
boxes = st.one_of(
    st.builds(spaces.Box, st.sampled_from([-np.inf, -1.5]), st.just(2.0), st.sampled_from([(), (1,), (3,), (2, 2)])),
    st.builds(lambda: spaces.Box(0, 9, (2,), np.int32)),
    st.builds(lambda: spaces.Discrete(100, start=5)),
)


def nested(leaves):
    def containers(inner):
        return st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple) | st.dictionaries(
            st.sampled_from(["b", "a", 'in"f\n']), inner, min_size=1, max_size=2
        ).map(spaces.Dict)

    return st.recursive(leaves, containers, max_leaves=3)


def random_policy(observation_space, action_space, kind):
    form = choose_form(Layout.of(observation_space, "observation"), Layout.of(action_space, "action"), kind, 3)
    random = np.random.default_rng(0)
    return Policy(form, form.random_params(random))


def assert_stored_and_exported_act_alike(observation_space, action_space, kind):
    policy = random_policy(observation_space, action_space, kind)
    with tempfile.TemporaryDirectory() as folder:
        save_policy(policy, Path(folder))
        loaded = load_policy(folder)
    exported = {}
    exec(policy_source(loaded), exported)
    assert str(policy.form.size) in policy.form.describe()
    observation_space.seed(0)
    for observation in (observation_space.sample() for _ in range(10)):
        action = policy.act(observation)
        assert action_space.contains(action)
        assert data_equivalence(action, loaded.predict(observation)[0], exact=True)
        assert data_equivalence(action, exported["act"](observation), exact=True)


@given(nested(finite_leaves | boxes), nested(finite_leaves | boxes), st.sampled_from(["linear", "mlp"]))
def test_networks_act_inside_any_space_and_survive_storage_and_export(observation_space, action_space, kind):
    assert_stored_and_exported_act_alike(observation_space, action_space, kind)


@given(nested(finite_leaves), nested(finite_leaves))
def test_tables_act_inside_any_space_and_survive_storage_and_export(observation_space, action_space):
    assert_stored_and_exported_act_alike(observation_space, action_space, "table")


def test_a_linear_vector_is_the_weights_row_by_row_then_the_bias():
    form = random_policy(spaces.Box(-9, 9, (2,)), spaces.Box(-99, 99, (2,)), "linear").form
    policy = Policy(form, [1, 2, 3, 4, 5, -6])
    assert policy.act([1, 10]).tolist() == [36, 36]
    assert "action[1] = 2*obs[0] + 4*obs[1] - 6" in policy.describe()
    assert "action[1] = params[1]*obs[0] + params[3]*obs[1] + params[5]" in form.describe()


def test_a_dict_is_read_in_its_spaces_order():
    policy = random_policy(spaces.Dict(a=spaces.Box(-9, 9), b=spaces.Box(-9, 9)), spaces.Box(-99, 99), "linear")
    assert policy.act({"b": [2], "a": [1]}) == policy.act({"a": [1], "b": [2]}) != policy.act({"a": [2], "b": [1]})


def test_predict_takes_a_batch():
    policy = random_policy(spaces.Box(-1, 1, (3,)), spaces.Discrete(4, start=2), "linear")
    batch = np.random.default_rng(0).normal(size=(5, 3))
    actions, state = policy.predict(batch, deterministic=True)
    assert (actions.tolist(), state) == ([policy.act(row) for row in batch], None)


def test_names_stay_text_in_the_exported_file():
    name = 'x\nmarker = 1\r"""\x00'
    form = choose_form(
        Layout.of(spaces.Box(0, 1), "observation").named([name], ""), Layout.of(spaces.Box(0, 1), "action")
    )
    exported = {}
    exec(policy_source(Policy(form, [1, 0])), exported)
    assert "marker" not in exported and exported["act"]([0.5]) == 0.5


def test_export_replaces_only_its_own_files(tmp_path):
    save_policy(random_policy(spaces.Box(0, 1), spaces.Box(0, 1), "linear"), tmp_path)
    assert export(tmp_path, out=tmp_path / "a.py") == export(tmp_path, out=tmp_path / "a.py")
    (tmp_path / "mine.py").write_text("precious")
    with pytest.raises(InputError, match="exists"):
        export(tmp_path, out=tmp_path / "mine.py")
    assert (tmp_path / "mine.py").read_text() == "precious"


@pytest.mark.parametrize(("change", "message"), [({"format": 99}, "newer release"), ({"params": [1]}, "takes 2")])
def test_a_policy_file_that_cannot_be_used_says_why(tmp_path, change, message):
    save_policy(random_policy(spaces.Box(0, 1), spaces.Box(0, 1), "linear"), tmp_path)
    file = tmp_path / "policy.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_policy(file)


@pytest.mark.parametrize(
    ("space", "observation"),
    [(spaces.Box(-1, 1, (2,)), [1]), (spaces.Box(-1, 1, (2,)), [1, 2, 3]), (spaces.Discrete(4, start=1), 0)],
)
def test_an_observation_that_does_not_fit_is_refused_also_after_export(space, observation):
    form = choose_form(Layout.of(space, "observation"), Layout.of(spaces.Discrete(2), "action"))
    policy, exported = Policy(form, np.zeros(form.size)), {}
    exec(policy_source(policy), exported)
    with pytest.raises(InputError):
        policy.act(observation)
    with pytest.raises(ValueError):
        exported["act"](observation)
