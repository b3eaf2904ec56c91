from pathlib import Path

import pytest
from toy_tasks import guesser

from reflectrl.base.errors import InputError
from reflectrl.base.files import read_toml
from reflectrl.studies.grid import read_grid
from reflectrl.studies.plan import make_plan
from reflectrl.studies.study import study

EXAMPLES = Path(__file__).parents[2] / "examples" / "studies"
SHIPPED_SEARCHES = [path for path in sorted(EXAMPLES.glob("*.toml")) if "job" not in read_toml(path)]
NIM = 'tasks = ["Nim"]\nmodel = "none"\n'


def labels(**table):
    return [(cell.task, cell.label) for cell in read_grid({"tasks": ["Nim"]} | table)[1]]


def test_a_list_multiplies_only_the_methods_that_use_it():
    found = labels(methods=["r2po", "auto", "cma", "ppo"], model=["ollama:a", "none"], tau_c=[0.5])
    assert [label for _, label in found] == ["r2po ollama:a", "auto ollama:a", "auto none", "cma", "ppo"]


def test_a_list_of_budgets_adds_tasks_so_that_comparisons_stay_matched():
    assert labels(methods=["cma"], episodes=[100, 200]) == [("Nim episodes=100", "cma"), ("Nim episodes=200", "cma")]


def test_a_setting_is_an_axis_only_for_the_runs_that_it_affects():
    def columns(job, **table):
        return [label for _, label in labels(job=job, **table)]

    found = columns("train", methods=["r3l", "grpo"], retry=[True, False], reflector=["ollama:a", "ollama:b"])
    assert found == [*(f"r3l retry=true reflector=ollama:{x}" for x in "ab"), "r3l retry=false", "grpo"]
    found = columns("reward", methods=["prof", "otr", "bc"], model=["ollama:a", "none"], hidden=[4, 8])
    assert found == ["prof ollama:a", "prof none", "otr", "bc hidden=4", "bc hidden=8"]
    assert columns("reward", methods=["otr"], action_columns=["u", "v"]) == ["otr"]
    assert columns("explore", methods=["pde", "ppo"], threshold=[0, 0.5]) == [
        "pde threshold=0",
        "pde threshold=0.5",
        "ppo",
    ]
    assert labels(job="train", methods=["grpo"], model=["a", "b"]) == [("Nim a", "grpo"), ("Nim b", "grpo")]


def test_a_budget_of_steps_alone_is_the_only_budget(tmp_path):
    (tmp_path / "nim.toml").write_text('env = "Nim"\nmax_env_steps = 90_000')
    tasks = [{"task": "Nim", "max_env_steps": 90_000, "label": "key"}, str(tmp_path / "nim.toml"), "Nim"]
    runs = make_plan(*read_grid({"tasks": tasks, "methods": ["cma"]})).runs
    assert [(run.settings.episodes, run.episodes) for run in runs] == [(None, 90_000), (None, 90_000), (4000, 4000)]


