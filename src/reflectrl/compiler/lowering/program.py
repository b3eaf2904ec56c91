"""Lowering a whole controller: its top level once, and then `act` until the memory's types reach a fixed point."""

import ast
import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, reduce
from operator import or_

from reflectrl.compiler.ir import (
    Assign,
    Assumptions,
    Expr,
    For,
    Home,
    If,
    Jump,
    Kind,
    Literal,
    Load,
    Origin,
    Program,
    Statement,
    Tuned,
    Type,
    Variable,
    inputs_of,
    loads,
    variables_of,
    walk,
)
from reflectrl.compiler.lowering import library, prelude
from reflectrl.compiler.lowering.lasting import Lasting, changed_in_place, plainly_aliased
from reflectrl.compiler.lowering.lists import trim_history
from reflectrl.compiler.lowering.origins import resolve_origins
from reflectrl.compiler.lowering.places import freeze_places
from reflectrl.compiler.lowering.rewrites import simplified
from reflectrl.compiler.lowering.scalars import FALSE, ZERO, Unsupported, compare, literal, negate
from reflectrl.compiler.lowering.scopes import Closure, Scope, assigned_names, declared_names, own_nodes, unshared_dicts
from reflectrl.compiler.lowering.state import State, Unreachable
from reflectrl.compiler.lowering.statements import Statements
from reflectrl.compiler.lowering.storage import Place, Table, rows_of, view, write
from reflectrl.compiler.lowering.top_level import computed_values, plan_of
from reflectrl.compiler.lowering.values import Named, Sort, Value, Vector, as_array, flattened
from reflectrl.programs.subset import OutsideSubset

MAX_PASSES = 10_000  # the most passes of a loop's body in one step


class NotCompilable(OutsideSubset):
    """Python can run the program, but it has no IR for any constants that satisfy `assumptions`."""

    def __init__(self, reason: str, line: int | None = None, assumptions: Assumptions | None = None) -> None:
        super().__init__(reason, line)
        self.assumptions = assumptions or {}


class AlwaysFails(NotCompilable):
    """The program fails before its first action, which Python explains better than the compiler can."""


def lower(
    template: str,
    inputs: int,
    outputs: int,
    constants: Sequence[float] = (),
    max_passes: int = MAX_PASSES,
    reusable: bool = False,
) -> Program:
    """Return the IR of a checked controller, in which `__values__[i]` stands for constant i.

    Whole numbers are compiled in. Floats stay parameters, but a size that depends on one, as in int(DELAY), is compiled
    in. So are the values that the top level computes, unless the IR is to be `reusable`: they are then parameters too,
    after the constants. The result's `assumptions` list what was compiled in. Raise `NotCompilable` if there is no IR.
    """
    plan, computed = plan_of(template), computed_values(template, constants)
    fed: Assumptions = {} if reusable else {Tuned(place): constants[place] for place in plan.feeding}
    if computed.failure:
        raise (AlwaysFails if computed.raises else NotCompilable)(computed.failure, assumptions=fed)

    def lowering(sizes: Sequence[float] | None, changed: set[str]) -> Program:
        lasting = Lasting(changed, {*computed.aliased, *plainly_aliased(tree)} if changed else ())
        b = Lowering(tree, inputs, outputs, values, max_passes, lasting, bool(plan.computed and not computed.text))
        b.parameters = [*b.parameters, *map(literal, () if reusable else computed.numbers)]
        b.assumptions, b.constants = b.assumptions | fed, sizes
        return b.program()

    def keeping(changed: set[str]) -> Program:
        with suppress(NotCompilable):
            return lowering(None, changed)
        return lowering(values, changed)

    tree, values = plan.tree(computed.text), [*constants, *computed.numbers] if reusable else constants
    try:  # a top-level list stays a constant, and so a gain in C, unless the program does not compile that way
        return keeping(declared := declared_names(tree))
    except NotCompilable:
        if (changed := changed_in_place(tree)) <= declared:
            raise
    return keeping(declared | changed)


