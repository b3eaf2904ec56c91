"""A controller as an FMU, in a loop with an FMU plant."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import reflectrl
from reflectrl.exporting.fmu import binary_path
from reflectrl.policies.program import program_policy
from reflectrl.policies.storage import load_controller, save_policy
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


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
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
    controller.setReal([ours[name] for name in ("outlet", "setpoint", "KP", "present_heater")], [44.0, 45.0, 3.0, 13.1])
    controller.setInteger([ours["transfer_steps"]], [2])
    given = []
    for step, outlet in enumerate([44.0, 44.0, 44.0, np.nan]):
        controller.setReal([ours["outlet"]], [outlet])
        controller.doStep(5.0 * step, 5.0)
        given += controller.getReal([ours["heater"]]) + controller.getInteger([ours["status"]])
    assert given == pytest.approx([13.1, 0, 8.2, 0, 3.3, 0, 3.3, 2])
    controller.freeInstance()


@pytest.mark.slow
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


def counter_fmu(folder, prefix="policy"):
    """It adds up its input every 0.1 s."""
    source = 'def act(obs, memory):\n    memory["sum"] = memory.get("sum", 0.0) + obs[0]\n    return memory["sum"]\n'
    seen, taken = (
        Layout.of(spaces.Box(-np.inf, np.inf), role).named([name], "").measured([unit], 0.1)
        for role, name, unit in (("observation", "y", "K"), ("action", "u", "W"))
    )
    save_policy(program_policy(source, seen, taken), folder)
    return reflectrl.export(folder / "policy.json", out=folder / f"{prefix}.fmu", prefix=prefix, episodes=0)


def test_it_keeps_its_own_period_at_any_step_of_the_master(tmp_path):
    path, random = counter_fmu(tmp_path), np.random.default_rng(0)
    description = fmpy.read_model_description(path)
    assert description.coSimulation.canHandleVariableCommunicationStepSize and problems_of(path) == []
    assert [variable.unit for variable in description.modelVariables[:2]] == ["K", "W"]
    controller, references = started(path, tmp_path / "unpacked")
    y, u = [references["y"]], [references["u"]]
    for milliseconds in ([100] * 300, [1] * 500, [700] * 20, [30] * 50, [250] * 20, random.integers(1, 400, 300)):
        controller.reset()
        now, total = 0, 0.0
        for step in milliseconds:
            controller.setReal(y, [reading := float(random.integers(1, 9))])
            assert controller.getReal(u) == [total + reading * (now % 100 == 0)]  # held between the instants
            controller.doStep(now / 1000, (now + step) / 1000 - now / 1000)
            total += reading * sum(instant % 100 == 0 for instant in range(now, now + step))
            now += int(step)
            assert controller.getReal(u) == [total]
    controller.freeInstance()


@pytest.mark.slow
def test_two_fmus_link_into_one_program(tmp_path):
    for prefix in "ab":
        fmpy.extract(counter_fmu(tmp_path, prefix), tmp_path / prefix)
    (tmp_path / "main.c").write_text(
        "char *a_fmi2GetVersion(void), *b_fmi2GetVersion(void);\n"
        "int main(void) { return *a_fmi2GetVersion() != *b_fmi2GetVersion(); }\n"
    )
    subprocess.run(["gcc", "main.c", *tmp_path.glob("?/sources/*.c"), "-lm"], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_a_cross_compiler_builds_the_binary_and_this_machines_checks_the_c(tmp_path, monkeypatch, caplog):
    (tmp_path / "dll").write_bytes(b"MZ".ljust(0x3C, b"\0") + b"\x40\0\0\0PE\0\0\x4c\x01")
    compiler = tmp_path / "mingw"
    compiler.write_text(f'#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\ncp "{tmp_path}/dll" "$2"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    with caplog.at_level("INFO", "reflectrl"), zipfile.ZipFile(counter_fmu(tmp_path)) as archive:
        assert [name for name in archive.namelist() if "binaries" in name] == ["binaries/win32/policy.dll"]
    assert "it matches Python" in caplog.text


def test_a_binary_is_filed_by_its_own_header():
    def elf(bits, machine):
        return (b"\x7fELF" + bytes([bits // 32])).ljust(18, b"\0") + bytes([machine, 0])

    assert binary_path(elf(32, 3), "p", runs_here=False) == "binaries/linux32/p.so"
    assert binary_path(elf(64, 183), "p", runs_here=True) == "binaries/linux64/p.so"
    assert binary_path(b"\xcf\xfa\xed\xfe", "p", runs_here=False) == "binaries/darwin64/p.dylib"
    with pytest.raises(reflectrl.RunError, match="no folder"):
        binary_path(elf(64, 183), "p", runs_here=False)  # for ARM, built on another processor
