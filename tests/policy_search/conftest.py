from itertools import count
from types import SimpleNamespace

import pytest

import reflectrl


@pytest.fixture
def search(tmp_path):
    """`reflectrl.search` into a new folder, by default without a model."""
    numbers = count()

    def run(task, **options):
        defaults = {"model": "none", "workers": 1, "out": tmp_path / f"run{next(numbers)}"}
        return reflectrl.search(task, **defaults | options)

    return run


@pytest.fixture
def simulator_in_this_process(monkeypatch):
    """Load a simulator's file as on Windows, without processes of its own, which take a second each."""
    monkeypatch.setattr("reflectrl.tasks.loading.os", SimpleNamespace(name="nt"))
