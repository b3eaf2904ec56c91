import pytest
import torch
from pde import toy

import reflectrl
from reflectrl import InputError
from reflectrl.runs.checkpoints import load_state, save_state


def test_an_optimiser_survives_a_round_trip(tmp_path):
    layer = torch.nn.Linear(2, 1)
    optimiser = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimiser.step()
    state = {"layer": dict(layer.state_dict()), "optimiser": optimiser.state_dict()}
    save_state(tmp_path / "state.safetensors", state)
    loaded = load_state(tmp_path / "state.safetensors")
    torch.testing.assert_close(loaded["layer"], state["layer"], rtol=0, atol=0)
    torch.testing.assert_close(loaded["optimiser"]["state"], state["optimiser"]["state"], rtol=0, atol=0)
    assert loaded["optimiser"]["param_groups"] == state["optimiser"]["param_groups"]


def test_a_damaged_checkpoint_is_named(tmp_path):
    (tmp_path / "state.safetensors").write_bytes(b"torn")
    with pytest.raises(InputError, match=r"state\.safetensors"):
        load_state(tmp_path / "state.safetensors")


def plain_policy():
    return toy.make(policy=lambda observation, prompt: toy.Lock().action_space.sample())


JOBS = {
    "train": lambda **options: reflectrl.train("demo", **options),
    "explore": lambda **options: toy.explore(model=toy.Supervisor("Go."), **options),
    "the embedded model": lambda **options: toy.explore(
        task=plain_policy, method="discovery-only", model="local", **options
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("device", ["meta", "gpu", "cuda:99", "hpu"])
def test_a_device_that_cannot_compute_is_refused_before_anything_is_spent(tmp_path, job, device):
    with pytest.raises(reflectrl.InputError, match=f"cannot use the device '{device}'"):
        JOBS[job](out=tmp_path / "run", device=device)
    assert not (tmp_path / "run").exists()
