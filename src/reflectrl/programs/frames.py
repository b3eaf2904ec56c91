"""A user's controller with its law taken out, so that another law can run inside the same protections."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property

from reflectrl.programs.constants import find_constants, template, with_fixed
from reflectrl.programs.dataflow import Value
from reflectrl.programs.editing import renamed, spliced, without_dead_code, without_leftovers, without_statements
from reflectrl.programs.protections import Findings

SLOT = "_SLOT_"  # stands for the call of the law
MAX_LISTED_READINGS = 16
NUMPY = "import numpy as np"
# A law may return a number, a list or an array, and the lines around it may need any of them.
ADAPTERS = ("{}", "{}[0]", "np.array({})", "np.array([{}])")


@dataclass(frozen=True)
class Frame:
    """A controller's protections with a slot in the place of its law, the expression that computes the command."""

    source: str  # the user's lines, with `_SLOT_(readings, memory)` where the law was

    @classmethod
    def of(cls, source: str, findings: Findings, inputs: int) -> "Frame | None":
        """Return the frame of a program, or None if its law cannot be taken out. `inputs` is the observation's size."""
        if findings.obstacle or not findings.tree or not findings.slots:
            return None
        if findings.repaired and inputs > MAX_LISTED_READINGS:
            return None
        act = next(each for each in findings.tree.body if isinstance(each, ast.FunctionDef) and each.name == "act")
        observation, memory = (each.arg for each in [*act.args.posonlyargs, *act.args.args][:2])
        readings = findings.repaired.get(-1, observation)
        if findings.repaired.keys() - {-1}:
            entries = [findings.repaired.get(index, f"{readings}[{index}]") for index in range(inputs)]
            readings = f"np.array([{', '.join(entries)}])"
        text = _with_slots(source, act, findings.slots, call := f"{SLOT}({readings}, {memory})")
        if text is None:
            return None
        tree = ast.parse(text)
        # The file's docstring describes the law that has just been taken out.
        text = without_dead_code(without_statements(text, tree.body[:1] if ast.get_docstring(tree) else []))
        if len(re.findall(rf"\b{memory}\b", text)) > 2:  # the law gets a memory of its own, so that no key is shared
            text = text.replace(call, f'{call[:-1]}.setdefault("of_law", {{}}))')
        return cls(text)

    @cached_property
    def shape(self) -> tuple[str, list[tuple[float, float]]]:
        """A key that is equal for frames with the same code, whatever their comments and their tuned values."""
        return ast.dump(ast.parse(template(self.source))), [each[2:4] for each in find_constants(self.source)]

    @cached_property
    def _fixed(self) -> str:
        return with_fixed(self.source, [each.name for each in find_constants(self.source)])

    def is_around(self, source: str) -> bool:
        """Tell whether `around` wrote this program."""
        own = (self.around("def act(obs, memory):\n    pass\n", each) for each in ADAPTERS)
        return source.endswith(tuple(each.partition("    pass\n")[2] for each in own))

    def around(self, law: str, adapter: str = ADAPTERS[0]) -> str:
        """Return a program that calls `law`, itself a whole program, in the slot.

        The law's names are changed where the frame uses them. Only the law's constants are tuned in the result.
        """
        frame = self._fixed
        words = set(re.findall(r"\w+", frame))
        taken, names = words | set(re.findall(r"\w+", law)), {}
        for name in sorted(_global_names(law) & words):
            names[name] = _unused("law" if name == "act" else name, taken)
        call = next(each for each in ast.walk(ast.parse(frame)) if isinstance(each, ast.Call) and _is_slot(each))
        frame = spliced(frame, call, adapter.format(ast.get_source_segment(frame, call))).replace(SLOT, names["act"])
        (law_imports, law), (frame_imports, frame) = _split_imports(renamed(law, names)), _split_imports(frame)
        imports = dict.fromkeys([*frame_imports, *law_imports, *[NUMPY] * bool(re.search(r"\bnp\.array\(", frame))])
        return "\n\n\n".join(filter(None, ["\n".join(imports), law, frame])) + "\n"


def _is_slot(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) and call.func.id == SLOT