def test_the_narrowest_setting_wins():
    models = [{"model": "openai:a", "base_url": "http://127.0.0.1:1/v1"}]
    table = {"tasks": [{"task": "Nim", "tau_c": 2}], "methods": ["r2po", {"method": "AUTO", "Tau-C": 3}], "tau_c": 1}
    cells = read_grid(table | {"model": models})[1]
    assert [cell.values["tau_c"] for cell in cells] == [2, 3]
    assert cells[0].values["base_url"] == "http://127.0.0.1:1/v1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NIM + 'methods = ["cma"]\nepisode = 5', "Unknown key 'episode'. Did you mean 'episodes'?"),
        (NIM + 'method = "cma"', "Did you mean 'methods'?"),
        (NIM + 'methods = [{method = "r2po", tau = 1}]', "Did you mean 'tau_c'?"),
        (NIM + 'methods = ["trp"]', "Did you mean 'trpo'?"),
        (NIM + 'methods = ["r3l"]', 'belongs to a study with job = "train"'),
        (NIM + 'methods = ["cma"]\ncopies = 9', 'belongs to a study with job = "reward"'),
        (NIM + 'methods = ["cma"]\njob = "fit"', "'search', 'train', 'reward' or 'explore'"),
        ('job = "train"\ntasks = ["countdwn"]\nmethods = ["grpo"]', "Did you mean 'countdown'?"),
        ('job = "train"\ntasks = ["countdown"]\nmethods = [{method = "grpo", steps = 1}]', "same for every method"),
        ('job = "train"\ntasks = ["countdown"]\nmethods = [{method = "grpo", alpha = 2}]', "no use for 'alpha'"),
        ('job = "reward"\ntasks = ["logs.npz"]\nmethods = ["oracle"]', "There is no file logs.npz"),
        ('job = "explore"\ntasks = ["mine.py:make"]\nmethods = ["ppo"]', "There is no file"),
        ('job = "explore"\ntasks = ["Nim"]\nmethods = ["ppo"]', "Unknown task 'Nim'"),
        ('tasks = ["Nim"]\nmethods = ["r2po"]\nmodel = "replay:{task}-{seed}.json"', "Nim-0.json"),
        (NIM + "methods = [3]", "Write each method"),
        (NIM, "'methods' is missing"),
        (NIM + 'methods = ["cma"]\nseeds = 3', "seeds = [0, 1, 2]"),
        (NIM + 'methods = ["cma"]\nseeds = [1, 1]', "listed twice"),
        (NIM + 'methods = ["cma", "cma"]', "listed twice"),
        (NIM + 'methods = ["cma"]\nepisodes = []', "'episodes' is empty"),
        (NIM + 'methods = [{method = "cma", episodes = 5}]', "the same for every method"),
        (NIM + 'methods = [{method = "ppo", tau_c = 5}]', "no use for 'tau_c'"),
        (NIM + 'methods = ["cma", "r2po"]', "needs a model"),
        (NIM + 'methods = ["sac"]', "needs bounded continuous actions"),
        (NIM + 'methods = ["cma"]\nreference = "cmaa"', "Did you mean 'cma'?"),
        ('tasks = ["Nim", "CartPol"]\nmethods = ["cma"]', "Did you mean 'CartPole'?"),
        ('tasks = ["Nim", "levy"]\nmethods = ["random"]', "a study of its own"),
        ('tasks = ["Nim"]\nmethods = ["r2po"]\nmodel = "ollama:a"\nmax_cost = 1', "needs prompt_price"),
        ('tasks = ["Nim"]\nmethods = ["r2po"]\nmodel = "ollama:a"\nepisodes = 5', "buys no iteration"),
        (
            NIM + f'methods = ["cma"]\nseeds = {list(range(1000))}\nepisodes = {list(range(1, 999))}',
            "over 100,000 runs",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_input_is_refused_before_anything_is_written(cli, study_file, out, text, message):
    outcome = cli("study", study_file(text), "--out", out)
    assert outcome.status == 2
    assert message in outcome.stderr
    assert not out.exists()


def test_a_file_saved_on_windows_is_the_same_study(study_file):
    clean = study(study_file(NIM + 'methods = ["cma"]\nepisodes = 70'), dry_run=True).summary
    saved = study_file('\ufeffTasks = "nim"\r\n\r\nMethods = ["CMA"]\r\nEPISODES = 70\r\n')
    assert study(saved, dry_run=True).summary == clean


def test_somebodys_files_are_not_overwritten(study_file, out):
    out.mkdir()
    (out / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="does not belong to a study"):
        study(study_file(NIM + 'methods = ["cma"]'), out=out)


def test_a_dry_run_says_what_will_be_spent(cli, study_file, out):
    text = 'tasks = ["Nim"]\nmethods = ["r2po", "cma", "sac"]\nseeds = [0, 1]\nepisodes = 220\nmodel = "ollama:a"'
    outcome = cli("study", study_file(text), "--out", out, "--dry-run", "--json")
    estimate = {"estimated_tokens": [pytest.approx(30_000, rel=0.5), pytest.approx(230_000, rel=0.1)]}
    planned = {"planned_episodes": 880, "planned_calls": 20, "estimated_cost": None, **estimate}
    assert outcome.json == {"study": "trial", "runs": 4, **planned}
    assert "880 episodes" in outcome.stderr
    assert "sac is left out on Nim" in outcome.stderr
    assert not out.exists()


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("pde*.toml")), ids=lambda path: path.stem)
def test_a_shipped_study_of_pde_has_the_papers_discovery(path):
    runs = make_plan(*read_grid(read_toml(path))).runs
    assert {run.settings.most_discovery_episodes for run in runs if run.calls} == {510}


@pytest.mark.slow
@pytest.mark.parametrize("path", SHIPPED_SEARCHES, ids=lambda path: path.stem)
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_shipped_study_buys_its_papers_calls(path, caplog):
    plan = make_plan(*read_grid(read_toml(path) | {"seeds": [0]}))
    calls = {one.calls for one in plan.runs if one.listing.job != "salience"} - {0}
    published = (
        {100} if "functions" in path.stem else {"r2po": {200}, "props": {400}}.get(path.stem.split("-")[0], set())
    )
    assert calls == published
    assert not caplog.records


@pytest.mark.slow
def test_a_changed_prompt_task_simulator_or_start_makes_another_cell(plant):
    Path("prompts").mkdir()
    files = {"prompts/search.jinja": "Give {{ size }} numbers.", "gains.py": "K = 1\n", "table.csv": "1\n"}
    files["mine.py"] = "import gains\ndef act(obs, memory):\n    return gains.K\n"
    files["tank.py"] = Path("tank.py").read_text() + "open('table.csv').read()\n"
    for name, text in files.items():
        Path(name).write_text(text)

    def folders():
        table = {"tasks": ["tank.toml"], "methods": ["auto"], "model": guesser, "prompts": "prompts", "seeds": [0, 1]}
        return {each.listing.folder for each in make_plan(*read_grid(table | {"start": "mine.py"})).runs}

    seen = folders()
    assert folders() == seen
    for name in ("prompts/search.jinja", "gains.py", "table.csv", "tank.py", "tank.toml"):
        Path(name).write_text(Path(name).read_text() + "\noptimum = 0\n")
        now = folders()
        assert not seen & now, name
        seen |= now
