"""A controller as an FMU, in a loop with an FMU plant."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import reflectrl
from reflectrl.policies.controller_file import load_controller
from reflectrl.policies.program import program_policy
from reflectrl.policies.storage import save_policy
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.spaces import Layout

fmpy = pytest.importorskip("fmpy")
pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

PI = """KP = 2.0
KI = 0.1

def act(obs, memory):
    outlet, setpoint = obs
    memory["total"] = min(max(memory.get("total", 0.0) + KI * (setpoint - outlet), 0), 30)
    return KP * (setpoint - outlet) + memory["total"]
"""


def problems_of(path):
    from fmpy.validation import validate_fmu

    return validate_fmu(str(path))


def started(path, folder):
    """An instance, and its variables' references by name."""
    description = fmpy.read_model_description(path)
    instance = fmpy.instantiate_fmu(fmpy.extract(path, Path(folder).resolve()), description, "CoSimulation")
    instance.setupExperiment(startTime=0.0)
    instance.enterInitializationMode()
    instance.exitInitializationMode()
    return instance, {variable.name: variable.valueReference for variable in description.modelVariables}


def test_it_is_valid_and_holds_the_plant_at_its_set_point(tank, monkeypatch):
    monkeypatch.chdir(tank.parent)
    Path("pi.py").write_text(PI)
    path, task = reflectrl.export("pi.py", out="pi.fmu", task="tank.toml", episodes=2), load_task("tank.toml")
    assert problems_of(path) == []
    assert float(fmpy.read_model_description(path).defaultExperiment.stepSize) == 5
    twin = load_controller("pi.py", task.observation, task.action)
    (controller, ours), (plant, theirs) = started(path, "controller"), started(tank, "plant")
    for step in range(300):
        [outlet] = plant.getReal([theirs["outlet"]])
        controller.setReal([ours["outlet"], ours["setpoint"]], [outlet, 45.0])
        coming = controller.getReal([ours["heater"]])
        controller.doStep(5.0 * step, 5.0)
        heater = controller.getReal([ours["heater"]])
        assert coming == heater == pytest.approx(twin.act([outlet, 45.0]))
        plant.setReal([theirs["heater"]], heater)
        plant.doStep(5.0 * step, 5.0)
    assert outlet == pytest.approx(45, abs=0.1)
    controller.reset()
    assert controller.getReal([ours["heater"]]) == [0]
    controller.freeInstance()


def test_any_names_give_a_valid_fmu_whose_sources_build_strictly(tmp_path):
    observation = Layout.of(spaces.Box(1, 9, (2,)), "observation").named(['"/><x a="&\n', "u"], "")
    action = Layout.of(spaces.Box(-np.inf, np.inf), "action").named(["u"], "")
    save_policy(program_policy(PI, observation, action), tmp_path)
    path = reflectrl.export(tmp_path, out=tmp_path / "my controller.fmu", precision="float", prefix="pi")
    assert problems_of(path) == []
    assert fmpy.simulate_fmu(str(path), stop_time=2, output_interval=1, start_values={"u": 2})["u_output"][0] > 2
    sources = sorted(Path(fmpy.extract(path, tmp_path / "unpacked"), "sources").glob("*.c"))
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-fsyntax-only", "-DFMI2_FUNCTION_PREFIX=pi_"]
    subprocess.run(["gcc", *flags, *sources], check=True)