def _with_slots(source: str, act: ast.FunctionDef, slots: list[Value], call: str) -> str | None:
    """Return the text with the call in the slots, and without the statements that only built the old law up."""
    nodes = [each.node for each in slots]
    edits: list[tuple[ast.AST, str]] = []
    if len(set(nodes)) == 1:
        edits.append((nodes[0], _in_place_of(slots[0], call)))
    elif len(set(nodes)) == len(nodes):
        commands = _unused("commands", set(re.findall(r"\w+", source)))
        edits += [(each.node, _in_place_of(each, f"{commands}[{index}]")) for index, each in enumerate(slots)]
        first = _first_statement(act.body, nodes)
        opening = ast.copy_location(ast.Pass(), first)
        opening.end_lineno, opening.end_col_offset = first.lineno, first.col_offset
        edits.append((opening, f"{commands} = {call}\n{' ' * first.col_offset}"))
    else:
        return None
    inside = {part for node in nodes for part in ast.walk(node)}
    edits += [(each, "pass") for slot in slots for each in _superseded(act, slot) if each not in inside]
    for node, text in sorted(dict(edits).items(), key=lambda edit: _position(edit[0]), reverse=True):
        assert isinstance(node, ast.expr | ast.stmt)
        is_elif = isinstance(node, ast.If) and (ast.get_source_segment(source, node) or "").startswith("elif")
        source = spliced(source, node, f"else:\n{' ' * (node.col_offset + 4)}{text}" if is_elif else text)
    return _without_unreachable(source)


def _position(node: ast.AST) -> tuple[int, ...]:
    return tuple(getattr(node, name) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))


def _in_place_of(slot: Value, text: str) -> str:
    """Return what replaces the law, which may be a statement: `u += ...`, or an `if` that sets or returns it."""
    return (
        text
        if isinstance(slot.node, ast.expr)
        else f"{target} = {text}"
        if (target := _target(slot))
        else f"return {text}"
    )


def _target(slot: Value) -> str:
    if isinstance(slot.node, ast.AugAssign):
        return ast.unparse(slot.node.target)
    is_entry = slot.label.startswith("[")
    return "" if slot.kind != "choice" else f"memory{slot.label}" if is_entry else slot.label.partition(":")[2]


def _superseded(act: ast.FunctionDef, slot: Value) -> list[ast.stmt]:
    """Return the earlier assignments to the slot's variable, such as `u = KP * e` before `u += KI * total`."""
    statements = [each for each in ast.walk(act) if isinstance(each, ast.Assign | ast.AugAssign)]
    targets = {
        each: ast.unparse(each.targets[0] if isinstance(each, ast.Assign) else each.target) for each in statements
    }
    own = next((targets[each] for each in statements if each.value is slot.node), None)
    name = _target(slot) if isinstance(slot.node, ast.stmt) else own
    earlier = {each.node for each in slot.ingredients()}
    return [each for each in statements if targets[each] == name and earlier & {each, each.value}]


def _first_statement(block: list[ast.stmt], nodes: list[ast.AST]) -> ast.stmt:
    """Return the first statement that holds one of the nodes, in the innermost block that holds them all."""
    holders = [each for each in block if any(node in nodes for node in ast.walk(each))]
    for inner in (holders[0].body, holders[0].orelse) if isinstance(holders[0], ast.If) else ():
        if set(nodes) <= {node for each in inner for node in ast.walk(each)}:
            return _first_statement(inner, nodes)
    return holders[0]


def _without_unreachable(source: str) -> str:
    blocks = [getattr(node, name, []) for node in ast.walk(ast.parse(source)) for name in ("body", "orelse")]
    for block in filter(lambda each: isinstance(each, list), blocks):
        for place, statement in enumerate(block):
            if isinstance(statement, ast.Return) and block[place + 1 :]:
                return _without_unreachable(without_leftovers(without_statements(source, block[place + 1 :])))
    return source


def _global_names(source: str) -> set[str]:
    """Return the names that a program defines at its top level, apart from its imports."""
    body = ast.parse(source).body
    functions = {each.name for each in body if isinstance(each, ast.FunctionDef)}
    nodes = [node for each in body if not isinstance(each, ast.FunctionDef) for node in ast.walk(each)]
    return functions | {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def _unused(wish: str, taken: set[str]) -> str:
    name = next(
        each for each in (wish, *(f"{wish}_{count}" for count in range(2, len(taken) + 3))) if each not in taken
    )
    taken.add(name)
    return name


def _split_imports(source: str) -> tuple[list[str], str]:
    imports = [each for each in ast.parse(source).body if isinstance(each, ast.Import | ast.ImportFrom)]
    return [*map(ast.unparse, imports)], without_leftovers(without_statements(source, imports)).strip("\n")
