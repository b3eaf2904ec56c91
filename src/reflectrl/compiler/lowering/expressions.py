"""Lowering Python's expressions."""

import ast
import inspect
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from reflectrl.compiler.ir import Expr, Home, Kind, Literal, Statement, Variable, assignments, walk
from reflectrl.compiler.lowering import library, operators
from reflectrl.compiler.lowering.arrays import filtered, mapped, subscript
from reflectrl.compiler.lowering.builder import Builder, Error, Raise
from reflectrl.compiler.lowering.functions import CONSTANTS, FUNCTIONS, Function, items_of
from reflectrl.compiler.lowering.lists import index_history
from reflectrl.compiler.lowering.methods import look_up, method
from reflectrl.compiler.lowering.numpy_functions import shape_of  # its import also adds NumPy to FUNCTIONS
from reflectrl.compiler.lowering.operators import key_of, truth
from reflectrl.compiler.lowering.places import conditional, freeze, protected, read, snapshot
from reflectrl.compiler.lowering.scalars import FALSE, TRUE, Unsupported, literal, negate
from reflectrl.compiler.lowering.scopes import Closure, Scope, assigned_names, captured_names, lazy_parts, names_in
from reflectrl.compiler.lowering.storage import Table
from reflectrl.compiler.lowering.type_tests import has_attribute, is_instance, is_truth_value
from reflectrl.compiler.lowering.values import (
    Maybe,
    Named,
    NewDict,
    Sort,
    Value,
    Vector,
    chained,
    describe,
    flattened,
    joined,
    listed,
    optional,
    vector,
)
from reflectrl.programs.runtime.library import MODULES

OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor",
    ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
LIBRARY: dict[str, Function] = {
    f"{module}.{name}": function
    for module, names in MODULES.items()
    for name in names
    if (function := getattr(library, f"{module.replace('.', '_')}_{name}", None))
}
ARRAY_MAKERS = {f"numpy.{name}" for name in ("array", "asarray", "zeros", "ones", "full", "squeeze")}
LAZY_ITERATOR = "Python runs this generator or `map` item by item, in turn with what uses it; make a list of it first"


def has_effects(statements: list[Statement], known: set[Variable]) -> bool:
    """Return whether the statements change the memory, or a variable that was `known` before them."""
    return any(each.variable in known or each.variable.home is Home.MEMORY for each in assignments(statements))


