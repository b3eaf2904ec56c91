import json
import time
from types import SimpleNamespace

import pytest

from reflectrl.base.files import write_json
from reflectrl.models import endpoint
from reflectrl.models.adviser import open_adviser
from reflectrl.models.settings import ModelSettings
from reflectrl.runs.run import Run


class Runs:
    """Opens advisers on run folders. Opening a folder a second time resumes it."""

    def __init__(self, root):
        self.root, self.opened = root, []

    def run(self, name="run", callback=None):
        folder = self.root / name
        folder.mkdir(exist_ok=True)
        write_json(folder / "run.json", {"job": "search", "settings": {}})
        self.opened.append(Run(folder, callback))
        return self.opened[-1]

    def adviser(self, model, name="run", callback=None, vision=False, **settings):
        return open_adviser(ModelSettings.parse(model=model, **settings), self.run(name, callback), vision)

    def journal(self, name="run"):
        return (self.root / name / "journal.jsonl").read_text()

    def calls(self, name="run"):
        return [entry["data"] for entry in map(json.loads, self.journal(name).splitlines()) if entry["kind"] == "call"]


@pytest.fixture
def runs(tmp_path):
    runs = Runs(tmp_path)
    yield runs
    for run in runs.opened:
        run.journal.close()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses between the tries of a request, which take no time."""
    taken = []
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=taken.append, time=time.time))
    return taken
