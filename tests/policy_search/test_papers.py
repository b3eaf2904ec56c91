import numpy as np
import pytest
from toy_tasks import GOOD_CARTPOLE, Copycat, Setpoint, guesser, hill_climber, prompt_of, reply

from reflectrl import InputError
from reflectrl.policy_search.settings import VARIANTS
from reflectrl.runs.stored import StoredRun


def data(result, kind):
    return [entry["data"] for entry in StoredRun(result.folder).entries(kind)]


def prompts(result, role):
    return [prompt_of(call["messages"]) for call in data(result, "call") if call["role"] == role]


@pytest.mark.parametrize("method", VARIANTS)
@pytest.mark.slow
def test_each_method_learns_and_one_seed_gives_one_result(search, method):
    options = {"method": method, "model": hill_climber, "episodes": 600, "rollouts": 5, "warmup": 0}
    result = search(Setpoint(), **options)
    rewards = [iteration["reward"] for iteration in data(result, "iteration")]
    assert result.heldout_return > -1 and np.median(rewards[-20:]) > rewards[0]  # idle: -4
    assert result.episodes <= 600 and result.stop_reason == "episodes"
    first, second = (search(Setpoint(), **options | {"episodes": 60, "heldout_episodes": 5}) for _ in range(2))
    assert first.summary == second.summary


def test_proposal_and_revision_meet_the_same_fresh_seeds(search):
    seen, marks = [], {}

    class Watched(Setpoint):
        def reset(self, *, seed=None, options=None):
            seen.append(seed)
            return super().reset(seed=seed)

    def mark(event):
        marks[event.kind] = len(seen)

    options = {"method": "r2po", "model": guesser, "iterations": 2, "rollouts": 2, "warmup": 0, "heldout_episodes": 3}
    search(Watched(), callback=mark, **options)
    searched, heldout = seen[marks["task"] : marks["evaluation"]], seen[marks["evaluation"] : marks["heldout"]]
    a, b, c, d = np.reshape(searched[:8], (4, 2)).tolist()
    assert a == b and c == d and not set(a) & set(c)
    assert len(set(heldout)) == 3 and not set(heldout) & set(searched)


@pytest.mark.parametrize(("method", "kept"), [("r2po", "search"), ("always-critic", "critic")])
def test_a_worse_revision_is_dropped_except_by_always_critic(search, method, kept):
    options = {"model": lambda _: reply(GOOD_CARTPOLE), "critic_model": lambda _: reply([0] * 10)}
    result = search("CartPole", method=method, iterations=1, warmup=0, **options)
    assert data(result, "iteration")[0]["proposer"] == result.found_by == kept


def test_the_winner_is_chosen_by_a_retest_and_not_by_one_lucky_mean(search):
    class Lucky(Setpoint):
        episodes = 0

        def step(self, action):
            self.episodes += 1
            return self.observe(), 100.0 if self.episodes == 3 else float(action[0]), True, False, {}

    replies = iter([reply([0, -1]), reply([0, 1])])
    result = search(Lucky(), method="props", model=lambda _: next(replies), iterations=2, warmup=0)
    first, second = data(result, "iteration")
    assert first["reward"] > second["reward"] and result.params == [0, 1]


@pytest.mark.slow
def test_the_critics_prompt_stays_small_and_shows_the_end(search):
    from transformers import AutoTokenizer

    def wavering(messages):
        return reply(GOOD_CARTPOLE) if len(prompt_of(messages)) % 2 else guesser(messages)

    result = search("CartPole", method="r2po", model=wavering, iterations=20, history=10)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shown = prompts(result, "critic")
    assert max(len(tokenizer.encode(prompt)) for prompt in shown) < 3000
    assert any("499: " in prompt and "After 500 steps it hit the time limit" in prompt for prompt in shown)


def test_the_full_layout_shows_every_step(search):
    options = {"model": lambda _: reply(GOOD_CARTPOLE), "iterations": 1, "context_tokens": 128_000}
    [prompt] = prompts(search("CartPole", method="r2po", evidence="full", **options), "critic")
    assert all(f"\n{step}: " in prompt for step in range(500))


