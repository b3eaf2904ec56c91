"""FMUs as real tools write them: strict about the standard, with fixed steps, static state and odd archives."""

import json
import os
import runpy
import shutil
import stat
import subprocess
import tomllib
import zipfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import reflectrl
from reflectrl.base.errors import InputError
from reflectrl.policies.program import program_policy
from reflectrl.rollouts.backends import open_backend
from reflectrl.tasks.fmu import description as timing
from reflectrl.tasks.fmu.archive import read_model, unpacked
from reflectrl.tasks.fmu.description import parse_model
from reflectrl.tasks.fmu.task_file import starter_task_file
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.spaces import Layout

fmpy = pytest.importorskip("fmpy")

# One binary for both versions. It integrates u into y, and refuses any call that the standard forbids.
SOURCE = """
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
enum { U, Y, TICK, LEAK, MODE, STRUCTURE, STOP, COUNT };
enum { MADE, CONFIGURING, INITIALISING, STEPPING };
typedef struct { double v[COUNT]; int state; } Tank;
static double leaked;
static int corrupted;
static void *make(void) { return corrupted ? NULL : calloc(1, sizeof(Tank)); }
static int set(Tank *t, unsigned r, double x) {
    if ((r == U || r == MODE) && t->state < INITIALISING) return 3;
    if ((r == STRUCTURE) != (t->state == CONFIGURING)) return 3;
    t->v[r] = x;
    return 0;
}
static int step(Tank *t, double now, double h) {
    if (now + h > t->v[STOP] || (t->v[TICK] && h != t->v[TICK])) return 3;
    if (t->v[U] == -1) return corrupted = 4;
    if (t->v[U] == -0.5) _Exit(7);
    t->v[Y] = (t->v[LEAK] ? leaked : t->v[Y]) + h * t->v[U];
    leaked = t->v[Y];
    return 0;
}
#define ACCESS(version, kind, type) \\
    int version##Set##kind(Tank *t, unsigned *r, size_t n, type *x) { return set(t, *r, *x); } \\
    int version##Get##kind(Tank *t, unsigned *r, size_t n, type *x) { while (n--) x[n] = t->v[r[n]]; return 0; }
ACCESS(fmi2, Real, double) ACCESS(fmi2, Integer, int) ACCESS(fmi3, Float64, double) ACCESS(fmi3, Int64, int64_t)
#define ENTER(name, next) int name(Tank *t) { t->state = next; return 0; }
ENTER(fmi2EnterInitializationMode, INITIALISING) ENTER(fmi2ExitInitializationMode, STEPPING)
ENTER(fmi3EnterConfigurationMode, CONFIGURING) ENTER(fmi3ExitConfigurationMode, MADE)
ENTER(fmi3ExitInitializationMode, STEPPING)
void *fmi2Instantiate(void) { return make(); }
void *fmi3InstantiateCoSimulation(void) { return make(); }
int fmi2SetupExperiment(Tank *t, int a, double b, double c, int has_stop, double stop) {
    t->v[STOP] = stop;
    return has_stop ? 0 : 3;
}
int fmi3EnterInitializationMode(Tank *t, bool a, double b, double c, bool has_stop, double stop) {
    t->state = INITIALISING;
    return fmi2SetupExperiment(t, a, b, c, has_stop, stop);
}
int fmi2DoStep(Tank *t, double now, double h) { return step(t, now, h); }
int fmi3DoStep(Tank *t, double now, double h, bool a, bool *b, bool *ends, bool *c, double *last) {
    *last = now + h;
    *ends = *last >= t->v[STOP];
    return step(t, now, h);
}
"""
VARIABLES = [
    ("u", 0, "Float64", 'causality="input"', 'start="0" min="-1" max="1"'),
    ("y", 1, "Float64", 'causality="output" initial="approx"', 'start="7"'),
    ("tick", 2, "Float64", 'causality="parameter" variability="fixed"', 'start="0"'),
    ("leak", 3, "Float64", 'causality="parameter" variability="fixed"', 'start="0"'),
    ("mode", 4, "Enumeration", 'causality="input" variability="discrete"', 'declaredType="Mode" start="2"'),
    ("mode_seen", 4, "Enumeration", 'variability="discrete"', 'declaredType="Mode"'),
    ("stop", 6, "Float64", "", ""),
]
ITEMS = '<Item name="Cool" value="9"/><Item name="Off" value="-1"/><Item name="Heat" value="2"/>'
FILL = ["drive.u = []", 'reward = "y - previous.y"']
ONE_SECOND = ["step_seconds = 1", "max_steps = 3"]
both_versions = pytest.mark.parametrize("version", [2, 3])


