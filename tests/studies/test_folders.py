"""A study reuses a run only while all that the run read is the same."""

from pathlib import Path

from toy_tasks import guesser

from reflectrl.studies.grid import read_grid
from reflectrl.studies.plan import make_plan


def test_a_changed_prompt_task_simulator_or_start_makes_another_cell(plant):
    Path("prompts").mkdir()
    files = {"prompts/search.jinja": "Give {{ size }} numbers.", "gains.py": "K = 1\n", "table.csv": "1\n"}
    files["mine.py"] = "import gains\ndef act(obs, memory):\n    return gains.K\n"
    files["tank.py"] = Path("tank.py").read_text() + "open('table.csv').read()\n"
    for name, text in files.items():
        Path(name).write_text(text)

    def folders():
        table = {"tasks": ["tank.toml"], "methods": ["auto"], "model": guesser, "prompts": "prompts", "seeds": [0, 1]}
        return {each.listing.folder for each in make_plan(*read_grid(table | {"start": "mine.py"})).assignments}

    seen = folders()
    assert folders() == seen
    for name in ("prompts/search.jinja", "gains.py", "table.csv", "tank.py", "tank.toml"):
        Path(name).write_text(Path(name).read_text() + "\noptimum = 0\n")
        now = folders()
        assert not seen & now, name
        seen |= now
