from itertools import count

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
