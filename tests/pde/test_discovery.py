import io
import json
import subprocess
import sys

import pytest
from mock_server import MockServer
from pde import toy
from PIL import Image

from reflectrl import RunError
from reflectrl.models.chat import estimate_tokens
from reflectrl.pde.sections import sections
from reflectrl.runs.stored import StoredRun


def discover(out, **options):
    return toy.explore(out, method="discovery-only", **options)


def test_what_succeeds_joins_the_pool_and_every_episode_counts(tmp_path):
    model = toy.Supervisor(toy.PROMPT, *toy.WORKING, *toy.FAILING, "one too many")
    result = discover(tmp_path, model=model)
    candidates = json.loads((tmp_path / "pool.json").read_text())["candidates"]
    assert [each["prompt"] for each in candidates if each["successes"]] == toy.WORKING
    assert [each["prompt"] for each in candidates if not each["successes"]] == toy.FAILING
    assert (result.episodes, result.pool_size, result.model_calls) == (20, 2, 6)
    assert result.heldout_before == result.heldout_after == 0
    assert result.heldout_best_prompt > 0.6
    assert "digit [" in model.asked[0] and "failure, 1 steps" in model.asked[0]
    assert "0 of 4 episodes succeeded. It turned the wrong digit." in model.asked[1]


def test_a_round_without_a_new_prompt_ends_the_search(tmp_path):
    result = discover(tmp_path, rounds=4)
    assert (result.prompts_tried, result.model_calls) == (4, 6 + 3)


def test_paraphrases_get_no_feedback(tmp_path):
    model = toy.Supervisor()
    assert toy.explore(tmp_path, method="paraphrase", model=model, rounds=2).pool_size == 2
    assert all('{"prompts"' in text and "succeeded" not in text for text in model.asked)


def test_a_spent_model_budget_ends_discovery_but_not_training(tmp_path):
    result = toy.explore(tmp_path, max_calls=2, rounds=3)
    assert (result.model_calls, result.pool_size, result.episodes) == (2, 2, 100)


def test_a_long_history_is_cut_to_the_context_and_keeps_the_best(tmp_path):
    asked = []

    def model(messages):
        asked.append(messages[-1]["content"])
        proposals = [f"open it {len(asked)} {n}" for n in range(4)]
        return json.dumps({"prompts": ["crack it", *proposals]}) if '{"prompts"' in asked[-1] else "It failed. " * 9

    discover(tmp_path, model=model, rounds=5, context_tokens=1024)
    last = [text for text in asked if '{"prompts"' in text][-1]
    assert estimate_tokens(last) <= 512 and "crack it" in last


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", "ollama"])
@pytest.mark.parametrize("evidence", ["auto", "text"])
def test_a_server_gets_frames_unless_text_is_asked_for(tmp_path, provider, evidence):
    with MockServer([], then=lambda body: toy.Supervisor().reply(str(body["messages"]))) as server:
        result = discover(tmp_path, model=f"{provider}:mock", base_url=server.url, evidence=evidence)
    summarise, propose = (json.dumps(body) for body in server.requests[:2])
    assert summarise.count("iVBORw0KGgo") == (4 if evidence == "auto" else 0)  # how a PNG starts in base64
    assert "iVBORw0KGgo" not in propose and result.pool_size == 2


