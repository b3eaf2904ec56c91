"""Grammars and sampling, with the real tokeniser and made-up logits."""

import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from reflectrl.base.errors import InputError
from reflectrl.models.chat import VectorFormat, estimate_tokens
from reflectrl.models.grammars import ANY_TEXT, schema_grammar, vector_grammar
from reflectrl.models.inference import Masker, Sampler
from reflectrl.models.local import load_pretrained
from reflectrl.models.replies import read_vector


@pytest.fixture(scope="module")
def tokenizer():
    return load_pretrained(transformers.AutoTokenizer, "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def sampler(tokenizer):
    masker = Masker(tokenizer, len(tokenizer), [tokenizer.eos_token_id])

    def make(seed=0, temperature=1.0, likes=None):
        """A model that writes noise, or one that gives the tokens in `likes` these log-probabilities."""
        logits = torch.randn(len(tokenizer), generator=torch.Generator().manual_seed(seed))
        if likes:
            logits.fill_(-50)
            logits[tokenizer.convert_tokens_to_ids(list(likes))] = torch.tensor(list(likes.values())).float()
        return Sampler(lambda reply: logits, masker, [tokenizer.eos_token_id], temperature, np.random.default_rng(seed))

    return make


@given(st.integers(-1200, 1200), st.integers(0, 1200), st.integers(0, 3))
def test_the_number_pattern_matches_exactly_the_grid(low, width, decimals):
    scale = 10**decimals
    grammar = vector_grammar(VectorFormat(1, low / scale, (low + width) / scale, decimals))
    pattern = re.compile(grammar.partition("NUMBER: ")[2].strip("/"))
    matched = [units for units in range(-2500, 2500) if pattern.fullmatch(f"{units / scale:.{decimals}f}")]
    assert matched == list(range(low, low + width + 1))
    assert not pattern.fullmatch(f"{1 / scale:0{decimals + 3}.{decimals}f}")


@pytest.mark.parametrize(
    "form",
    [VectorFormat(1), VectorFormat(30, -120, 0.5, 2), VectorFormat(3, 0, 9, 0), VectorFormat(9, choices=[-1, 10])],
)
@pytest.mark.parametrize("seed", range(3))
def test_even_noise_gives_a_vector_that_parses(sampler, form, seed):
    text, _ = sampler(seed).vector(form)
    params, _ = read_vector(text, form)
    assert json.loads(text)["params"] == params
    assert form.choices or all(form.low <= value <= form.high for value in params)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_stubborn_model_goes_through_every_vector_before_it_repeats_one(sampler, temperature):
    tried = []
    for seed in range(9):
        form = VectorFormat(3, choices=[0, 1], tried=tried)
        tried.append(json.loads(sampler(seed, temperature, {"0": 0, '"': 0}).vector(form)[0])["params"])
    assert sorted(map(tuple, tried[:8])) == list(itertools.product([0, 1], repeat=3))
    assert tried[8] == [0, 0, 0]


def test_an_untried_vector_keeps_the_models_own_odds(sampler):
    model = sampler(likes={"0": np.log(0.8), "1": np.log(0.2), '"': 0, "a": 0})
    form = VectorFormat(2, choices=[0, 1], tried=[np.zeros(2)])
    counts = Counter(tuple(model._untried_vector(form)[1]) for _ in range(400))
    shares = [counts[vector] / 400 for vector in [(0, 0), (0, 1), (1, 0), (1, 1)]]
    assert shares == pytest.approx([0, 4 / 9, 4 / 9, 1 / 9], abs=0.06)


def test_forced_tokens_cost_no_step(sampler):
    model, steps = sampler(), []
    logits, model.logits = model.logits, lambda reply: steps.append(reply) or logits(reply)
    tokens, _ = model.text('start: "The answer to this question is " ("yes" | "no") ", of course."', 50)
    assert re.fullmatch("The answer to this question is (yes|no), of course.", model.masker.decode(tokens))
    assert len(steps) <= 3 < len(tokens)


def test_a_schema_without_bounds_still_ends(sampler):
    schema = {"type": "object", "properties": {"type": {"type": "array", "items": {"type": "string"}}}}
    model = sampler(likes={"Ġword": 9, '"': 0, '",': 1})
    tokens, cut_off = model.text(schema_grammar(schema | {"required": ["type"]}), 1000)
    assert not cut_off and json.loads(model.masker.decode(tokens)).keys() == {"type"}


def test_prose_holds_no_special_token_and_says_when_it_was_cut_off(sampler):
    model = sampler(likes={"<|im_start|>": 20, "a": 0})
    tokens, cut_off = model.text(ANY_TEXT, 5)
    assert (model.masker.decode(tokens), cut_off) == ("aaaaa", True)
    assert sampler(likes={"<|im_end|>": 0}).text(ANY_TEXT, 5) == ([], False)


def test_a_broken_grammar_is_named(sampler):
    with pytest.raises(InputError, match="grammar"):
        sampler().text("start: missing", 5)


@pytest.mark.parametrize(
    "text",
    [
        "The pole fell to the left after the cart had drifted for a while, so push back earlier. " * 5,
        json.dumps(np.random.default_rng(0).normal(size=(9, 9)).round(2).tolist()),
        "def reward(observation, action):\n    return -abs(observation[2]) - 0.1 * action[0] ** 2\n" * 5,
    ],
    ids=["prose", "numbers", "code"],
)
def test_the_estimate_errs_a_little_high(tokenizer, text):
    assert 1 <= estimate_tokens(text) / len(tokenizer.encode(text)) < 1.6
