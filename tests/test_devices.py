import pytest
from pde import toy

import reflectrl


def plain_policy():
    return toy.make(policy=lambda observation, prompt: toy.Lock().action_space.sample())


JOBS = {
    "train": lambda **options: reflectrl.train("demo", **options),
    "explore": lambda **options: toy.explore(model=toy.Supervisor("Go."), **options),
    "the embedded model": lambda **options: toy.explore(
        task=plain_policy, method="discovery-only", model="local", **options
    ),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("device", ["meta", "gpu", "cuda:99", "hpu"])
def test_a_device_that_cannot_compute_is_refused_before_anything_is_spent(tmp_path, job, device):
    with pytest.raises(reflectrl.InputError, match=f"cannot use the device '{device}'"):
        JOBS[job](out=tmp_path / "run", device=device)
    assert not (tmp_path / "run").exists()