def description(version, interface="", experiment="", more="", types=""):
    if version == 2:
        types += f'<SimpleType name="Mode"><Enumeration>{ITEMS}</Enumeration></SimpleType>'
        form = '<ScalarVariable name="{0}" valueReference="{1}" {3}><{2} {4}/></ScalarVariable>'
    else:
        types += f'<EnumerationType name="Mode">{ITEMS}</EnumerationType>'
        form = '<{2} name="{0}" valueReference="{1}" {3} {4}/>'
    variables = "".join(form.format(*each) for each in VARIABLES).replace(
        "Float64", "Real" if version == 2 else "Float64"
    )
    return (
        f'<fmiModelDescription fmiVersion="{version}.0"><CoSimulation modelIdentifier="tank" {interface}/>'
        f"<TypeDefinitions>{types}</TypeDefinitions><DefaultExperiment {experiment}/>"
        f"<ModelVariables>{variables}{more}</ModelVariables></fmiModelDescription>"
    )


def described(version, **parts):
    return parse_model(ElementTree.fromstring(description(version, **parts)), Path("tank.fmu"))


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    from fmpy import fmi2, fmi3

    if not shutil.which("cc"):
        pytest.skip("There is no C compiler.")
    names = {name for name in [*dir(fmi2.FMU2Slave), *dir(fmi3.FMU3Slave)] if name.startswith(("fmi2", "fmi3"))}
    folder = tmp_path_factory.mktemp("binary")
    (folder / "tank.c").write_text(SOURCE)
    (folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names)
    )
    subprocess.run(["cc", "-shared", "-fPIC", "tank.c", "rest.c", "-o", "tank"], cwd=folder, check=True)
    return (folder / "tank").read_bytes()


@pytest.fixture
def build(binary, tmp_path):
    def build(version=2, separator="/", members=(), **parts):
        platform = fmpy.platform if version == 2 else fmpy.platform_tuple
        with zipfile.ZipFile(tmp_path / "tank.fmu", "w") as archive:
            archive.writestr("modelDescription.xml", description(version, **parts))
            archive.writestr("binaries" + separator, "")
            archive.writestr(separator.join(["binaries", platform, "tank" + fmpy.sharedLibraryExtension]), binary)
            for name, mode, content in members:
                member = zipfile.ZipInfo(name)
                member.create_system, member.external_attr = 3 if mode else 0, mode << 16
                archive.writestr(member, content)
        return tmp_path / "tank.fmu"

    return build


def earned(plant, steps=3, action=1.0):
    plant.reset(seed=0)
    return sum(plant.step(np.array([action]))[1] for _ in range(steps))


@both_versions
def test_an_fmu_that_insists_on_the_call_order_and_a_stop_time_runs_to_its_end(make, build, version):
    plant = make(build(version), *FILL, "step_seconds = 0.1", "max_steps = 7", "start_seconds = 5", "observe = 'stop'")
    assert plant.reset(seed=0)[0] == pytest.approx([5.7])
    assert earned(plant, 7) == pytest.approx(0.7)


def test_a_structural_parameter_is_set_in_configuration_mode_unless_it_sizes_an_array(make, build):
    more = '<Int64 name="n" valueReference="5" causality="structuralParameter" start="2"/>'
    plant = make(build(3, more=more), *FILL, *ONE_SECOND, "set.n = 4", "observe = 'n'")
    assert plant.reset(seed=0)[0].tolist() == [4]
    more += '<Float64 name="x" valueReference="9"><Dimension valueReference="5"/></Float64>'
    model = described(3, more=more)
    assert model.arrays == {"x": ["x[1]", "x[2]"]} and not model.variables["n"].can_start


@both_versions
@pytest.mark.parametrize(("seconds", "tick"), [(0.3, 0.1), (2.5, 0.001)])
def test_an_fmu_with_a_fixed_step_is_called_with_exactly_that_step(make, build, version, seconds, tick):
    fmu = build(version, experiment=f'stepSize="{tick}"')
    plant = make(fmu, *FILL, f"step_seconds = {seconds}", "max_steps = 2", f"set.tick = {tick}")
    assert earned(plant, 2) == pytest.approx(2 * seconds)


VARIABLE_STEP = 'canHandleVariableCommunicationStepSize="true"'


