from reflectrl.tasks.loading import load_task


def test_a_rebuilt_fmu_is_noticed(tank):
    inputs = load_task(tank.with_name("tank.toml")).inputs
    assert not inputs.changes()
    tank.write_bytes(tank.read_bytes() + b" ")
    assert inputs.changes() == ["HeatedTank.fmu"]
