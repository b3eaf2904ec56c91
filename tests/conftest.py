import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass

import pytest
from hypothesis import settings

os.environ.update(
    GOMP_SPINCOUNT="1000", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0", SDL_VIDEODRIVER="dummy"
)
for variable in list(os.environ):
    if variable.startswith(("REFLECTRL_MODEL", "OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "GEMINI_", "OLLAMA_")):
        del os.environ[variable]

gc.set_threshold(50_000)  # with torch and transformers loaded, the default spends a tenth of the time collecting

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

if os.name == "nt":  # these use Unix's signals, programs or libraries; tests/windows stands in for them
    collect_ignore = ["policy_search/test_recovery.py", "tasks/fmu"]
    collect_ignore += [f"rollouts/test_{name}.py" for name in ("failures", "other_python", "own_process", "workers")]
else:
    collect_ignore = ["windows"]


def pytest_collection_modifyitems(items):
    """Run the files with the largest share of slow tests first, so that both processes end at about the same time."""
    marks = defaultdict(list)
    for item in items:
        marks[item.path].append(bool(item.get_closest_marker("slow")))
    items.sort(key=lambda item: -sum(marks[item.path]) / len(marks[item.path]))


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so no collection need look at it


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)


@pytest.fixture(scope="session", autouse=True)
def _receipts_stay_out_of_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the command inside this process, from an empty directory."""
    from reflectrl.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def simulator_in_this_process(monkeypatch):
    """Step a user's simulator without processes of its own, for a test that is about something else."""
    from reflectrl.tasks import loading

    monkeypatch.setattr(
        loading, "make_first_instance", lambda *given: loading.FirstInstance(loading._describe_here(*given[:3]))
    )


@pytest.fixture
def in_process(monkeypatch):
    """A study does its runs in this process, which saves starting a worker."""
    monkeypatch.setattr("reflectrl.studies.dispatch._needs_this_process", lambda run: True)


@pytest.fixture
def without_replays(monkeypatch):
    """A search's page is made without the simulator, so it has no animation and no sensitivity."""
    from reflectrl.runs.blocks import Paragraph

    monkeypatch.setattr("reflectrl.reports.search_page._replays", lambda *_: [Paragraph("No replays.")])


@pytest.fixture
def one_thread():
    """Tiny networks train quicker so."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def spawn(tmp_path):
    """Start the command as a process of its own, which is ended with the test."""
    if os.name == "nt":
        pytest.skip("Windows has no signals to send it.")
    started = []

    def heed_ctrl_c():  # a shell that starts us in the background leaves it ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def start(*arguments, **options):
        command = [sys.executable, "-m", "reflectrl", *map(str, arguments)]
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, preexec_fn=heed_ctrl_c, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """A working directory with tank.toml, and the controllers slow.py and fast.py."""
    import toy_tank

    monkeypatch.chdir(tmp_path)
    shutil.copy(toy_tank.__file__, "tank.py")
    (tmp_path / "tank.toml").write_text(toy_tank.TASK.format(path="tank.py"))
    for name, gain in (("slow", 0.5), ("fast", 0.6)):
        (tmp_path / f"{name}.py").write_text(toy_tank.CONTROLLER.format(gain=gain))
    return tmp_path
