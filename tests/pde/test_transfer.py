import pytest
import torch
from pde import toy
from safetensors.torch import load_file, load_model

import reflectrl
from reflectrl.pde.sections import sections
from reflectrl.runs.stored import StoredRun


def weights(folder):
    return (folder / "policy.safetensors").read_bytes()


def updates(folder):
    return [update for stretch in toy.entries(folder, "transfer") for update in stretch["updates"]]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return toy.explore(tmp_path_factory.mktemp("whole"))


@pytest.mark.slow
def test_pde_rescues_a_policy_that_ppo_and_an_unmixed_loss_do_not(tmp_path):
    options = {"episodes": 700, "heldout_episodes": 50, "eval_every": 10, "entropy_bonus": 0}
    task = toy.make()
    pde = toy.explore(tmp_path / "pde", task, **options)
    ppo = toy.explore(tmp_path / "ppo", task, method="ppo", **options)
    unmixed = toy.explore(tmp_path / "unmixed", task, pool=pde.folder, original_weight=0, **options)
    assert pde.heldout_before == ppo.heldout_before == 0
    assert pde.heldout_after >= 0.8 > 0.2 > max(ppo.heldout_after, unmixed.heldout_after)
    assert pde.episodes == ppo.episodes == unmixed.episodes == 700
    assert (updates(pde.folder)[0]["episodes"], updates(ppo.folder)[0]["episodes"]) == (40, 20)
    assert (updates(pde.folder)[0]["alpha"], updates(pde.folder)[-1]["alpha"]) == (0.05, 1)
    assert task.policy.trust[1] == -3, "the caller's own policy is left alone"
    load_model(task.policy, pde.folder / "policy.safetensors")
    assert task.policy.trust[1] > 2


@pytest.mark.slow
def test_a_continuous_policy_without_a_critic_learns(cli, tmp_path):
    task = f"{toy.EXAMPLES}/explore_reach.py:make"
    toy.explore(tmp_path / "found", task, method="discovery-only", model=toy.Supervisor("reach the red button"))
    flags = ["--episodes", 400, "--batch-episodes", 20, "--learning-rate", 0.02, "--heldout-episodes", 40]
    summary = cli("explore", task, "--pool", "found", *flags, "--json").json
    assert summary["heldout_before"] == 0 and summary["heldout_after"] >= 0.8
    assert summary["heldout_ci"][0] < summary["heldout_after"] and summary["model_calls"] == 0


def test_one_seed_gives_one_result_together_or_apart(tmp_path, whole):
    found = toy.explore(tmp_path / "found", method="discovery-only")
    apart = toy.explore(tmp_path / "apart", pool=found.folder / "pool.json")
    replayed = toy.explore(tmp_path / "replayed", model=f"replay:{whole.folder}")
    other = toy.explore(tmp_path / "other", seed=1)
    assert weights(whole.folder) == weights(apart.folder) == weights(replayed.folder) != weights(other.folder)


@pytest.mark.parametrize(
    ("options", "trained_on"),
    [
        ({"method": "best-prompt", "model": toy.Supervisor("open it", "crack it")}, ["crack it"]),
        ({"fallback": True, "model": toy.Supervisor(*toy.FAILING)}, toy.FAILING),
        ({"model": toy.Supervisor(*toy.FAILING)}, []),
    ],
)
def test_training_plays_the_chosen_prompts_only(tmp_path, options, trained_on):
    trained = set()

    class Watched(toy.Picker):
        def forward(self, observations, prompts):
            trained.update(prompts * torch.is_grad_enabled())
            return super().forward(observations, prompts)

    toy.explore(tmp_path, toy.make(policy=Watched()), **options)
    assert trained == {toy.PROMPT, *trained_on}


def interrupt_at(kind, count):
    seen = []

    def callback(event):
        seen.append(event.data.get("stage", event.kind))
        if seen.count(kind) == count:
            raise KeyboardInterrupt

    return callback


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop",
    [("explore_task", 1), ("prompt_rollouts", 2), ("call", 4), ("training", 3), ("transfer", 2), ("transfer", 4)],
)
def test_an_interrupted_run_ends_with_the_same_weights(tmp_path, whole, stop):
    model, folder = toy.Supervisor(), tmp_path / "cut"
    with pytest.raises(KeyboardInterrupt):
        toy.explore(folder, model=model, callback=interrupt_at(*stop))
    assert sections(StoredRun(folder))
    assert reflectrl.resume(folder, task=toy.make, model=model).summary == whole.summary
    assert weights(folder) == weights(whole.folder)
    assert len(model.asked) == whole.model_calls
    assert len(list((folder / "checkpoints").iterdir())) == 1


def test_resuming_with_other_weights_is_refused(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        toy.explore(tmp_path, method="ppo", callback=interrupt_at("transfer", 1))
    task = toy.make()
    task.policy.trust.data += 1
    with pytest.raises(reflectrl.InputError, match="changed since it started"):
        reflectrl.resume(tmp_path, task=task)


def test_the_time_budget_stops_training(tmp_path):
    result = toy.explore(tmp_path, method="ppo", max_seconds=1e-9)
    assert (result.stop_reason, result.episodes) == ("max_seconds", 0)


def test_a_run_resumes_after_its_pool_has_gone_and_with_freshly_made_weights(tmp_path):
    def make():
        task = toy.make()
        torch.nn.init.normal_(task.policy.value)
        return task

    pool = toy.explore(tmp_path / "found", make, method="discovery-only").folder / "pool.json"
    with pytest.raises(KeyboardInterrupt):
        toy.explore(tmp_path / "run", make, pool=pool, callback=interrupt_at("transfer", 1))
    pool.unlink()
    assert reflectrl.resume(tmp_path / "run", task=make).pool_size == 2


def test_tied_weights_views_and_extra_state_are_saved(tmp_path):
    class Odd(toy.Picker):
        def __init__(self):
            super().__init__()
            self.tied = self.trust
            self.register_buffer("part", torch.arange(10.0)[2:5])
            self.register_buffer("column", torch.ones(3, 4)[:1, 1])

        def get_extra_state(self):
            return {"version": 1}

    stored = load_file(toy.explore(tmp_path, toy.make(policy=Odd())).folder / "policy.safetensors")
    assert stored["part"].tolist() == [2, 3, 4] and stored["tied"].tolist() == stored["trust"].tolist() != [4, -3]


def test_a_failure_to_close_does_not_cost_the_result(tmp_path, caplog):
    class Stuck(toy.Lock):
        def close(self):
            raise RuntimeError("no display")

    assert toy.explore(tmp_path, toy.make(env=Stuck), method="ppo").episodes == 100
    assert "no display" in caplog.text


def test_a_policy_that_a_file_keeps_starts_each_run_untrained(tmp_path):
    (tmp_path / "kept.py").write_text("from pde import toy\nTASK = toy.make()\nmake = lambda: TASK\n")
    first, second = (toy.explore(tmp_path / name, f"{tmp_path}/kept.py:make") for name in "ab")
    assert weights(first.folder) == weights(second.folder)


def test_equal_returns_move_no_weight(tmp_path):
    class Flat(toy.Lock):
        def step(self, action):
            return self.observe(), -0.35, True, False, {}

    class NoCritic(toy.Picker):
        def forward(self, observations, prompts):
            return super().forward(observations, prompts)[0]

    options = {"method": "ppo", "entropy_bonus": 0, "batch_episodes": 7, "episodes": 7}
    toy.explore(tmp_path, toy.make(env=Flat, policy=NoCritic()), **options)
    assert load_file(tmp_path / "policy.safetensors")["trust"].tolist() == [4, -3]
