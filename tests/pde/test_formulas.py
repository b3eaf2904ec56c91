import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reflectrl.models.chat import BadReply
from reflectrl.pde import formulas
from reflectrl.pde.discovery import evenly_spaced, new_prompts, read_proposals
from reflectrl.pde.task import episode_seed


def test_alpha_follows_the_smoothed_success_of_the_original_prompt():
    averages = [0.0]
    for batch in ([False], [True, False], [True], [True], []):
        averages.append(formulas.update_average(averages[-1], batch))
    assert averages[1:] == pytest.approx([0, 0.15, 0.405, 0.5835, 0.5835])
    assert [formulas.adaptive_alpha(m) for m in averages[1:5]] == pytest.approx([0.05, 0.3, 0.81, 1])
    assert formulas.adaptive_alpha(formulas.update_average(0.5835, [False])) < 1


def test_the_mixture_is_uniform_over_the_pool():
    rng = np.random.default_rng(0)
    counts = Counter(formulas.draw_prompt("g", ["a", "b"], 0.2, rng) for _ in range(4000))
    assert [counts[prompt] / 4000 for prompt in "gab"] == pytest.approx([0.2, 0.4, 0.4], abs=0.03)
    assert formulas.draw_prompt("g", [], 0.0, rng) == "g"


def test_the_first_ratio_is_a_square_root_and_both_terms_get_gradient():
    rollout = torch.tensor([0.8, 0.5, 0.1]).log().requires_grad_()
    original = torch.tensor([0.2, 0.5, 0.4]).log().requires_grad_()
    ratio = (formulas.mixed_log_prob(rollout, original) - rollout.detach()).exp()
    assert ratio.tolist() == pytest.approx([0.5, 1, 2])
    loss = formulas.clipped_loss(ratio, torch.tensor([-1.0, 3.0, 1.0]))
    assert loss.item() == pytest.approx(-(-0.8 + 3 + 1.2) / 3)
    loss.backward()
    assert rollout.grad.tolist() == original.grad.tolist() == pytest.approx([0, -0.5, 0])


@given(st.floats(-50, 0), st.floats(0, 1))
def test_under_the_original_prompt_the_mix_is_plain_ppo(log_prob, weight):
    assert formulas.mixed_log_prob(log_prob, log_prob, weight) == pytest.approx(log_prob)


def test_advantages_on_three_steps():
    advantages = formulas.generalised_advantages([0, 0, 1], [0.2, 0.4, 0.5], 0.5, 0.5)
    assert advantages == pytest.approx([-0.00625, -0.025, 0.5])


def test_repeats_and_blanks_are_no_proposals():
    proposed = [" Shut it ", "shut  it.", "", " . ", "Close the door.", "slam it"]
    assert new_prompts(proposed, ["close the door"]) == ["Shut it", "slam it"]


@given(st.text() | st.lists(st.text() | st.integers() | st.none()).map(lambda items: json.dumps({"prompts": items})))
def test_a_reply_gives_new_printable_lines_or_is_refused(text):
    try:
        proposals = read_proposals(text, ["0"])
    except BadReply:
        return
    assert proposals == new_prompts(proposals, ["0"]) != []
    assert all(proposal.isprintable() for proposal in proposals)


@given(st.integers(1, 200), st.integers(1, 12))
def test_frames_are_distinct_ordered_and_end_with_the_last(length, count):
    chosen = evenly_spaced(range(length), count)
    assert chosen == sorted(set(chosen))
    assert (len(chosen), chosen[-1]) == (min(length, count), length - 1)


@given(st.integers(), st.integers())
def test_heldout_seeds_never_meet_the_others(first, second):
    assert episode_seed(first, heldout=True) % 2 != episode_seed(second) % 2