class Lowering(Statements):
    """Lowers one controller. Create it, and call `program` once.

    The tree `is_whole` if its top level has not been run in Python, and so may call the program's own functions.
    """

    def __init__(
        self,
        tree: ast.Module,
        inputs: int,
        outputs: int,
        constants: Sequence[float],
        max_passes: int,
        lasting: Lasting,
        is_whole: bool = False,
    ) -> None:
        super().__init__(max_passes)
        self.assumptions = {Tuned(place): value for place, value in enumerate(constants) if isinstance(value, int)}
        self.parameters = [
            literal(value) if isinstance(value, int) else Literal(value, Type(Kind.REAL, formula=Tuned(place)), place)
            for place, value in enumerate(constants)
        ]
        try:
            self._tree = simplified(tree, lambda line: setattr(self, "line", line))
        except Unsupported as error:
            raise NotCompilable(str(error), self.line) from None
        self.calls, self.makers, self.declared = [], [], declared_names(tree)
        self.own_dicts = unshared_dicts(self._tree)
        self._lasting, self._is_whole, counts = lasting, is_whole, assigned_names(*self._tree.body)
        simple = [each for each in self._tree.body if not isinstance(each, ast.If | ast.For | ast.While | ast.Try)]
        self._constants = {name for name in assigned_names(*simple) if counts[name] == 1}
        self._constants -= {*lasting.names} if is_whole else set()
        self._observation = Variable("obs", Home.OBSERVATION, inputs, Kind.REAL)
        self._action, self._memory = Variable("action", Home.ACTION, outputs, Kind.REAL), Place("", Home.MEMORY)
        self._histories: list[Place] = []
        self._prelude = Scope(self, None, [])
        self._prelude.is_prelude = True
        self._prelude.direct = {name: Closure(node, self._prelude, {}) for name, node in _prelude_functions().items()}
        self._prelude.direct |= {name: Named(f"prelude.{name}") for name in ("quot", "rem", "shape", "true_places")}
        self._prelude.direct |= {"np": Named("numpy"), "math": Named("math")}
        self.scope = self._top = Scope(self, None, [*counts, *sorted(declared_names(tree, ast.Global))])

    def program(self) -> Program:
        """Return the IR without dead code, or raise `NotCompilable` with the line at fault."""
        try:
            body = self._body()
            # Whether a step on a bad reading is remembered depends on all that it stores, read later or not.
            stored = {each for place in self._remembered() for each in (place.number, place.items)}
            body = without_dead_code(resolve_origins(body), stored)
        except (Unsupported, RecursionError) as error:
            reason = str(error) if isinstance(error, Unsupported) else "the program is nested too deeply"
            raise NotCompilable(reason, self.line, self.assumptions) from None
        return Program(body, variables_of(body), self.texts, self.assumptions)

    def _body(self) -> list[Statement]:
        with suppress(Unreachable):
            self.run(self._tree.body)
            if self._is_whole and isinstance(reset := self._top.direct.get("reset"), Closure):
                self._reset(reset)
            freeze_places(self, list(self.state.contents))
            self._lasting.move(self, [self._top, *self.makers])
            step, start = None, self.state
            while step is None:
                step = self._lower_to_fixed_point(start)
            if self.returns:
                return self.statements + step
        raise AlwaysFails("the program fails on every first step", self.line, self.assumptions)

    def _reset(self, reset: Closure) -> None:
        """Call the program's `reset()` if the start of an episode does."""
        if all(each.arg in reset.defaults and each.arg != "memory" for each in reset.node.args.args):
            self.call(reset, [], {})

    def _remembered(self) -> list[Place]:
        return [*_places_in(self._memory), *_places_in(self._lasting.root)]

    def _lower_to_fixed_point(self, start: State) -> list[Statement] | None:
        """Lower the step again and again, until the memory's types cover what any step leaves.

        Return None if the caller must start over, because a list turned out to grow without bound or to be read further
        back.
        """
        remembered, depth = State(), self.history_depth
        while True:
            known = self._remembered()
            remembered |= State({place.bound: FALSE.type for place in known})  # as at the start of an episode
            self.state, self.returns = start | remembered, []
            step, places = self.arm(self.run_step), self._remembered()
            wider = reduce(or_, (end.remembered() for end in self.returns), remembered)
            if depth == self.history_depth and places == known and remembered.covers(wider):
                return step.statements
            remembered = remembered.widened(wider, self.lengths, self.thresholds)
            growing = [each for each in places if remembered.types.get(each.length, FALSE.type).high == math.inf]
            if depth != self.history_depth or not set(growing) <= set(self._histories):
                self._histories += [each for each in growing if each not in self._histories]
                return None

    def run_step(self) -> None:
        """Lower one call of `act` on the observation and the memory."""
        self._lasting.begin_step(self)
        act = self._top.look_up(self, "act")
        if not isinstance(act, Closure) or not isinstance(act.node, ast.FunctionDef):
            raise Unsupported("`act` must be a plain function")
        entry = Type(Kind.REAL, origin=Origin.NUMPY)
        obs = Vector(Sort.ARRAY, literal(self._observation.size or 0), view(self._observation, entry, (), ZERO))
        # The step copies the observation only if the program changes it.
        name = act.node.args.args[0].arg
        targets = [
            node.value
            for node in own_nodes(act.node.body)
            if isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Subscript)
        ]
        is_changed = name in assigned_names(*act.node.body) or any(
            getattr(each, "id", None) == name for each in targets
        )
        self.scope = self.enter(act, act.node.body, [replace(obs, frozen=not is_changed), Table(self._memory)], {})
        self.run(act.node.body)
        self.fail()  # falling off the end returns None, which is no action

    def emit_result(self, value: Value) -> None:
        """Store the value that the step returns as the action, and end the step."""
        if value is None:
            self.fail()
        numbers = flattened(as_array(self.definite(value), Kind.REAL))
        self.check(compare("eq", numbers.length, literal(self._action.size or 0)))
        write(self, self._action, ZERO, replace(numbers, length=literal(self._action.size or 0)))
        for place in self._histories:
            trim_history(self, place)
        self.finish()

    def helper(self, name: str, *arguments: Value) -> Value:
        return self.call(self._prelude.direct[name], arguments, {})

    def library_function(self, name: str) -> Closure:
        outer, self.scope = self.scope, self._prelude
        try:
            return self.closure(_prelude_functions()[name])
        finally:
            self.scope = outer

    def name(self, name: str, value: Value) -> None:
        if self.scope is self._top and name in self._constants:
            with suppress(Unsupported):
                self.scope.direct[name] = self._constant(name, value)
                return
        super().name(name, value)

    def _constant(self, name: str, value: Value) -> Value:
        """Return a top-level value as a named constant, or raise `Unsupported` unless it holds only numbers."""
        if isinstance(value, Closure | Named) or value is None:
            return value
        if isinstance(value, dict):
            return {key: self._constant(f"{name}_{key}", entry) for key, entry in value.items()}
        numbers = list(_numbers_in(value))
        if not numbers or not all(isinstance(each, Literal) for each in numbers):
            raise Unsupported
        entry = reduce(or_, (each.type for each in numbers))
        if entry.kind > Kind.REAL:
            return value if isinstance(value, Expr) else replace(value, frozen=True)
        size = len(numbers) if isinstance(value, Vector) else None
        variable = Variable(name, Home.CONSTANT, size, entry.kind, max(-entry.low, entry.high), numbers)
        self.state.types[variable] = entry
        if not isinstance(value, Vector):
            return self.load(variable)
        rows = {rows_of(each) for each in value.entries or ()}
        if len(rows) > 1:
            raise Unsupported
        return Vector(value.sort, value.length, view(variable, entry, rows.pop(), ZERO), limit=value.limit, frozen=True)


