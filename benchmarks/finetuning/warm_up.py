"""A short supervised warm-up that teaches a pretrained model to reply, and to write and follow corrections."""

import json
import random
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice, pairwise
from pathlib import Path

from benchmarks.finetuning.simon_says import SimonSays
from reflectrl.models.prompts import Prompts
from reflectrl.r3l.agent import Agent, Turn
from reflectrl.r3l.episodes import Episode
from reflectrl.r3l.groups import FIELDS, Sample, question
from reflectrl.r3l.settings import TrainSettings
from reflectrl.r3l.tasks.protocol import CheckedTask
from reflectrl.r3l.team import ProcessGroup
from reflectrl.r3l.trainer import Learner
from reflectrl.r3l.weights import Weights

PROMPTS = Path(__file__).parent / "prompts"
SHORT, LONG = 5, 16  # actions in a game
SCHEDULE = {1.5e-3: 22, 3e-4: 8}  # steps at each learning rate
SAMPLES_PER_STEP = 6
WON_EVERY = 4
# Two tokens a turn, where the model's own chat template takes ten: twice as many as an action.
TRANSCRIPT = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% elif m.role == 'user' %}{{ m.content }}\n>{% else %}{{ m.content + '\n' }}{% endif %}{% endfor %}"
)


def play(episode: Episode, actions: list[str], task: CheckedTask, agent: Agent) -> Episode:
    state, observation = task.reset(episode.problem)
    episode.observations, episode.replies = [observation], actions
    episode.tokens = [agent.encode_reply(action) for action in actions]
    for action in actions:
        observation, reward, _ = task.step(state, action)
        episode.observations.append(observation)
        episode.reward += reward
    episode.solved = task.finish(state, episode.reward)
    return episode


def listed_actions(task: CheckedTask, problem: int) -> list[str]:
    return re.findall(r"[:,] ([a-z ]+)(?=[,.])", task.reset(problem)[1])


def report(*values: str | int | None) -> str:
    return json.dumps(dict(zip(FIELDS, values, strict=True)))


def scripted_games(task: CheckedTask, agent: Agent, prompts: Prompts) -> Iterator[tuple[Episode, str, Episode]]:
    """Yield a game, its review and a won game. A review names the wrong turn, and the action that Simon listed for it.

    They are all training games, and a review says nothing that the game's own text does not.
    """
    rng = random.Random(0)
    for problem in range(task.train_size):
        right = listed_actions(task, problem)
        if problem % WON_EVERY == 0:
            won = play(Episode(problem, ""), right, task, agent)
            yield won, report("Won", None, "success", None, None), won
            continue
        pivot = rng.randrange(task.max_turns)
        blends = [f"{first.split()[0]} {second.split()[-1]}" for first, second in pairwise(right)]
        slip = rng.choice([action for action in right + blends if action != right[pivot]])
        lost = play(Episode(problem, ""), [*right[:pivot], slip], task, agent)
        review = report("Lost", None, "failure", f"Not {slip}, but {right[pivot]}", pivot)
        yield lost, review, play(lost.retried(pivot, prompts.render("guidance", report=review)), right, task, agent)


def lessons(agent: Agent) -> Generator[Sample, None, None]:
    """Unguided replies are taught on short games only. Reviews are taught on long ones, so that every pivot occurs."""
    prompts = Prompts("reflectrl.r3l", PROMPTS)
    with (
        closing(CheckedTask(SimonSays(SHORT), "short")) as short,
        closing(CheckedTask(SimonSays(LONG), "long")) as long,
    ):
        games = zip(scripted_games(short, agent, prompts), scripted_games(long, agent, prompts), strict=True)
        for (_, _, won), (reviewed, review, retry) in games:
            if retry.note:  # only the turn that follows the guidance
                yield Sample(retry.turns(agent, long, retry.start)[:1], 1.0)
            yield Sample(won.turns(agent, short), 1.0)
            yield Sample([Turn(agent.encode(question(prompts, long.rules, reviewed)), agent.encode_reply(review))], 1.0)


def warm_up(model: str, folder: Path) -> None:
    # RAFT's loss is plain imitation. The task is not used.
    options = {"task": "demo", "method": "raft", "lora_rank": 8, "batch_tokens": 1}
    settings, team = TrainSettings.parse(model=model, **options), ProcessGroup("auto")
    weights = Weights(model, settings, team)
    weights.agent.tokenizer.chat_template = TRANSCRIPT
    with closing(lessons(weights.agent)) as samples:
        for rate, steps in SCHEDULE.items():
            learner = Learner(weights, settings.model_copy(update={"learning_rate": rate}), team)
            for _ in range(steps):
                learnt = learner.learn(list(islice(samples, SAMPLES_PER_STEP)))
                print(f"warm-up at rate {rate:g}: loss {learnt['loss']:.3f}", flush=True)
    weights.export(folder)