@pytest.mark.parametrize(
    ("interface", "seconds", "substeps", "message"),
    [
        ("", 0.25, None, r"fixed steps of 0.1 s, so it cannot simulate 0.25 s.* 0.2 or 0.3\."),
        ("", 0.01, None, r"such as 0.1\."),
        ("", 0.4, 2, "does not fit substeps = 2"),
        ("", 1e6, None, "over 1,000,000"),
        (f'{VARIABLE_STEP} fixedInternalStepSize="0.02"', 0.25, None, "0.24 or 0.26"),
        (f'{VARIABLE_STEP} fixedInternalStepSize="0.02"', 0.2, 3, "does not fit substeps = 3"),
    ],
)
def test_a_step_that_the_fmu_cannot_take_is_refused(interface, seconds, substeps, message):
    with pytest.raises(InputError, match=message):
        timing.substeps_for(described(3, interface=interface, experiment='stepSize="0.1"'), seconds, substeps)


@given(
    internal=st.sampled_from([1e-4, 0.001, 0.07, 1 / 60, 900]),
    suggested=st.sampled_from([1, 2.5, 10]),
    count=st.integers(1, 100_000),
    is_variable=st.booleans(),
)
def test_every_call_is_a_whole_number_of_internal_steps(internal, suggested, count, is_variable):
    experiment = {"stepSize": suggested * internal, "stopTime": 10}
    model = SimpleNamespace(internal_step=internal, has_variable_step=is_variable, experiment=experiment)
    assert count % timing.substeps_for(model, count * internal, None) == 0
    assert timing.substeps_for(model, timing.default_timing(model)[0], None) >= 1


@both_versions
@pytest.mark.parametrize("interface", ["", 'canBeInstantiatedOnlyOncePerProcess="true"'])
def test_static_state_does_not_reach_the_next_episode(make, build, version, interface):
    plant = make(build(version, interface=interface), *FILL, *ONE_SECOND, "set.leak = 1")
    assert [earned(plant) for _ in range(3)] == [3, 3, 3]


@pytest.mark.slow
def test_an_episode_gets_a_new_process_where_there_is_no_fork(make, build, monkeypatch):
    monkeypatch.setattr("reflectrl.tasks.fmu.simulation.CAN_FORK", False)
    plant = make(build(interface='canBeInstantiatedOnlyOncePerProcess="1"'), *FILL, *ONE_SECOND, "set.leak = 1")
    assert [earned(plant), earned(plant)] == [3, 3]


@pytest.mark.parametrize(
    ("interface", "action", "message"),
    [("", -1, "gave 'fatal'"), ('canBeInstantiatedOnlyOncePerProcess="1"', -0.5, "the FMU exited with status 7")],
)
def test_the_episode_after_a_fatal_error_or_a_crash_is_sound(make, build, interface, action, message):
    plant = make(build(interface=interface), *FILL, *ONE_SECOND)
    with pytest.raises(Exception, match=message):
        earned(plant, action=action)
    assert earned(plant) == 3


@both_versions
def test_an_enumeration_is_sent_only_its_items(make, build, version):
    plant = make(build(version), *ONE_SECOND, "drive.mode = []", "observe = ['mode', 'mode_seen']", "reward = '0'")
    sent = {}
    for action in range(-1, 10):
        assert plant.reset(seed=0)[0].tolist() == [2, 2]
        sent[action] = set(plant.step(action)[0])
    assert set().union(*sent.values()) == {-1, 2, 9} and all(sent[item] == {item} for item in (-1, 2, 9))
    drawn = make(build(version), *FILL, *ONE_SECOND, "set.mode = { range = [-1, 9] }", "observe = 'mode_seen'")
    assert {drawn.reset(seed=seed)[0][0] for seed in range(30)} == {-1, 2, 9}