class Expressions(Builder):
    """A builder that can lower expressions."""

    scope: Scope
    parameters: Sequence[Literal]  # what `__values__[i]` stands for
    odd_scalars: tuple[type, ...] = ()  # other types of NumPy's that the program may hold where the IR has a number
    has_scalar_array = False  # set by np.array(0.0), which is held as a number though Python can change it in place

    def inline(self, function: Closure, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value:
        raise NotImplementedError

    def bind(self, target: ast.expr, value: Value) -> None:
        raise NotImplementedError

    def evaluate(self, node: ast.expr | None) -> Value:
        """Emit what an expression needs, and return its value."""
        match node:
            case None | ast.Constant(value=None):
                return None
            case ast.Constant(value=bool() | int() | float() | str() as value):
                return self.value_of(value)
            case ast.Name(id=name):
                return self.scope.look_up(self, name)
            case ast.Subscript(value=ast.Name(id="__values__"), slice=ast.Constant(value=int(place))):
                return self.parameters[place]
            case ast.Subscript(value=owner, slice=index):
                return self.item(*self.operands([owner, index]))
            case ast.Slice(lower=start, upper=stop, step=step):
                return slice(*self.operands([start, stop, step]))
            case ast.Attribute(value=owner, attr=name):
                return self.attribute(self.operand(owner, AttributeError), name)
            case ast.BinOp(left=left, op=op, right=right):
                sides = self.operands([left, right])
                if self.tries and None in sides:
                    self.fail(TypeError)
                return operators.binary(self, OPERATORS[type(op)], *sides)
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return negate(self.test(inner))
            case ast.UnaryOp(op=op, operand=inner):
                return operators.unary(self, OPERATORS[type(op)], self.operand(inner))
            case ast.BoolOp(op=op, values=values):
                return self._boolean_operation(isinstance(op, ast.Or), values)
            case ast.Compare():
                return self._chain(self.evaluate(node.left), list(zip(node.ops, node.comparators, strict=True)))
            case ast.IfExp(test=test, body=body, orelse=other):
                return conditional(self, self.test(test), partial(self.evaluate, body), partial(self.evaluate, other))
            case ast.NamedExpr(target=target, value=inner):
                self.bind(target, self.evaluate(inner))
                return self.scope.look_up(self, target.id)
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self.closure(node)
            case ast.Tuple(elts=entries) | ast.List(elts=entries):
                return self._sequence_literal(Sort.TUPLE if isinstance(node, ast.Tuple) else Sort.LIST, entries)
            case ast.Dict(keys=keys, values=entries) if all(keys):
                return NewDict(
                    zip((key_of(self, self.operand(key)) for key in keys), self.values(entries), strict=True)
                )
            case ast.ListComp() | ast.GeneratorExp():
                return self._comprehension(node, node.generators)
            case ast.JoinedStr(values=pieces):
                return self.value_of("".join(map(self._format_piece, pieces)))
        raise Unsupported(f"`{ast.unparse(node)[:40]}` is not supported; write it with numbers, lists and arrays")

    def values(self, nodes: Sequence[ast.expr | None], need: Callable[[Value], Value] = lambda x: x) -> list[Value]:
        """Evaluate expressions from left to right. Each keeps its value, whatever the later ones assign."""
        values: list[Value] = []
        for node in nodes:
            mark = len(self.statements)
            value = need(self.evaluate(node))
            values = protected(self, values, mark)
            values.append(value)
        return values

    def operands(self, nodes: Sequence[ast.expr | None]) -> list[Value]:
        """Evaluate expressions from left to right, checking that none is None at run time."""
        return self.values(nodes, partial(self.definite, error=TypeError))

    def operand(self, node: ast.expr | None, error: Error | None = TypeError) -> Value:
        return self.definite(self.evaluate(node), error)

    def definite(self, value: Value, error: Error | None = None) -> Value:
        """Return a value after a check that it is not None, since Python raises if it computes with None."""
        if isinstance(value, Maybe):
            self.check(value.present, error)
        return optional(value).value

    def test(self, node: ast.expr) -> Expr:
        """Evaluate an expression as a condition."""
        if not isinstance(node, ast.BoolOp):
            return truth(self, self.evaluate(node))
        first, rest = self.test(node.values[0]), node.values[1:]
        later = partial(self.test, ast.BoolOp(node.op, rest) if len(rest) > 1 else rest[0])
        return conditional(
            self, first, *((lambda: TRUE, later) if isinstance(node.op, ast.Or) else (later, lambda: FALSE))
        )

    def item(self, owner: Value, index: Value) -> Value:
        """Return `owner[index]`."""
        if isinstance(owner, Table):
            return read(self, owner.place.part(key_of(self, index)))
        if isinstance(owner, Vector) and owner.sort is Sort.HISTORY:
            return index_history(self, owner, index)
        return look_up(self, owner, index) if isinstance(owner, dict) else subscript(self, vector(owner), index)

    def attribute(self, owner: Value, name: str) -> Value:
        """Return `owner.name`, for a name that is not a method."""
        if isinstance(owner, Named) and name == "newaxis":
            return None
        if isinstance(owner, Named):
            self.odd_scalars += (np.float32,) * (name == "float32" and np.float32 not in self.odd_scalars)
            return literal(CONSTANTS[name]) if name in CONSTANTS else Named(f"{owner.name}.{name}")
        if isinstance(owner, Vector) and owner.sort is Sort.ARRAY and name in ("T", "ndim", "shape", "size"):
            transposed, shape = FUNCTIONS["numpy.transpose"](self, owner), shape_of(owner)
            return {"T": transposed, "ndim": shape.length, "shape": shape, "size": flattened(owner).length}[name]
        if isinstance(owner, Vector) and owner.limit is not None and name == "maxlen":
            return literal(owner.limit)
        raise Unsupported(f"`.{name}` is not available for {describe(owner)}")

    def closure(self, node: ast.FunctionDef | ast.Lambda) -> Closure:
        """Return the function that a `def` or a `lambda` makes."""
        given = node.args
        if given.kwarg or given.posonlyargs:
            raise Unsupported("a function cannot have ** or / among its parameters; name each one")
        named = [*zip(given.args[len(given.args) - len(given.defaults) :], given.defaults, strict=True)]
        named += [(each, value) for each, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if value]
        defaults = {parameter.arg: snapshot(self, self.evaluate(value), parameter.arg) for parameter, value in named}
        for value in defaults.values():
            freeze(self, value)  # in Python, a change to a default would last from call to call
        return Closure(node, self.scope, defaults)

    def call(self, function: Value, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value:
        self.count_effort()
        if isinstance(function, Closure):
            return self.inline(function, arguments, keywords)
        name = function.name if isinstance(function, Named) else describe(function)
        match name, arguments:
            case "isinstance", [value, classes]:
                return is_instance(value, classes, self.odd_scalars)
            case "hasattr", [value, attribute]:
                return has_attribute(value, str(key_of(self, attribute)), self.odd_scalars)
            case "numpy.where", [_]:
                name = "numpy.nonzero"
        if name in LIBRARY:
            return self._call_library(name, arguments, keywords)
        if name not in FUNCTIONS:
            raise Unsupported(
                f"{name} does not compile; use it at the top level only, or write it with simpler functions"
            )
        error = None if name.startswith(("numpy", "bool", "collections", "filter")) else TypeError
        result = self._apply(FUNCTIONS[name], [self.definite(each, error) for each in arguments], keywords)
        if name in (*ARRAY_MAKERS, "numpy.where") and isinstance(result, Expr):
            self.has_scalar_array |= name in ARRAY_MAKERS and not self.scope.is_prelude
            self.odd_scalars += (np.ndarray,) * (np.ndarray not in self.odd_scalars)
        return result

    def _call_library(self, name: str, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value:
        """Inline a function of `library`, or refuse arguments that it does not have."""
        self._require_arguments(LIBRARY[name], arguments, keywords)
        function = self.library_function(LIBRARY[name].__name__)
        return self.inline(function, [*map(self.definite, arguments)], keywords)

    def library_function(self, name: str) -> Closure:
        raise NotImplementedError

    def _apply(self, function: Function, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value:
        self._require_arguments(function, [self, *arguments], keywords)
        return function(self, *arguments, **keywords)

    def _require_arguments(self, function: Function, arguments: Sequence[Value], keywords: dict[str, Value]) -> None:
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise Unsupported(f"the function does not take these arguments here ({error})") from None

    def _call(self, node: ast.Call) -> Value:
        if any(each.arg is None for each in node.keywords):
            raise Unsupported("arguments cannot be passed with **")
        is_dotted, lazy = isinstance(node.func, ast.Attribute), lazy_parts(*node.args)
        owner = (
            self.operand(node.func.value, AttributeError)
            if isinstance(node.func, ast.Attribute)
            else self.operand(node.func)
        )
        mark, name = len(self.statements), getattr(node.func, "attr", "")
        if lazy and name == "extend":
            self.require_no_self_reference(getattr(node.func, "value", node), lazy)
        if lazy and owner in (Named("any"), Named("all")) and not is_dotted:
            trial = self.arm(partial(self.evaluate, node.args[0]))
            if trial.statements:
                return self._short_circuit(owner.name, node.args[0])
        if lazy and owner == Named("next") and len(node.args) <= 2:
            return self._short_circuit("next", *node.args)
        known = set(self.state.types) if lazy else set()
        plain = [each.value if isinstance(each, ast.Starred) else each for each in node.args]
        values = self.values([*plain, *(each.value for each in node.keywords)])
        if lazy and owner == Named("zip") and has_effects(self.statements[mark:], known):
            raise Unsupported(LAZY_ITERATOR)
        keywords = {str(each.arg): value for each, value in zip(node.keywords, values[len(plain) :], strict=True)}
        arguments = [entry for pair in zip(node.args, values, strict=False) for entry in self._unpacked(*pair)]
        if lazy and name == "extend" and any(isinstance(each, Raise) for each in walk(self.statements[mark:])):
            raise Unsupported(LAZY_ITERATOR)
        if not is_dotted or isinstance(owner, Named):
            return self.call(self.attribute(owner, name) if is_dotted else owner, arguments, keywords)
        if isinstance(owner, Vector) and owner.place:  # the arguments may have changed it
            owner = self.definite(read(self, owner.place))
        else:
            [owner] = protected(self, [owner], mark)
        if not isinstance(owner, Table | dict):
            arguments = [*map(self.definite, arguments)]
        return self._apply(method(owner, name), [owner, *arguments], keywords)

    def require_no_self_reference(self, extended: ast.expr, lazy: list[ast.expr]) -> None:
        """Refuse to extend a list from a generator that reads it, and so would see new items."""
        if any(ast.unparse(each) == ast.unparse(extended) for part in lazy for each in ast.walk(part)):
            raise Unsupported(LAZY_ITERATOR)

    def _short_circuit(self, name: str, items: ast.expr, default: ast.expr | None = None) -> Value:
        """Lower `any`, `all` or `next` as a loop that stops at the deciding item.

        The items after that one must neither fail nor change anything.
        """
        match items:
            case ast.GeneratorExp(elt=test, generators=[ast.comprehension(target=target, iter=source, ifs=filters)]):
                pass
            case ast.Call(func=ast.Name(id="map"), args=[function, source]):
                target, filters = ast.Name("__item", ast.Store()), []
                test = ast.Call(function, [ast.Name("__item", ast.Load())], [])
            case _:
                raise Unsupported(LAZY_ITERATOR)
        item = f"({ast.unparse(test)})"
        decides, result, end = {
            "any": (item, "True", "return False"),
            "all": (f"not {item}", "False", "return True"),
            "next": ("True", item, "return __default" if default else "raise __StopIteration"),
        }[name]
        tests = " and ".join([*(f"({ast.unparse(each)})" for each in filters), decides])
        loop = f"for {ast.unparse(target)} in __items:\n  if {tests}: return {result}"
        [search] = ast.parse(f"def search(__items, __default):\n {loop}\n {end}").body
        assert isinstance(search, ast.FunctionDef)
        for each in ast.walk(search):
            ast.copy_location(each, items)
        values, otherwise = self.values([source, default])
        values = FUNCTIONS["list"](self, self.definite(values, TypeError))
        return self.inline(Closure(search, self.scope, {}), [values, otherwise], {})

    def _unpacked(self, node: ast.expr, value: Value) -> list[Value]:
        if not isinstance(node, ast.Starred):
            return [value]
        items = items_of(self, self.definite(value))
        return [items.item(literal(index)) for index in range(items.fixed_length)]

    def _sequence_literal(self, sort: Sort, nodes: list[ast.expr]) -> Vector:
        values = self.values([each.value if isinstance(each, ast.Starred) else each for each in nodes])
        if sort is Sort.LIST:
            values = [*map(self.definite, values)]
            for node, value in zip(nodes, values, strict=True):
                freeze(self, None if isinstance(node, ast.Starred) else value)
        if not any(isinstance(each, ast.Starred) for each in nodes):
            return listed(sort, values)
        pairs = zip(nodes, values, strict=True)
        pieces = [vector(value) if isinstance(node, ast.Starred) else listed(sort, [value]) for node, value in pairs]
        return reduce(partial(joined, sort), pieces, listed(sort, []))

    def _boolean_operation(self, is_true: bool, nodes: list[ast.expr]) -> Value:
        """Lower `or`, which gives its first true operand, or `and`, which gives its first false one."""
        first = self.once(self.evaluate(nodes[0])) if len(nodes) > 1 else self.evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        rest = partial(self._boolean_operation, is_true, nodes[1:])
        taken = (lambda: optional(first).value, rest) if is_true else (rest, lambda: first)
        return conditional(self, truth(self, first), *taken)

    def _chain(self, left: Value, links: list[tuple[ast.cmpop, ast.expr]]) -> Value:
        """Lower a chain of comparisons such as `a < b < c`, which stops at the first false link."""
        (op, node), mark = links[0], len(self.statements)
        right = self.evaluate(node)
        if lazy_parts(node) and self.statements[mark:]:  # `in` stops at the first match
            raise Unsupported(LAZY_ITERATOR)
        [left] = protected(self, [left], mark)
        if len(links) == 1:
            return self._compare(op, left, right)
        right = self.copy(right) if isinstance(right, Expr) and not isinstance(node, ast.Name) else right
        first = self._compare(op, left, right)
        return conditional(self, truth(self, first), partial(self._chain, right, links[1:]), lambda: first)

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Value:
        if isinstance(op, ast.In | ast.NotIn):
            found = operators.contains(self, self.definite(right), left)
        elif isinstance(op, ast.Is | ast.IsNot):
            if right not in (None, TRUE, FALSE):
                raise Unsupported("`is` can test only for None, True and False; use ==")
            found = operators.is_none(left) if right is None else is_truth_value(left, right)
        else:
            sides = (
                (left, right)
                if isinstance(op, ast.Eq | ast.NotEq)
                else (self.definite(x, TypeError) for x in (left, right))
            )
            return operators.comparison(self, OPERATORS[type(op)], *sides)
        return negate(found) if isinstance(op, ast.NotIn | ast.IsNot) else found

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp, loops: list[ast.comprehension]) -> Vector:
        loop, items = loops[0], items_of(self, self.operand(loops[0].iter))
        sort = Sort.LIST if isinstance(node, ast.ListComp) else Sort.ITERATOR

        def within(index: Expr, work: Callable[[], Value]) -> Value:
            outer, mark = self.scope, len(self.statements)
            self.scope = Scope(self, outer, [])
            try:
                self._name_directly(loop.target, items.item(index))
                result = work()
                protected(self, [items], mark)
                return result
            finally:
                self.scope = outer

        def element() -> Value:
            if len(loops) > 1:
                return self._comprehension(node, loops[1:])
            value = self.operand(node.elt, None)
            if not isinstance(value, Expr) and captured_names(node.elt) & names_in(
                *(each.target for each in node.generators)
            ):
                raise Unsupported(
                    "each of these lambdas would see the loop's last value; bind it, as in `lambda x, k=k:`"
                )
            freeze(self, value)
            return value

        def offer(index: Expr, take: Callable[[Value], None]) -> None:
            test = ast.BoolOp(ast.And(), [*loop.ifs, ast.Constant(True)])
            within(index, lambda: self.branch(self.test(test), lambda: take(element())))

        if assigned_names(node.elt, *loop.ifs):
            raise Unsupported("`:=` cannot stand in a comprehension")
        if loop.ifs:
            made = filtered(self, sort, items.length, offer)
        else:
            made = mapped(self, sort, items.length, lambda index: within(index, element))
        return made if len(loops) == 1 else chained(made)

    def _name_directly(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.scope.direct[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            self.check(literal(vector(value).fixed_length == len(target.elts)), ValueError)
            for index, inner in enumerate(target.elts):
                self._name_directly(inner, value.item(literal(index)))
        else:
            raise Unsupported("a comprehension's target must be names")

    def _format_piece(self, piece: ast.expr) -> str:
        if isinstance(piece, ast.FormattedValue) and (piece.format_spec or piece.conversion != -1):
            raise Unsupported("an f-string can only join texts and whole numbers")
        value = self.operand(piece.value if isinstance(piece, ast.FormattedValue) else piece)
        if not isinstance(value, Expr) or value.type.kind not in (Kind.INT, Kind.TEXT):
            raise Unsupported("an f-string can only join texts and whole numbers")
        return str(key_of(self, value))