@pytest.mark.parametrize(
    ("method", "options", "role", "present", "absent"),
    [
        ("props", {}, "search", "unknown, noisy function", "pole"),
        ("props+", {}, "search", "A pole is hinged", "Hint"),
        ("props+", {"hints": True}, "search", "Hint: Push towards", "unknown"),
        ("r2po", {}, "search", "(one episode)", "pole"),
        ("r2po", {}, "critic", "At a score of 480", "Worst"),
        ("r2po", {"tau_c": 240}, "critic", "At a score of 240", "480 or more"),
        ("r2po", {"tau_c": 1e9}, "critic", "Median episode", "At a score of"),
        ("rep-traj", {}, "critic", "Representative episode", "Return over"),
        ("three-traj", {}, "critic", "Worst episode", "At a score of"),
        ("critic-only", {}, "search", "Representative episode", "Proposal:"),
        ("actor-second-pass", {}, "search", "Your first try", "episode (return"),
        ("pure-search", {}, "search", "Tried so far", "Your first try"),
    ],
)
def test_each_variant_sees_what_its_paper_says(search, method, options, role, present, absent):
    prompt = prompts(search("CartPole", method=method, model=guesser, iterations=1, **options), role)[-1]
    assert present in prompt and absent not in prompt


@pytest.mark.parametrize("method", ["props", "r2po", "pure-search"])
@pytest.mark.slow
def test_the_whole_history_is_shown_while_it_fits(search, caplog, method):
    options = {"method": method, "model": guesser, "iterations": 1, "warmup": 300, "rollouts": 1, "max_steps": 5}
    roomy = search("CartPole", context_tokens=100_000, **options)
    assert all(call["messages"][-1]["content"].count("] -> ") == 300 for call in data(roomy, "call"))
    assert "no longer fits" not in caplog.text
    [prompt, *_] = prompts(search("CartPole", context_tokens=8000, **options), "search")
    assert 50 < prompt.count("] -> ") < 300 and "no longer fits" in caplog.text


def test_the_history_limit_keeps_the_latest(search):
    result = search("CartPole", method="props", model=guesser, iterations=6, history=3)
    prompt = prompts(result, "search")[-1]
    assert prompt.count("] -> ") == 3 and "(one episode)" not in prompt


def test_offsets_reach_the_prompt_and_the_table(search):
    result = search(Copycat(), method="props+", model=lambda _: reply([1, 0, -1]), iterations=1)
    assert result.heldout_return == 5
    assert all(words in prompts(result, "search")[0] for words in ("from -1 to 1", "(obs + 1)", "state:action:reward"))


def test_a_projected_network_is_searched_in_few_numbers(search):
    result = search(
        Setpoint(), method="props+", model=hill_climber, policy="mlp", projection=3, iterations=15, rollouts=3
    )
    assert "exactly 3 numbers" in prompts(result, "search")[0]
    assert len(result.params) == 26


def test_bad_replies_cost_calls_and_never_the_run(search):
    replies = iter(["no idea", reply([1]), '{"params": [NaN, 1]}', *[reply(GOOD_CARTPOLE)] * 2])
    result = search("CartPole", method="r2po", model=lambda _: next(replies), iterations=2)
    assert (result.model_calls, result.heldout_return) == (5, 500)
    assert data(result, "iteration")[0]["verdict"] == "no usable reply"


def test_a_policy_that_breaks_the_simulation_has_no_score(search):
    class Fragile(Setpoint):
        def step(self, action):
            return self.observe(), np.nan if action[0] > 0.5 else -1.0, True, False, {}

    replies = iter([reply([0, 1]), reply([0, 0])])
    result = search(Fragile(), method="props", model=lambda _: next(replies), iterations=2, warmup=0)
    assert [candidate["mean"] for candidate in data(result, "candidate")] == [None, -1]
    assert result.params == [0, 0] and "nan" not in prompts(result, "search")[-1].lower()


@pytest.mark.parametrize(
    ("budget", "reason"),
    [
        ({"max_calls": 5}, "max_calls"),
        ({"max_tokens": 5000}, "max_tokens"),
        ({"max_cost": 0.01, "prompt_price": 2, "completion_price": 2}, "max_cost"),
        ({"max_seconds": 1e-9}, "max_seconds"),
    ],
)
def test_a_budget_stops_the_search_with_its_reason_and_a_result(search, budget, reason):
    result = search("CartPole", method="r2po", model=guesser, **budget)
    assert result.stop_reason == reason and result.model_calls <= 5 and result.heldout_return > 0


def test_a_budget_too_small_for_one_iteration_is_refused(search):
    with pytest.raises(InputError, match="buys no iteration"):
        search("CartPole", method="r2po", model=guesser, episodes=30)


def test_a_users_template_replaces_ours(search, tmp_path):
    (tmp_path / "search.jinja").write_text("Give exactly {{ size }} numbers.")
    result = search("CartPole", method="props", model=guesser, iterations=1, prompts=tmp_path)
    assert prompts(result, "search") == ["Give exactly 10 numbers."]