def test_a_long_episode_is_filmed_thinly_from_first_to_last_frame(tmp_path):
    class Clock(toy.Lock):
        rendered = 0

        def step(self, action):
            self.turns += 0.005
            return self.observe(), 1.0, False, False, {"is_success": False}

        def render(self):
            Clock.rendered += 1
            return super().render()

    sheets = []

    def model(messages, images):
        sheets.extend(images)
        return "It waited."

    task = toy.make(env=Clock, policy=lambda observation, prompt: 1)
    result = discover(tmp_path, task=task, model=model, rollouts=1, heldout_episodes=1)
    sheet = Image.open(io.BytesIO(sheets[0]))
    shades = [sheet.getpixel((256 * (n % 4) + 128, 128 * (n // 4) + 64))[0] for n in range(8)]
    assert shades == pytest.approx([250 * n / 7 for n in range(8)], abs=10)
    assert Clock.rendered < 150 and result.steps == 1000
    assert result.heldout_before == 0, "is_success outranks a positive reward"


@pytest.mark.slow
def test_the_lerobot_example(tmp_path):
    model = toy.Supervisor("reach the button", "press it")
    result = discover(tmp_path, task=f"{toy.EXAMPLES}/explore_lerobot.py:make", model=model)
    assert (result.heldout_before, result.pool_size, result.best_prompt) == (0, 1, "reach the button")


@pytest.mark.slow
def test_discovery_needs_no_torch(tmp_path):
    program = """
import sys, gymnasium, reflectrl
policy = lambda observation, prompt: 2 * int(observation[1] > 0) if "rock" in prompt else 2
env = gymnasium.wrappers.TransformReward(gymnasium.make("MountainCar-v0"), lambda _: env.unwrapped.state[0] >= 0.5)
result = reflectrl.explore(
    reflectrl.PromptTask(env, policy, "drive up"), model=lambda messages: '{"prompts": ["rock to and fro"]}',
    method="discovery-only", rounds=1, rollouts=2, heldout_episodes=2,
)
assert (result.heldout_before, result.heldout_best_prompt, "torch" in sys.modules) == (0, 1, False)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_an_empty_pool_is_said_plainly(tmp_path, caplog):
    result = toy.explore(tmp_path, model=toy.Supervisor(*toy.FAILING))
    assert (result.pool_size, result.best_prompt) == (0, None)
    assert "The pool is empty" in caplog.text and "plain PPO" in caplog.text
    assert "The pool is empty" in str(sections(StoredRun(tmp_path)))


@pytest.mark.slow
def test_the_report_shows_a_reply_as_text(cli, tmp_path):
    toy.explore(tmp_path / "run", model=toy.Supervisor("<script>crack()</script>"))
    assert cli("report", "run").status == 0
    page = (tmp_path / "run" / "report.html").read_text()
    assert "&lt;script&gt;crack()" in page and "<script>crack()" not in page
    assert all(part in page for part in ("data:image/png", "It turned the wrong digit.", "Alpha"))


def dense(report):
    class Dense(toy.Lock):
        def step(self, action):
            self.turns += 1
            ended = self.turns == 3
            return self.observe(), 0.1, ended, False, report(self.digit[0] == 0) if ended else {}

    return toy.make(env=Dense)


@pytest.mark.parametrize(
    "report",
    [
        lambda won: {"is_success": won},
        lambda won: {"success": float(won)},
        lambda won: {"is_success": 1} if won else {},
    ],
)
def test_a_verdict_at_the_last_step_outranks_a_dense_reward(tmp_path, report):
    assert 0.1 < discover(tmp_path, task=dense(report), rollouts=12).heldout_before < 0.6


def test_a_dense_reward_without_a_verdict_is_refused_before_any_call(tmp_path):
    model = toy.Supervisor()
    with pytest.raises(RunError, match="is_success"):
        discover(tmp_path, task=dense(lambda won: {}), model=model)
    assert not model.asked


@pytest.mark.parametrize("sees", [False, True])
@pytest.mark.parametrize("answer", ["Let me think. " * 99 + "It is forty-two.", {"say": "forty-two"}, 4242], ids=type)
def test_the_supervisor_reads_a_text_policys_answers(tmp_path, answer, sees):
    class Quiz(toy.Lock):
        def observe(self):
            return "Six times seven?"

        def step(self, action):
            return "Wrong.", 0.0, True, False, {}

    supervisor = toy.Supervisor()
    model = (lambda messages, images: supervisor(messages)) if sees else supervisor
    discover(tmp_path, task=toy.make(env=Quiz, policy=lambda observation, prompt: answer), model=model)
    assert all(words in supervisor.asked[0] for words in ("Six times seven?", str(answer)[-10:], "Wrong."))
    assert not any(word in "".join(supervisor.asked) for word in ("robot", "spatial", "objects"))


@pytest.mark.parametrize("form", ["{}", "Here they are:\n```json\n{}\n```"])
def test_a_bare_list_of_proposals_is_read(tmp_path, form):
    result = discover(tmp_path, model=lambda messages: form.format(json.dumps(toy.WORKING)))
    assert (result.pool_size, result.model_calls) == (2, 4)


@pytest.mark.parametrize(
    ("options", "notes"),
    [
        ({"max_calls": 1}, ["0 of 1 rounds: it reached a limit (max_calls)", "no prompt was proposed"]),
        ({"model": lambda messages: "No [idea]."}, ["the model gave no new prompt", "no prompt was proposed"]),
        ({"model": toy.Supervisor("crack it"), "rollouts": 40, "threshold": 0.99}, ["above --threshold"]),
    ],
)
def test_an_early_end_and_an_empty_pool_name_their_cause(tmp_path, caplog, options, notes):
    assert discover(tmp_path, episodes=200, **options).pool_size == 0
    assert all(note in caplog.text for note in notes) and "more --rounds" not in caplog.text