def test_a_policy_and_a_recorded_episode_show_the_item_that_the_fmu_got(build, task_file):
    lines = ["drive.u = []", "drive.mode = []", "observe = 'mode_seen'", "reward = '0'", "max_steps = 11"]
    task = load_task(task_file(build(), "step_seconds = 1", *lines))
    counting = "def act(obs, memory):\n    memory['n'] = memory.get('n', -2) + 1\n    return [0.25, memory['n']]"
    policy, items = program_policy(counting, task.observation, task.action), [-1] * 2 + [2] * 5 + [9] * 4
    with closing(open_backend(task)) as backend:
        [[episode]] = [each.trajectories for each in backend.evaluate([policy], [0], record=True)]
    assert episode.actions[:, 1].tolist() == episode.observations[1:, 0].tolist() == items
    assert set(episode.actions[:, 0]) == {0.25}
    assert [policy.act([0.0])[1] for _ in items] == items
    assert Layout.from_json(json.loads(json.dumps(task.action.to_json()))).allowed_values == ((), (-1, 2, 9))


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_an_exported_controller_gives_only_an_enumerations_items(build, task_file, tmp_path):
    task = task_file(build(), *ONE_SECOND, "drive.mode = []", "observe = 'y'", "reward = 'mode_seen'")
    (controller := tmp_path / "controller.py").write_text("def act(obs, memory):\n    return obs[0]\n")
    inputs, items = np.arange(-1.6, 11), [-1] * 3 + [2] * 5 + [9] * 5
    act = runpy.run_path(reflectrl.export(controller, out=tmp_path / "policy.py", task=task))["act"]
    assert [act([value]) for value in inputs] == items
    reflectrl.export(controller, out=tmp_path / "policy.c", task=task, episodes=2)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "policy.h"\nint main(void) { policy_state state; policy_reset(&state);\n'
        'for (double y = -1.6, u; y < 11; y++) { policy_step(&state, &y, &u); printf("%g ", u); } }'
    )
    subprocess.run(["cc", "main.c", "policy.c", "-lm", "-o", "main"], cwd=tmp_path, check=True)
    assert list(map(int, subprocess.check_output(tmp_path / "main").split())) == items


ALIASES = {
    2: '<ScalarVariable name="valve" valueReference="0" causality="input"><Real start="0"/></ScalarVariable>',
    3: '<Float64 name="v" valueReference="7" causality="input" start="0"><Alias name="valve"/></Float64>'
    '<Float64 name="z" valueReference="8" causality="output"><Alias name="sensor"/></Float64>',
}


@both_versions
def test_an_alias_is_no_second_action_or_observation(version):
    task = tomllib.loads(starter_task_file(described(version, more=ALIASES[version])))
    assert list(task["drive"]) == ["u", "mode", "v"][:version]
    assert task["observe"] == [*["y", "z"][: version - 1], "y_setpoint"] and task["set"] == {"y_setpoint": 0}


@pytest.mark.parametrize("lines", [[], [*FILL, *ONE_SECOND]], ids=["no task file", "task file"])
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_stored_policy_that_uses_aliases_is_connected_by_its_own_names(build, task_file, lines):
    fmu = build(3, more=ALIASES[3].replace('"7"', '"0"').replace('"8"', '"1"'))
    observation = Layout.of(Box(-np.inf, np.inf, (3,), np.float64), "observation")
    observation = (
        observation.named(["y", "z", "sensor"], "") if lines else observation.named(["y", "sensor", "y_setpoint"], "")
    )
    action = Layout.of(Box(-1, 1, (2,), np.float64), "action").named(["u", "valve"], "")
    journal = [{"data": {"observation": observation.to_json(), "action": action.to_json()}}]
    run = SimpleNamespace(entries=lambda kind: iter(journal))
    task = load_task(task_file(fmu, *lines) if lines else fmu, run=run)
    assert (task.observation, task.action) == (observation, action)
    with task.make() as plant:
        plant.reset(seed=0)
        assert plant.step(np.array([0.25, 1.0]))[0][:2] == pytest.approx(task.facts.step_seconds)  # the later name wins


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_run_that_observed_an_alias_by_default_is_scored_and_goes_on(build, task_file, tmp_path, monkeypatch):
    lines = ["drive.u = [0, 1]", FILL[1], *ONE_SECOND]  # at -1 the FMU fails, and each episode then takes a fork
    task, run = task_file(build(3, more=ALIASES[3].replace('"8"', '"1"')), *lines), tmp_path / "run"
    with monkeypatch.context() as patch:  # as the first release listed the outputs
        patch.setattr(
            "reflectrl.tasks.fmu.description.Model.with_causality",
            lambda model, causality: [x for x in model.variables.values() if x.causality == causality],
        )
        reflectrl.search(task, model="none", method="random", episodes=20, heldout_episodes=2, workers=1, out=run)
    assert reflectrl.evaluate(run, episodes=2, workers=1)["steps"] == 6
    assert reflectrl.resume(run, episodes=60).policy.form.observation.names == ("y", "z", "sensor")


