"""FMUs and task files that cannot work are refused before the FMU's code runs."""

import re
import tomllib

import pytest

from reflectrl.base.errors import InputError
from reflectrl.tasks.fmu import archive
from reflectrl.tasks.fmu.task_file import listing, starter_task_file
from reflectrl.tasks.loading import load_task

GOOD = {"drive": "drive.heater = [0, 30]", "reward": 'reward = "-outlet"'}


def edited(pattern, replacement):
    def change(name, content):
        return re.sub(pattern, replacement, content.decode()) if name == "modelDescription.xml" else content

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, content: None if name.endswith((".so", ".dylib")) else content, "no binary for this.* win64"),
        (edited("CoSimulation", "ModelExchange"), "model exchange only.* as co-simulation"),
        (edited('fmiVersion="2.0"', 'fmiVersion="4.0"'), "Unsupported FMI version: 4.0"),
        (edited("</ModelVariables>", ""), "is damaged"),
        (edited('causality="input"', 'causality="local"'), "no input or tunable parameter"),
        (lambda name, content: None if name.endswith(".xml") else content, "no modelDescription.xml"),
        (lambda name, content: b"text" if name.startswith("binaries") else content, "binary of .* does not load"),
    ],
)
def test_an_fmu_that_cannot_run_is_named(repacked, change, message):
    with pytest.raises(InputError, match=message):
        load_task(repacked(change))


def test_a_missing_cut_corrupted_or_oversized_archive_is_named(tank, repacked, monkeypatch):
    whole = repacked(lambda name, content: content).read_bytes()
    for name, content in (("cut", whole[:5000]), ("corrupted", whole.replace(b"ELF", b"ELK")), ("empty", b"")):
        tank.with_stem(name).write_bytes(content)
        with pytest.raises(InputError, match=r"is damaged.* Export it again"):
            load_task(tank.with_stem(name))
    with pytest.raises(InputError, match=r"There is no file .*other\.fmu"):
        load_task(tank.with_stem("other"))
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(InputError, match="over the limit of 10,000 bytes"):
        load_task(tank)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ({"drive": "drive.heatre = [0, 1]"}, "no variable 'heatre'. Did you mean 'heater'"),
        ({"drive": "drive.outlet = [0, 1]"}, "cannot be driven.* heater, flow"),
        ({"drive": "drive.heater = [0, 50]"}, "cannot be 50.* 0 to 30"),
        ({"drive": "drive.heater = [9, 1]"}, "least and the greatest value of 'heater'"),
        ({"drive": ""}, "'drive' is missing"),
        ({"reward": ""}, "'reward' is missing"),
        ({"reward": 'reward = "-outlett"'}, "no 'outlett'. Did you mean 'outlet'"),
        ({"reward": "reward = \"__import__('os')\""}, "Use names, numbers"),
        ({"": 'observe = ["watr"]'}, "Did you mean 'water'"),
        ({"": 'observe = ["water", "water"]'}, "twice"),
        ({"": 'observes = ["water"]'}, "Did you mean 'observe'"),
        ({"": 'observe = ["outlet"]\nset.mas = 3'}, "'mas' is set, but is no variable.* Did you mean 'mass'"),
        ({"": "set.heater = 3"}, "both driven and set"),
        ({"": "set.outlet = 40"}, "cannot be set.* outlet_setpoint"),
        ({"": "set.mass = { range = [5, 9], every = 10 }"}, "'mass' is fixed"),
        ({"": "set.mass = 0"}, "cannot be 0"),
        ({"": "set.flow = [0.1, 0.2]"}, r"value of 'flow'.* range = \[low, high\]"),
        ({"": "set.flow = { schedule = [[5, 0.1], [2, 0.2]] }"}, "do not rise"),
        ({"": "kwargs.inlett = 3"}, "Did you mean 'inlet'"),
        ({"": 'stop = "water"'}, "compares nothing"),
        ({"": "step = 5"}, "as step_seconds"),
        ({"": "step_seconds = 0"}, "step_seconds"),
    ],
)
def test_a_bad_task_file_is_named(tank, task_file, lines, message):
    with pytest.raises(InputError, match=message):
        load_task(task_file(tank.name, *(GOOD | lines).values()))


def test_the_fmu_s_words_become_the_task_s_facts(tank):
    task = load_task(tank.with_name("tank.toml"))
    assert (task.observation.names, task.action.names, task.max_steps) == (("outlet", "setpoint"), ("heater",), 120)
    assert (task.facts.observation_units, task.facts.action_units) == (("degC", ""), ("kW",))
    for words in ("Hold the outlet", "A step is 5 s", "- heater [kW]: Power of the heater", "0.15 every 200 s"):
        assert words in task.facts.description


def test_odd_names_and_descriptions_stay_text_in_the_task_file(repacked, tmp_path):
    names = {"heater": "a.b[1] &quot;x&quot;", "outlet": "der(lambda.é)", "Power of the": "&#10;max_steps = 1&#10;"}
    model = archive.read_model(repacked(edited('(?<=")(heater|outlet|Power of the)', lambda found: names[found[0]])))
    (tmp_path / "odd.toml").write_text(listing(model) + starter_task_file(model), encoding="utf-8")
    assert tomllib.loads(listing(model)) == {}
    task = load_task(tmp_path / "odd.toml")
    assert (task.action.names[0], task.observation.names[0], task.max_steps) == ('a.b[1] "x"', "der(lambda.é)", 120)


def test_a_rebuilt_fmu_is_noticed(tank):
    inputs = load_task(tank.with_name("tank.toml")).inputs
    assert not inputs.changes()
    tank.write_bytes(tank.read_bytes() + b" ")
    assert inputs.changes() == ["HeatedTank.fmu"]
