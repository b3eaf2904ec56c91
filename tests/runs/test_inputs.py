from hypothesis import given
from hypothesis import strategies as st

from reflectrl.policies.source import _quoted, read_neighbours
from reflectrl.runs.inputs import Inputs, neighbours


def test_neighbours_are_found_through_packages_and_functions_without_running_them(tmp_path):
    files = {
        "app/a.py": "raise SystemExit\nfrom pack.deep import one",
        "app/pack/deep/one.py": "from .. import two\nfrom ..three import NAME",
        "app/pack/two.py": "import a",
        "app/pack/three.py": "not Python at all",
        "app/named.py": "",
        "app/demonstration.py": "",
        "app/scipy/notes.txt": "",
        "lib/far.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    source = (
        "import sys, scipy\nsys.path.append('../lib')\nimport far\nimportlib.import_module('named')\n"
        "def act():\n    import a\nif __name__ == '__main__':\n    import demonstration\n"
    )
    found = neighbours(source, tmp_path / "app/mine.py")
    assert list(found) == ["a", "far", "named", "pack", "pack.deep", "pack.deep.one", "pack.three", "pack.two"]
    assert found["a"][1] == files["app/a.py"]


def test_a_file_may_move_but_is_named_when_it_changes_or_goes(tmp_path):
    (tmp_path / "moved").mkdir()
    (file := tmp_path / "table.csv").write_text("1")
    before = Inputs.of_files([file])
    moved = file.rename(tmp_path / "moved/table.csv")
    assert before.changes() == ["table.csv is gone"] and not before.changes(Inputs.of_files([moved]))
    moved.write_text("2")
    assert before.changes(Inputs.of_files([moved])) == ["table.csv"]


def test_a_module_that_holds_a_key_is_not_stored(tmp_path):
    (tmp_path / "login.py").write_text('PASSWORD = "made up"')
    (tmp_path / "gains.py").write_text('UNIT = "kelvin"')
    assert [each[0] for each in read_neighbours("import gains, login", str(tmp_path / "mine.py"))] == ["gains"]


@given(st.text("'\"\\\n a{"))
def test_a_module_stays_text_inside_an_exported_file(text):
    assert eval(_quoted(text)) == text
