from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def simulator_in_this_process(request, monkeypatch):
    """Load tank.py as on Windows, without a process of its own, which takes a second. Slow tests still start one."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("reflectrl.tasks.loading.os", SimpleNamespace(name="nt"))
