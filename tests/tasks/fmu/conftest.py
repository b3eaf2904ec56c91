import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from reflectrl.tasks.loading import load_task

EXAMPLE = Path(__file__).parents[3] / "examples/fmu"


@pytest.fixture(scope="session")
def built_tank(tmp_path_factory):
    pytest.importorskip("fmpy")
    pytest.importorskip("pythonfmu")
    folder = tmp_path_factory.mktemp("fmu")
    command = [sys.executable, "-m", "pythonfmu", "build", "--file", EXAMPLE / "heated_tank.py"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "HeatedTank.fmu"


@pytest.fixture
def tank(built_tank, tmp_path):
    """The example's FMU, which pythonfmu built, beside the example's task file."""
    shutil.copy(EXAMPLE / "tank.toml", tmp_path)
    return Path(shutil.copy(built_tank, tmp_path))


@pytest.fixture
def reference():
    """Finds one of the Modelica Association's Reference FMUs."""
    pytest.importorskip("fmpy")

    def find(name, version):
        path = Path(sys.prefix, f"reference-fmus/fmi{version}/{name}.fmu")
        if not path.exists():
            pytest.skip("The Reference FMUs are not installed. `make test` fetches them.")
        return path

    return find


@pytest.fixture
def task_file(tmp_path):
    def write(fmu, *lines):
        (tmp_path / "task.toml").write_text("\n".join([f"env = '{fmu}'", *lines]), encoding="utf-8")
        return tmp_path / "task.toml"

    return write


@pytest.fixture
def make(task_file):
    """Makes the environment of a task file in this process."""
    with ExitStack() as stack:

        def make(fmu, *lines, **kwargs):
            with pytest.MonkeyPatch.context() as patch:  # a worker would take a second to start
                patch.setattr("reflectrl.tasks.loading.is_built_in", lambda source: True)
                task = load_task(task_file(fmu, *lines), kwargs=kwargs)
            return stack.enter_context(task.make())

        yield make


@pytest.fixture
def repacked(tank):
    """Makes a copy of the tank in which `change(name, content)` has replaced, or with None removed, each file."""

    def repack(change):
        with zipfile.ZipFile(tank) as old, zipfile.ZipFile(tank.with_name("changed.fmu"), "w") as new:
            for name in old.namelist():
                if (content := change(name, old.read(name))) is not None:
                    new.writestr(name, content)
        return tank.with_name("changed.fmu")

    return repack
