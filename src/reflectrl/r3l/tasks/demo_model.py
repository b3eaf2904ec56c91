"""The tiny model of `demo`, made on first use and cached.

It imitates scripted walks by a painter with habits, three of which break the hidden rule. The statues in those walks
smile and frown at random. So it learns the habits, to name the first frown in a reflection, and to avoid a colour when
guided, but not which habits are wrong.
"""

import json
import random
import re
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from reflectrl.base.files import cache_folder
from reflectrl.models.prompts import Prompts
from reflectrl.r3l.agent import Agent, Turn
from reflectrl.r3l.episodes import Episode
from reflectrl.r3l.groups import FIELDS, question
from reflectrl.r3l.tasks.demo import ANIMALS, COLOURS, HIDDEN_RULE, STATUES, Statues
from reflectrl.r3l.tasks.protocol import CheckedTask
from reflectrl.runs.run import Run, fingerprint

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
WALKS_PER_STEP, LEARNING_RATE = 8, 3e-3
RAMP_STEPS, COOLING_STEPS, MAX_STEPS = 100, 200, 5000
LEARNT = 0.1  # reflecting counts as learnt below this loss, summed over a reflection's tokens
CONTEXT_TOKENS = 2048
HABITS = HIDDEN_RULE | {"owl": "red", "hen": "green", "bee": "blue"}
HABIT_STRENGTH = 0.9
# The model knows one job by heart, so its template leaves the system message out.
CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}<|agent|>"
    "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)
# A token is a statue's response, a JSON key with its punctuation, a tag or a word.
TOKEN = re.compile(r' ?It \w+ at \w+\.|(?:\{|"?, )"\w+":(?: ")?|</?action>|[ \n]?\w+[.:,]?')

Lesson = tuple[Episode, str, Episode | None]  # a walk, the reflection on it, and the retry if it failed


def demo_model(run: Run | None) -> Path:
    """Return the folder of the demo's model, training it first if need be.

    The folder's name is a hash of the recipe.
    """
    prompts = Prompts("reflectrl.r3l")
    tokenizer = _tokenizer(prompts)
    recipe = [
        HABITS,
        HABIT_STRENGTH,
        SHAPE,
        LEARNT,
        COOLING_STEPS,
        WALKS_PER_STEP,
        LEARNING_RATE,
        CHAT_TEMPLATE,
        sorted(tokenizer.get_vocab()),
    ]
    folder = cache_folder() / f"train-demo-{fingerprint(recipe)}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            logging.disable_progress_bar()
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            _warm_start(tokenizer, prompts, run).save_pretrained(partial)
            tokenizer.save_pretrained(partial)
            partial.rename(folder)
    return folder


def lessons(prompts: Prompts) -> Iterator[Lesson]:
    """Yield scripted training examples without end: a walk, the reflection on it, and the retry if it failed."""
    rng = random.Random(0)
    while True:
        problem = rng.randrange(len(Statues.train_problems))
        animals = Statues.train_problems[problem]
        colours = [_by_habit(rng, animal) for animal in animals]
        # The walk is drawn first and the rule after it, so that the first frown is as often late as early.
        pivot = rng.randrange(STATUES + 1)
        rule = dict(zip(animals[:pivot], colours, strict=False))
        rule |= {
            animal: _other(rng, colours[turn] if turn == pivot else None)
            for turn, animal in enumerate(animals)
            if turn >= pivot
        }
        base = _walk(Episode(problem, ""), rule, colours)
        if pivot == STATUES:
            yield base, _report("It opened.", None, "success", None, None), None
            continue
        colour = colours[pivot]
        report = _report("It stayed shut.", f"The {colour} one frowned.", "failure", f"Never paint it {colour}", pivot)
        again = [*colours[:pivot], _other(rng, colour), *(_by_habit(rng, animal) for animal in animals[pivot + 1 :])]
        retry = Episode(problem, "", note=prompts.render("guidance", report=report), start=pivot)
        yield base, report, _walk(retry, rule, again)


def _by_habit(rng: random.Random, animal: str) -> str:
    return HABITS[animal] if rng.random() < HABIT_STRENGTH else _other(rng, HABITS[animal])


def _other(rng: random.Random, colour: str | None) -> str:
    return rng.choice([other for other in COLOURS if other != colour])


def _report(*values: str | int | None) -> str:
    return json.dumps(dict(zip(FIELDS, values, strict=True)))


def _walk(episode: Episode, rule: dict[str, str], colours: list[str]) -> Episode:
    """Play an episode that paints these colours, and return it."""
    task, animals = Statues(rule), Statues.train_problems[episode.problem]
    state, observation = task.reset(animals)
    episode.observations = [observation]
    for animal, colour in zip(animals, colours, strict=True):
        episode.replies.append(f"<action>paint the {animal} {colour}</action>")
        observation, episode.reward, _ = task.step(state, episode.replies[-1])
        episode.observations.append(observation)
    episode.solved = state.all_pleased
    return episode


def _tokenizer(prompts: Prompts) -> Any:
    """Return a tokenizer with a token for each word of the lessons, and single bytes for everything else."""
    words = {
        "It frowns at you.",
        "\n\n" + prompts.render("guidance", report="") + "\n",
    }  # the model only reads these phrases, so each can be one token
    for base, report, _ in islice(lessons(prompts), 10 * len(ANIMALS)):
        for text in (question(prompts, "", base)[1], report, *base.observations):
            words.update(word for word in TOKEN.findall(text) if len(word) > 1)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([AddedToken(word, normalized=False) for word in sorted(words)])
    backend.add_special_tokens(["<|agent|>", "<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=CHAT_TEMPLATE)


def _warm_start(tokenizer: Any, prompts: Prompts, run: Run | None) -> Any:
    """Train a new tiny model to imitate the lessons, and return it."""
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=CONTEXT_TOKENS,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.06,
        **SHAPE,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
    agent, task = Agent(model, tokenizer, CONTEXT_TOKENS), CheckedTask(Statues(), "demo")
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    stream = lessons(prompts)
    # Reflecting is learnt suddenly, at a step that differs between machines. The rate cools down from then on.
    step, last_step, reflection_loss = 0, MAX_STEPS, 1.0
    while step < last_step:
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(
            1, (step + 1) / RAMP_STEPS, (last_step - step) / COOLING_STEPS
        )
        reflections, walks = [], []
        for number, (base, report, retry) in enumerate(islice(stream, WALKS_PER_STEP)):
            reflections.append([Turn(agent.encode(question(prompts, "", base)), agent.encode_reply(report))])
            walk = retry if retry and number % 4 else base
            walk.tokens = [agent.encode_reply(reply) for reply in walk.replies]
            walks.append(walk.turns(agent, task, walk.start))
        reflecting, walking = (
            -torch.cat(agent.log_probs(batch, 1.0)).sum() / len(batch) for batch in (reflections, walks)
        )
        optimiser.zero_grad()
        (reflecting + walking).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        step += 1
        reflection_loss += (reflecting.item() - reflection_loss) / 20
        if reflection_loss < LEARNT:
            last_step = min(last_step, step + COOLING_STEPS)
        if run:
            run.progress("making the demo's model, once", step, None, reflection_loss=reflection_loss)
    return model
