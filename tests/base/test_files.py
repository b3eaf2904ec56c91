import pytest

from reflectrl.base.errors import InputError
from reflectrl.base.files import read_toml


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (r'env = "C:\Users\ada\oven.py:Oven"', "Windows path.* single quotes"),
        (r'env = "sims\oven.py:Oven"', "Windows path.* single quotes"),
        (r'env = "C:\temp\new.py:Oven"', "Line 2 .* Windows path"),
        (r'env = "fmus\tank.fmu"', "Line 2 .* Windows path"),
        ("env = \N{LEFT DOUBLE QUOTATION MARK}Oven\N{RIGHT DOUBLE QUOTATION MARK}", "straight quotes"),
        ("```", "backticks"),
        ("step =\N{NO-BREAK SPACE}2", "no-break space"),
        ("env = Oven", "straight quotes"),
        ('env = "Oven', "Close each quote"),
        ("name = 'again'", "given twice"),
        ("verbose = True", "lower case"),
        ("step = 0,5", "Write numbers as 0.5"),
    ],
)
def test_a_toml_fault_gets_its_own_cause(tmp_path, line, cause):
    (tmp_path / "task.toml").write_text(f'name = "oven"\n{line}\n', encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        read_toml(tmp_path / "task.toml")


def test_backslashes_that_are_meant_are_kept(tmp_path):
    lines = [r"env = 'C:\temp\new.py:Oven'", r'python = "C:\\tools\\python.exe"', r'hint = "Be quick.\nSee oven.py"']
    (tmp_path / "task.toml").write_text("\n".join(lines))
    expected = [r"C:\temp\new.py:Oven", r"C:\tools\python.exe", "Be quick.\nSee oven.py"]
    assert list(read_toml(tmp_path / "task.toml").values()) == expected
