from reflectrl.studies.study import study

STUDY = """
tasks = ["tank.toml"]
methods = [{ method = "auto", start = "slow.py", robust = ["mean", "worst"] }, "ppo"]
model = "none"
episodes = 80
heldout_episodes = 4
workers = 1
limit = ["level <= 9", "level >= 8"]
scenario = { tight = {}, leaky = { leak = 0.2 } }
"""


def test_limits_scenarios_and_programs_belong_to_the_task(plant, study_file, out, results, monkeypatch):
    monkeypatch.chdir(plant.parent)
    assert study(study_file(STUDY), out=out).finished == 2
    for row in results():
        assert float(row["heldout_violation_rate"]) == 1
        assert float(row["heldout_worst"]) == min(float(row[f"heldout_return:{name}"]) for name in ("tight", "leaky"))
    assert "broke a limit" in (out / "tables.md").read_text(encoding="utf-8")
    assert "ppo is left out on tank.toml: it needs a task without `limit`" in (out / "report.html").read_text("utf-8")
