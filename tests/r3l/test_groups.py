"""The flow of R3L on one problem, and none of the released code's defects."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from r3l.toy import Letters, report

from reflectrl.models.chat import BadReply
from reflectrl.r3l import groups
from reflectrl.r3l.episodes import Episode
from reflectrl.r3l.groups import FIELDS, read_report
from reflectrl.r3l.sections import probe_verdict
from reflectrl.r3l.trainer import Pass

pytestmark = pytest.mark.usefixtures("one_thread")


class ThreeTurns(Letters):
    max_turns = 3

    def reset(self, problem):
        return [], "<obs0>"

    def step(self, state, reply):
        state.append(reply)
        return f"<obs{len(state)}>", float(state[-1:] == ["y"] and len(state) == 3), len(state) == 3


@pytest.fixture
def flow(make_trainer):
    """The agent says "y", which succeeds, once it has seen guidance, and else "n"."""

    def run(written, base_reply="n", **options):
        trainer = make_trainer(ThreeTurns, group_size=2, **options)
        agent = trainer.weights.agent
        agent.sample = lambda contexts, *_: [
            agent.encode_reply("y" if "review" in agent.decode(context) else base_reply) for context in contexts
        ]
        attempt = groups.Attempt(Episode(0, "seed"))
        trainer.player.play([attempt.base], 1.0)
        groups.reflect_and_retry([attempt], trainer.player, trainer.reflector, [written])
        samples = groups.samples_of([attempt], trainer.player) + groups.auxiliary_samples([attempt], trainer.player)
        described = [(len(s.turns), s.advantage, agent.decode(s.turns[-1].context)) for s in samples]
        return described, groups.tally([[attempt]], agent.stop_ids)

    return run


@pytest.mark.parametrize("pivot", [1, "1"])
def test_a_successful_retry_gives_four_samples(flow, pivot):
    (base, distilled, reflection, guided), counts = flow(report(pivot=pivot))
    assert base == (2, -0.5, "<obs0>>n<obs1>>n<obs2>>")
    assert distilled == (2, 1.0, "<obs0>>n<obs1>>y<obs2>>")
    assert reflection[:2] == (1, 1.0) and "Result: unsolved" in reflection[2]
    assert guided[:2] == (2, 1.0) and "Use a letter." in guided[2] and guided[2].count("<obs1>") == 1
    assert (counts["retries_helped"], counts["tokens_saved"]) == (1, 2)
    assert counts["generated_tokens"] == 6 + 4 + counts["reflection_tokens"] > 10


@pytest.mark.parametrize("written", [report(pivot=3), report(pivot=None), report("success", None, None), "{", None])
def test_without_a_usable_report_only_the_unmasked_base_is_left(flow, written):
    assert [sample[:2] for sample in flow(written)[0]] == [(3, 0.0)]


def test_a_success_that_is_judged_so_teaches_its_reflection(flow):
    assert [sample[:2] for sample in flow(report("success", None, None), "y")[0]] == [(3, 1.0), (1, 1.0)]


def test_an_inefficient_success_is_retried_but_proves_nothing_unless_shorter(flow):
    assert [sample[:2] for sample in flow(report("success_but_inefficient", 2), "y")[0]] == [(1, 1.0), (1, 1.0)]


@pytest.mark.parametrize(
    ("options", "base", "retry"),
    [
        ({"pivot_mask": False}, (3, -0.5), (3, 1.0)),
        ({"pivot": False}, (3, -0.5), (3, 1.0)),  # nothing was reused, so nothing is masked
        ({"amplify": False}, (2, -0.5), (2, 0.5)),
        ({"rule": "paper"}, (2, -0.7071), (2, 3.0)),
        ({"method": "reflect-grpo"}, (3, -0.7071), (3, 0.7071)),
    ],
)
def test_each_switch(flow, options, base, retry):
    samples, _ = flow(report(pivot=1), **options)
    assert [(turns, round(advantage, 4)) for turns, advantage, _ in samples[:2]] == [base, retry]


def test_critique_grpo_puts_the_best_retry_in_the_place_of_its_base(make_trainer):
    def played(reward, note=""):
        return Episode(0, "", note=note, observations=["?", ""], replies=["a"], tokens=[(1,)], reward=reward)

    trainer = make_trainer(method="critique-grpo")
    group = [groups.Attempt(played(0.1), retry=played(reward, "critique")) for reward in (0.5, 1.0)]
    samples = groups.samples_of([*group, groups.Attempt(played(0.4))], trainer.player)
    assert [(round(each.advantage, 6), each.shaped) for each in samples] == [(-0.4, False), (0.5, True), (-0.1, False)]
    assert samples[1].turns == samples[0].turns  # the critique is gone
    chance = trainer.weights.agent.log_probs([samples[1].turns], 1.0)[0].exp().item()
    assert trainer.learner.loss(Pass(samples[1:2]), 1, 1).item() == pytest.approx(-0.5 * chance / (chance + 0.1))


def test_the_probe_repeats_a_retry_without_its_guidance(make_trainer):
    trainer = make_trainer(ThreeTurns)
    agent = trainer.weights.agent
    agent.sample = lambda contexts, *_: [agent.encode_reply("ny"["review" in agent.decode(c)]) for c in contexts]
    counts = trainer.probe(trainer.attempt(0), [[report(pivot=1)] * 3 + [None]] * 4)
    assert counts == {"first_tries": 16, "retries": 12, "guided_wins": 12, "unguided_wins": 0}
    verdicts = [probe_verdict(counts | {"unguided_wins": wins}) for wins in (6, 7)]
    assert ["not paying" in verdict for verdict in verdicts] == [False, True]


def test_without_distillation_the_guidance_stays(flow):
    assert "Use a letter." in flow(report(pivot=1), distill=False)[0][1][2]


@pytest.mark.slow
def test_the_policy_reflects_validly_even_with_random_weights(make_trainer):
    trainer = make_trainer(reflection_tokens=64)
    agent, episode = trainer.weights.agent, Episode(0, "seed")
    trainer.player.play([episode], 1.0)
    sample = agent.sample
    agent.sample = lambda *given: sample(*given[:3], 1000, given[4])  # a byte a token needs more room than real ones
    [reflection] = trainer.reflector.reflect([episode], None)
    assert tuple(json.loads(reflection.text)) == FIELDS and reflection.report.pivot in (None, 0, 1)


def test_a_long_episode_is_shortened_to_fit_the_reflector(make_trainer):
    trainer = make_trainer()
    episode = Episode(0, "seed", observations=["a" * 9000, "end"], replies=["b" * 9000 + "answer"], tokens=[(1,)])
    [reflection] = trainer.reflector.reflect([episode], [report()])
    assert len(reflection.turn.context) <= 2048 - 384
    assert "banswer" in trainer.weights.agent.decode(reflection.turn.context)


values = st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.text(max_size=4) | st.just([1])


@given(st.fixed_dictionaries(dict.fromkeys(FIELDS, values) | {FIELDS[2]: values | st.just("failure")}))
def test_any_report_is_refused_or_has_a_pivot_in_range(fields):
    with contextlib.suppress(BadReply):
        pivot = read_report(f"Here it is: {json.dumps(fields)}", turns=3).pivot
        assert pivot in (0, 1, 2) and not isinstance(fields["retry_from_step"], bool)
