import pytest
from toy_tasks import GOOD_CARTPOLE, Copycat, Setpoint, reply

from reflectrl import AskTell, InputError


def episode(environment, policy, seed):
    observations, actions, rewards, over = [environment.reset(seed=seed)[0]], [], [], False
    while not over:
        actions.append(policy.act(observations[-1]))
        observation, reward, _, over, _ = environment.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    return {"observations": observations, "actions": actions, "rewards": rewards}


def test_a_rig_that_reports_whole_episodes_gets_the_simulators_result_across_a_break(search, tmp_path):
    rig = Setpoint()
    options = {"model": "none", "episodes": 150, "heldout_episodes": 5, "out": tmp_path / "rig"}
    told = 0
    for resume in (False, True):
        with AskTell((rig.observation_space, rig.action_space), resume=resume, **options) as session:
            for trial in session:
                session.tell([episode(rig, trial.policy, seed) for seed in trial.seeds])
                told += len(trial.seeds)
                if told > 20 and not resume:
                    break
    assert session.result.params == pytest.approx(search(Setpoint(), episodes=150).params)
    assert told == session.result.episodes + 5


@pytest.mark.parametrize(("rig", "good"), [(Setpoint(), -1), (Copycat(), 4.9)])
@pytest.mark.slow
def test_returns_alone_are_enough_to_learn(tmp_path, rig, good):
    with AskTell((rig.observation_space, rig.action_space), model="none", episodes=500, out=tmp_path) as session:
        for trial in session:
            session.tell([sum(episode(rig, trial.policy, seed)["rewards"]) for seed in trial.seeds])
    assert session.result.heldout_return > good


def test_a_person_can_play_the_model_and_correct_a_slip(tmp_path):
    with AskTell("CartPole", play="model", method="props+", iterations=1, out=tmp_path) as session:
        assert "pole_angle" in session.ask().prompt
        with pytest.raises(InputError, match="Tell it again"):
            session.tell(GOOD_CARTPOLE)
        session.tell(reply(GOOD_CARTPOLE))
        assert session.ask() is None
    assert session.result.heldout_return == 500
