import tomllib

import pytest

from reflectrl.base.errors import InputError
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.scenarios import Scenario, read_scenarios

FILE = """
[scenario]
cold = { feed = 347 }
hot.kwargs = { feed = 352 }
[scenario.fouled]
ranges = { ua = [4e4, 5e4] }
heldout_only = true
"""


def test_flags_add_to_the_task_file_and_replace_by_name():
    assert read_scenarios(['hot={"feed": 353}', "plain = {}"], tomllib.loads(FILE)["scenario"]) == [
        Scenario("cold", {"feed": 347}),
        Scenario("hot", {"feed": 353}),
        Scenario("fouled", {}, {"ua": (4e4, 5e4)}, True),
        Scenario("plain"),
    ]
    assert read_scenarios((), None) == []


def test_a_search_always_has_a_scenario_to_play():
    assert [each.name for each in read_scenarios(None, [{"name": "far", "heldout_only": True}])] == ["nominal", "far"]


def test_a_scenario_lays_its_arguments_over_the_tasks():
    task = load_task("Pendulum-v1", kwargs={"g": 9.0})
    assert Scenario("moon", {"g": 1.6}).apply(task).facts.kwargs == {"g": 1.6}
    assert task.facts.kwargs == {"g": 9.0}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["hot"], "JSON object"),
        (["hot={feed: 1}"], "JSON object"),
        ({"hot": 3}, "table of keyword"),
        (["={}"], "needs a name"),
        (["a={}", "a={}"], "Two scenarios"),
        ({"a": {"ranges": {"m": [2, 1]}}}, "low, high"),
        ({"a": {"m": 1, "ranges": {"m": [1, 2]}}}, "both a value and a range"),
        ({"a": {"heldout_only": "yes"}}, "true or false"),
    ],
)
def test_a_bad_scenario_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        read_scenarios(given)