def _numbers_in(value: Value) -> Iterator[Value]:
    if isinstance(value, Vector) and value.entries is not None:
        for entry in value.entries:
            yield from _numbers_in(entry)
    else:
        yield value


def _places_in(place: Place) -> Iterator[Place]:
    for inner in place.parts.values():
        yield inner
        yield from _places_in(inner)


@cache
def _prelude_functions() -> dict[str, ast.FunctionDef]:
    body = [node for module in (prelude, library) for node in ast.parse(inspect.getsource(module)).body]
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef)}


def without_dead_code(body: list[Statement], kept: set[Variable]) -> list[Statement]:
    """Drop the statements that affect neither the action nor the `kept` variables.

    Lowering assigns many flags and copies that nothing reads.
    """
    while True:
        read = kept | {
            load.variable
            for statement in walk(body)
            for load in loads(*inputs_of(statement))
            if not (isinstance(statement, Assign) and statement.variable is load.variable)
        }
        shorter = _pruned(body, read)
        if len(list(walk(shorter))) == len(list(walk(body))):
            return shorter
        body = shorter


def _pruned(body: list[Statement], read: set[Variable]) -> list[Statement]:
    kept: list[Statement] = []
    for statement in body:
        match statement:
            case Assign(variable, index, Load(source, at)) if (variable, index) == (source, at):
                pass
            case Assign(variable) if variable not in read and variable.home is not Home.ACTION:
                pass
            case If(test, first, second):
                first, second = _pruned(first, read), _pruned(second, read)
                if first or second:
                    kept.append(If(test, first, second) if first else If(negate(test), second, []))
            case For(body=inner):
                inner = _pruned(inner, read)
                if not all(isinstance(each, If | Jump) for each in walk(inner)):
                    kept.append(replace(statement, body=inner))
            case _:
                kept.append(statement)
    return kept
