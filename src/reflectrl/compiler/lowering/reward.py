"""Lowering `reward(obs, action, next_obs)`, as a step with no memory whose one output is the reward.

Wherever the compiled code fails, its caller runs Python instead. That allows more than a controller may use.
"""

import ast
from collections.abc import Sequence
from itertools import accumulate

from reflectrl.compiler.ir import Expr, Kind, Origin, Program, Type
from reflectrl.compiler.lowering.lasting import Lasting
from reflectrl.compiler.lowering.program import MAX_PASSES, Lowering
from reflectrl.compiler.lowering.scalars import Unsupported, literal
from reflectrl.compiler.lowering.scopes import Closure
from reflectrl.compiler.lowering.storage import view
from reflectrl.compiler.lowering.values import Sort, Value, Vector, number
from reflectrl.programs.subset import OutsideSubset


def lower_reward(template: str, sizes: Sequence[int], constant_count: int) -> Program:
    """Return the IR of a checked reward, in which `__values__[i]` stands for float parameter i.

    `sizes` are those of the three inputs, which the IR reads as one observation, end to end. Raise `NotCompilable`
    if the program has no IR, and `OutsideSubset` if it reads past the end of an input.
    """
    return _RewardLowering(ast.parse(template), sizes, constant_count).program()


class _RewardLowering(Lowering):
    """Lowers one reward function, whose inputs are read-only parts of the observation."""

    def __init__(self, tree: ast.Module, sizes: Sequence[int], constant_count: int) -> None:
        super().__init__(tree, sum(sizes), 1, [0.0] * constant_count, MAX_PASSES, Lasting())
        self._sizes = sizes
        self._size_by_name: dict[str, int] = {}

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
        if isinstance(node, ast.Global | ast.Nonlocal):
            raise Unsupported("a reward has no memory")
        super().execute(node)

    def evaluate(self, node: ast.expr | None) -> Value:
        match node:
            case ast.Subscript(value=ast.Name(id=name)) if name in self._size_by_name and not self.tries:
                owner, index = self.operands([node.value, node.slice])
                if isinstance(owner, Vector) and owner.length.type.exact == self._size_by_name[name]:
                    _check_range(name, self._size_by_name[name], index, node.lineno)
                return self.item(owner, index)
        return super().evaluate(node)


def _check_range(name: str, size: int, index: Value, line: int) -> None:
    """Refuse a constant index past an input's end, which is a mistake even on a branch that the data never takes."""
    if isinstance(index, slice):
        if any(isinstance(end, Expr) and abs(end.type.exact or 0) > size for end in (index.start, index.stop)):
            raise OutsideSubset(f"the slice is out of range: {name} has {size} entries", line)
    elif isinstance(index, Expr) and index.type.kind == Kind.INT and not -size <= (index.type.exact or 0) < size:
        raise OutsideSubset(f"index {index.type.low} is out of range: {name} has {size} entries", line)
