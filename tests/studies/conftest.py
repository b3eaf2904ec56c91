import csv
import json
import random
import re

import pytest


def guess(messages):
    """A scripted model: a random vector of the size asked for, fixed by the prompt."""
    prompt = messages[-1]["content"]
    size = int(re.search(r"(\d+) (?:parameters|numbers)", prompt)[1])
    return json.dumps({"params": random.Random(prompt).choices([1, 2, 3], k=size), "reason": "a guess"})


@pytest.fixture
def guesser():
    return guess


@pytest.fixture
def study_file(tmp_path):
    def write(text):
        path = tmp_path / "trial.toml"
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def results(out):
    def read():
        with (out / "results.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return read