def test_an_alias_has_the_value_of_its_variable(make, build):
    lines = ["drive.mode = []", "reward = '0'", "set.u = { schedule = [[0, 0], [1, 1]] }", "observe = ['u', 'valve']"]
    plant = make(build(more=ALIASES[2]), *ONE_SECOND, *lines)
    plant.reset(seed=0)
    assert plant.step(2)[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("set.valve = 1", "'u' and 'valve' are two names of one variable"),
        ("set.y = 1", "'y' cannot be set.* exact start value"),
        ("set.mode = 3", r"cannot be 3. Give one of -1 \(Off\), 2 \(Heat\), 9 \(Cool\)"),
        ("set.n = 3e9", r"cannot be 3e\+09"),
    ],
)
def test_a_value_that_the_standard_forbids_is_refused(make, build, line, message):
    more = '<ScalarVariable name="n" valueReference="9" causality="parameter"><Integer start="0"/></ScalarVariable>'
    with pytest.raises(InputError, match=message):
        make(build(more=ALIASES[2] + more), *FILL, *ONE_SECOND, line)


def test_every_type_of_fmi_3_is_read_with_its_attributes():
    types = '<ClockType name="C"/><BinaryType name="B" mimeType="a/b"/><Float32Type name="K" unit="K" min="1" max="9"/>'
    more = """<Clock name="clock" valueReference="10" declaredType="C" causality="input"/><!-- a remark -->
        <Binary name="blob" valueReference="11" declaredType="B" causality="input"><Start value="00"/></Binary>
        <Float32 name="hot" valueReference="12" declaredType="K" causality="input" max="5" start="2"/>
        <UInt8 name="gear" valueReference="13" causality="input" min="1" max="6" start="1"/>
        <Int8 name="trim" valueReference="14" causality="input" start="0"/>
        <Boolean name="on" valueReference="15" causality="input" start="true false"><Dimension start="2"/></Boolean>
        <Enumeration name="warm" valueReference="16" declaredType="Mode" causality="input" max="5" start="2"/>
        <Float64 name="sampled" valueReference="17" causality="input" clocks="10" start="0"/>
        <String name="files" valueReference="18" causality="parameter">
            <Dimension start="2"/><Start value="a b"/><Start value="c"/></String>"""
    model = described(3, more=more, types=types)
    drive = {"u": [-1, 1], "mode": [-1, 9], "hot": [1, 5], "gear": [1, 6], "trim": [-128, 127], "warm": [-1, 2]}
    assert tomllib.loads(starter_task_file(model))["drive"] == drive | {"on[1]": [0, 1], "on[2]": [0, 1]}
    assert [model.variables[name].start for name in ("on[1]", "on[2]", "files[1]", "files[2]")] == [1, 0, "a b", "c"]
    assert model.variables["hot"].unit == "K"


@pytest.mark.skipif(os.name != "posix", reason="Windows has no file modes.")
def test_an_archive_is_unpacked_as_its_tool_meant(make, build):
    members = [
        ("resources\\solver", stat.S_IFREG | 0o4755, "program"),
        (".\\resources\\zipped_on_windows", 0, "program"),
        ("resources/table.txt", stat.S_IFREG | 0o444, "1 2"),
        ("resources/latest.txt", stat.S_IFLNK | 0o777, "table.txt"),
    ]
    fmu = build(separator="\\", members=members)
    assert earned(make(fmu, *FILL, *ONE_SECOND)) == 3
    folder = unpacked(read_model(fmu)) / "resources"
    modes = [stat.S_IMODE((folder / name).stat().st_mode) for name in ("solver", "zipped_on_windows", "table.txt")]
    assert modes == [0o700, 0o700, 0o600] and (folder / "latest.txt").read_text() == "1 2"


@pytest.mark.skipif(os.name != "posix", reason="Links need a privilege on Windows.")
@pytest.mark.parametrize("way", ["..\\outside\\file", "resources/../../outside/file", "C:\\file", "link", "through"])
def test_nothing_is_unpacked_outside_the_folder(build, tmp_path, monkeypatch, way):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "outside").mkdir()
    link = ("link", stat.S_IFLNK | 0o777, "../outside")
    members = {"link": [link], "through": [link, ("link/file", 0, "text")]}.get(way, [(way, 0, "text")])
    with pytest.raises(InputError, match=r"outside|Cannot unpack"):
        unpacked(read_model(build(members=members)))
    assert not list((tmp_path / "outside").iterdir())
