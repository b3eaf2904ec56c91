import json
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from pde import toy

import reflectrl


class OldStyle(toy.Lock):
    def reset(self):
        return self.observe()


class FourValues(toy.Lock):
    def step(self, action):
        return super().step(action)[:4]


class Blind(toy.Lock):
    render_mode = None


class BadCamera(toy.Lock):
    def render(self):
        return np.zeros((3, 8, 8))


class Logits(toy.Picker):
    def forward(self, observations, prompts):
        return torch.zeros(len(prompts), 3)


class NoDisplay(toy.Lock):
    def render(self):
        raise OSError("no display")


class OneArgument(toy.Picker):
    def forward(self, batch):
        return batch


class Critic(toy.Picker):
    def __init__(self, values):
        super().__init__()
        self.values = values

    def forward(self, observations, prompts):
        distribution, values = super().forward(observations, prompts)
        return distribution, self.values(values)


class Robot:
    def __init__(self):
        self.connection = threading.Lock()

    def act(self, observation, prompt):
        return 1


DISCOVER = {"method": "discovery-only"}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return json.loads((toy.explore(tmp_path_factory.mktemp("found"), **DISCOVER).folder / "pool.json").read_text())


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("dmeo", {}, "Unknown task 'dmeo'"),
        (lambda: {}, {}, "returned a dict"),
        (lambda: 1 / 0, {}, "ZeroDivisionError"),
        (lambda: toy.make(prompt=" "), {}, "prompt must be text"),
        (lambda: toy.make(env="Lock-v0"), {}, "gymnasium.make"),
        (toy.make(env=OldStyle), {}, r"reset\(seed=...\)"),
        (toy.make(env=FourValues), {}, "returns 4 values"),
        (toy.make(env=lambda only=toy.Lock(): only), {}, "--envs 1"),  # noqa: B008
        (toy.make(env=BadCamera), {}, "Return uint8"),
        (toy.make(env=Blind), {"evidence": "frames"}, "gives no frames"),
        (toy.make(), {"evidence": "frames"}, "cannot see"),
        (toy.make(caption=lambda env: env.missing), {}, "AttributeError"),
        (toy.make(policy=lambda observation, prompt: 1), {}, "--method discovery-only"),
        (toy.make(policy=Logits()), {}, "must return a distribution"),
        (toy.make(policy=toy.Picker().requires_grad_(False)), {}, "no gradient"),
        (toy.make(env=NoDisplay), {"evidence": "text"}, "no display.*without a render_mode"),
        (toy.make(env=lambda: None), {}, "gave a NoneType"),
        (toy.make(env=lambda: gym.make_vec("CartPole-v1")), {}, "single environment"),
        (lambda: toy.make(caption="a lock"), {}, "caption must be a function"),
        (lambda: toy.make(max_steps=None), {}, "max_steps must be a number"),
        (toy.make(policy=Robot()), {}, "--method discovery-only"),
        (toy.make(policy=OneArgument()), DISCOVER, r"Give it `act\(observation, prompt\)`"),
        (toy.make(policy=lambda observation: 1), DISCOVER, "too many positional"),
        (toy.make(policy=lambda observation, prompt: None), DISCOVER, "action is None"),
        (toy.make(policy=lambda observation, prompt: np.array([0, np.nan])), DISCOVER, "action is .*nan"),
        (toy.make(policy=Critic(lambda values: values.repeat(2))), {}, "one value per observation"),
        (toy.make(policy=Critic(lambda values: values / 0)), {}, "not finite"),
        (toy.make(policy=Critic(lambda values: values.exp().add_(1))), {}, "inplace operation"),
        (toy.make(), {"episodes": 20}, "Raise --episodes"),
        (toy.make(), {"model": "none"}, "needs a model"),
        (toy.make(), {"model": "olama:x"}, "Did you mean 'ollama'"),
        (toy.make(), {"pool": "missing.json"}, "Cannot read"),
        (toy.make(), {"pool": "pool.json", "method": "ppo"}, "takes no saved pool"),
    ],
)
def test_bad_input_is_named_before_anything_is_spent(tmp_path, task, options, message):
    model = toy.Supervisor()
    with pytest.raises(reflectrl.InputError, match=message):
        toy.explore(tmp_path / "run", task, **{"model": model} | options)
    assert not model.asked and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": "0123"}, "other weights"),
        ({"original_prompt": "shut it"}, "was found for 'shut it'"),
        ({"episodes": 100}, "count too"),
        ({"candidates": ["crack it"]}, "candidates.0"),
        ({"candidates": [{"prompt": "crack it"}]}, "successes: Field required.*Write each candidate as"),
        ({"candidates": [{"prompt": "crack it", "successes": 30, "episodes": 3}]}, "more successes than episodes"),
        ({"candidates": [{"prompt": "crack it", "successes": 1, "episodes": 1}] * 2}, "'crack it' twice"),
        ({"candidates": [{"prompt": toy.PROMPT, "successes": 1, "episodes": 1}]}, "'open the lock' twice"),
        ({"format": 99}, "newer release"),
    ],
)
def test_a_pool_that_does_not_fit_is_refused(tmp_path, pool, change, message):
    path = tmp_path / "pool.json"
    path.write_text(json.dumps(pool | change, indent=1), "utf-8-sig", newline="\r\n")
    with pytest.raises(reflectrl.InputError, match=message):
        toy.explore(tmp_path / "run", pool=path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda seen, reward: (seen, np.nan), "reward is nan at step 2"),
        (lambda seen, reward: (seen | {"digit": np.array([np.nan])}, reward), r"observation\['digit'\] holds NaN"),
        (lambda seen, reward: seen["missing"], "KeyError"),
    ],
)
def test_a_fault_in_mid_run_is_named_and_the_run_resumes(tmp_path, fault, message):
    class Faulty(toy.Lock):
        def step(self, action):
            seen, reward, *rest = super().step(action)
            return *(fault(seen, reward) if self.turns == 3 else (seen, reward)), *rest

    with pytest.raises(reflectrl.RunError, match=message):
        toy.explore(tmp_path, toy.make(env=Faulty))
    assert reflectrl.resume(tmp_path, task=toy.make, model=toy.Supervisor()).episodes == 100


@pytest.mark.parametrize("name", ["summarise", "propose", "propose_one"])
def test_a_mistyped_name_in_a_template_costs_nothing(tmp_path, name):
    model, template = toy.Supervisor(), tmp_path / f"{name}.jinja"
    template.write_text("{{ gaol }}")
    with pytest.raises(reflectrl.InputError, match="'gaol' is undefined"):
        toy.explore(tmp_path / "run", model=model, prompts=tmp_path)
    assert not model.asked
    template.write_text('{{ goal }} {"prompts": []}')
    assert toy.explore(tmp_path / "run", model=model, prompts=tmp_path).pool_size == 2


def test_a_pool_written_by_hand_trains_and_a_slip_in_it_is_located(tmp_path):
    path = tmp_path / "mine.json"
    text = """{"task": "lock", "original_prompt": "open the lock", "weights": null, "candidates": [
        {"prompt": "crack it", "successes": 1, "episodes": 1},
    ]}"""
    path.write_text(text)
    with pytest.raises(reflectrl.InputError, match="trailing comma at line 3"):
        toy.explore(tmp_path / "run", pool=path)
    path.write_text(text.replace("},", "}"))
    assert toy.explore(tmp_path / "run", pool=path).best_prompt == "crack it"
