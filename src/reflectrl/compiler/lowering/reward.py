"""Lowering `reward(obs, action, next_obs)`, as a step with no memory whose one output is the reward.

Wherever the compiled code fails, its caller runs Python instead. That allows more than a controller may use.
"""

import ast
from collections.abc import Sequence
from itertools import accumulate

from reflectrl.compiler.ir import Expr, Kind, Origin, Program, Type
from reflectrl.compiler.lowering.operators import key_of
from reflectrl.compiler.lowering.places import unbind
from reflectrl.compiler.lowering.program import MAX_PASSES, Lowering
from reflectrl.compiler.lowering.scalars import Unsupported, literal
from reflectrl.compiler.lowering.scopes import Closure
from reflectrl.compiler.lowering.storage import view
from reflectrl.compiler.lowering.values import Named, Sort, Value, Vector, number
from reflectrl.programs.subset import OutsideSubset

ARRAY_ATTRIBUTES = ("__len__", "__iter__", "__getitem__", "shape", "size", "ndim", "item", "flatten", "tolist")


def lower_reward(template: str, sizes: Sequence[int], constant_count: int) -> Program:
    """Return the IR of a checked reward, in which `__values__[i]` stands for float parameter i.

    `sizes` are those of the three inputs, which the IR reads as one observation, end to end. Raise `NotCompilable`
    if the program has no IR, and `OutsideSubset` if it reads past the end of an input.
    """
    return _RewardLowering(ast.parse(template), sizes, constant_count).program()


class _RewardLowering(Lowering):
    """Lowers one reward function, whose inputs are read-only parts of the observation."""

    def __init__(self, tree: ast.Module, sizes: Sequence[int], constant_count: int) -> None:
        super().__init__(tree, sum(sizes), 1, [0.0] * constant_count, MAX_PASSES)
        self._sizes = sizes
        self._size_by_name: dict[str, int] = {}
        self._is_in_try = False
        self._own_dicts = _unshared_dicts(tree)

    def run_step(self) -> None:
        reward = self._top.look_up(self, "reward")
        if not isinstance(reward, Closure) or not isinstance(reward.node, ast.FunctionDef):
            raise Unsupported("`reward` must be a plain function")
        self._size_by_name = {each.arg: size for each, size in zip(reward.node.args.args, self._sizes, strict=False)}
        entry = Type(Kind.REAL, origin=Origin.NUMPY)
        inputs = [
            Vector(Sort.ARRAY, literal(size), view(self._observation, entry, (), literal(start)), frozen=True)
            for size, start in zip(self._sizes, accumulate(self._sizes, initial=0), strict=False)
        ]
        self.scope = self.enter(reward, reward.node.body, inputs, {})
        self.run(reward.node.body)
        self.fail()  # falling off the end returns None, which is no reward

    def emit_result(self, value: Value) -> None:
        super().emit_result(None if value is None else number(self.definite(value)))

    def execute(self, node: ast.stmt) -> None:
        match node:
            case ast.Try(body=body, orelse=otherwise, finalbody=[]):
                # The handlers are left to Python, which takes over when the body fails.
                outer, self._is_in_try = self._is_in_try, True
                try:
                    self.run([*body, *otherwise])
                finally:
                    self._is_in_try = outer
            case ast.Delete(targets=targets) if all(getattr(each, "id", None) in self.scope.places for each in targets):
                for each in targets:
                    self.evaluate(each)
                    unbind(self, self.scope.places[ast.unparse(each)])
            case _:
                super().execute(node)

    def bind(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Subscript(value=ast.Name(id=name)) if name in self._own_dicts and name in self.scope.places:
                # Nothing else can see this dict, so changing it is the same as making a new one.
                entries, key = self.operands([target.value, target.slice])
                self.name(name, entries | {key_of(self, key): value})
            case _:
                super().bind(target, value)

    def evaluate(self, node: ast.expr | None) -> Value:
        match node:
            case ast.Subscript(value=ast.Name(id=name)) if name in self._size_by_name and not self._is_in_try:
                owner, index = self.operands([node.value, node.slice])
                if isinstance(owner, Vector) and owner.length.type.exact == self._size_by_name[name]:
                    _check_range(name, self._size_by_name[name], index, node.lineno)
                return self.item(owner, index)
        return super().evaluate(node)

    def call(self, function: Value, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value:
        """Also answer the tests by which models make sure that an input is an array."""
        match function, arguments:
            case Named("isinstance"), [Vector(sort=Sort.ARRAY), types]:
                listed = types.entries or () if isinstance(types, Vector) else [types]
                return literal(Named("numpy.ndarray") in listed)
            case Named("hasattr"), [Vector(sort=Sort.ARRAY), name] if key_of(self, name) in ARRAY_ATTRIBUTES:
                return literal(True)
        return super().call(function, arguments, keywords)


def _unshared_dicts(tree: ast.Module) -> set[str]:
    """Return the names that only ever hold a dict made for them, and that are only indexed or have methods called."""
    made: set[str] = set()
    harmless: set[ast.AST] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Name() as target], value=ast.Dict() | ast.Call(func=ast.Name(id="dict"))):
                made.add(target.id)
                harmless.add(target)
            case ast.Subscript(value=owner) | ast.Attribute(value=owner):
                harmless.add(owner)
    others = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in harmless}
    return made - others - {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}


def _check_range(name: str, size: int, index: Value, line: int) -> None:
    """Refuse a constant index past an input's end, which is a mistake even on a branch that the data never takes."""
    if isinstance(index, slice):
        if any(isinstance(end, Expr) and abs(end.type.exact or 0) > size for end in (index.start, index.stop)):
            raise OutsideSubset(f"the slice is out of range: {name} has {size} entries", line)
    elif isinstance(index, Expr) and index.type.kind == Kind.INT and not -size <= (index.type.exact or 0) < size:
        raise OutsideSubset(f"index {index.type.low} is out of range: {name} has {size} entries", line)
