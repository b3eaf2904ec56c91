"""Reading the user's own controller. Nothing in it runs here: only where episodes are played."""

import re
import symtable
import warnings
from contextlib import suppress
from pathlib import Path

from reflectrl.errors import InputError
from reflectrl.files import read_text
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policies.program_source import program_within, read_neighbours
from reflectrl.policies.source import policy_source
from reflectrl.programs.subset import CONTROLLER, OutsideSubset, parse, without_self_test
from reflectrl.runs.inputs import files_named_in, holds_a_key, neighbours
from reflectrl.tasks.spaces import Layout

MAX_FILE_BYTES = 5_000_000  # the largest exported network fits


def load_controller(path: str | Path, observation: Layout, action: Layout) -> Policy:
    """The policy in a Python file that defines `act`. Outside the subset it runs unchecked, as the user named it."""
    path = Path(path).expanduser()
    source = read_text(path, MAX_FILE_BYTES).rstrip() + "\n"
    try:
        parse(source)
    except OutsideSubset as error:
        raise InputError(f"{path} is not valid Python: {error}. Fix the file.") from None
    if exported := _exported_program(source, observation, action):
        return exported
    with suppress(OutsideSubset):
        return ProgramForm(observation, action, without_self_test(source)).as_written()
    if not _may_define_act(source):
        raise InputError(f"{path} has no function `act`. Add `{CONTROLLER}`, which returns the action.")
    file = str(path.resolve())
    return ProgramForm(observation, action, source, file, read_neighbours(source, file)).as_written()


def data_files(policy: Policy) -> list[Path]:
    """What a controller reads that is not stored with it: files that it names, and modules that hold a key."""
    form = policy.form
    if not (isinstance(form, ProgramForm) and form.file):
        return []
    modules = {Path(form.file).parent / path: text for _, path, text in form.neighbours}
    stored = {name for name, _, _ in form.neighbours}
    left = [
        path
        for name, (path, text) in neighbours(form.source, Path(form.file)).items()
        if name not in stored and holds_a_key(text)
    ]
    return [*files_named_in({Path(form.file): form.source} | modules), *left]


def _exported_program(source: str, observation: Layout, action: Layout) -> Policy | None:
    """The program that we exported to this file, unless the lines around it have been edited since."""
    with suppress(OutsideSubset, SyntaxError, ValueError, TypeError):
        if found := program_within(source):
            policy = ProgramForm(observation, action, *found).as_written()
            return policy if policy_source(policy) == source else None
    return None


def _may_define_act(source: str) -> bool:
    with warnings.catch_warnings(action="ignore"):
        symbols = symtable.symtable(source, "controller", "exec").get_symbols()
    defined = any(each.get_name() == "act" and (each.is_assigned() or each.is_imported()) for each in symbols)
    return defined or bool(re.search(r"\bimport \*", source))
