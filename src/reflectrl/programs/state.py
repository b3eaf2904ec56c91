"""Find whether a program in the subset might keep state outside its `memory`, such as in a global list."""

import ast

NUMBER_FUNCTIONS = {"abs", "float", "int", "len", "max", "min", "round"}
READERS = NUMBER_FUNCTIONS | {"all", "any", "clip", "dot", "enumerate", "interp", "polyval", "sum", "where", "zip"}


def remembers_globally(tree: ast.Module) -> bool:
    """Return False only if no call can change the program's global variables.

    That is so if the top level holds only imports, functions, numbers, and containers that are only read.
    """
    flat: dict[str, bool] = {}  # for each container, whether its entries are numbers
    for statement in tree.body:
        match statement:
            case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
                pass
            case ast.FunctionDef(args=given):
                if not all(_is_fixed(each, flat) for each in [*given.defaults, *filter(None, given.kw_defaults)]):
                    return True
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) if _is_fixed(value, flat):
                pass
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if _is_container(value, flat):
                flat[name] = flat.get(name, True) and _is_flat(value, flat)
            case _:
                return True
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    uses = [node for node in parents if isinstance(node, ast.Name) and node.id in flat]
    return any(isinstance(node, ast.Global) for node in parents) or not all(
        isinstance(use.ctx, ast.Store) or _only_reads(parents[use], use, flat[use.id]) for use in uses
    )


def _is_fixed(node: ast.expr, containers: dict[str, bool]) -> bool:
    """Return whether the expression is immutable: a number, a string or a tuple of them."""
    match node:
        case ast.Constant() | ast.Attribute(attr="pi" | "tau" | "e" | "inf"):
            return True
        case ast.Name(id=name):
            return name not in containers
        case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant()):
            return containers.get(name, True)
        case ast.Call(func=function, args=parts):
            callee = ast.unparse(function)
            returns_number = callee in NUMBER_FUNCTIONS or callee.startswith("math.")
            return returns_number and all(_is_fixed(part, containers) for part in parts)
        case ast.BinOp() | ast.UnaryOp() | ast.Tuple():
            return all(_is_fixed(part, containers) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
    return False


def _is_container(node: ast.expr, containers: dict[str, bool]) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np" | "numpy"))):
            return True
        case ast.BinOp(left=left, right=right):
            return all(_is_fixed(side, containers) or _is_container(side, containers) for side in (left, right))
    return _is_flat(node, containers)


def _is_flat(node: ast.expr, containers: dict[str, bool]) -> bool:
    """Return whether the expression is a list, dict or array whose entries are numbers or strings."""
    match node:
        case ast.List(elts=entries) | ast.Dict(values=entries):
            return all(_is_fixed(entry, containers) and not isinstance(entry, ast.Tuple) for entry in entries)
        case ast.Call(func=ast.Attribute(attr="array"), args=[ast.List() as entries, *_]):
            return _is_flat(entries, containers) and not any(isinstance(entry, ast.Name) for entry in entries.elts)
    return False


def _only_reads(parent: ast.AST, use: ast.Name, is_flat: bool) -> bool:
    """Return whether this use of a global container can neither change it nor make an alias of it."""
    match parent:
        case ast.BinOp() | ast.UnaryOp() | ast.Compare():
            return True
        case ast.Subscript(ctx=ast.Load(), slice=index):
            return is_flat and not isinstance(index, ast.Slice | ast.Tuple)  # a slice of an array is a view of it
        case ast.For() | ast.comprehension() | ast.Assign(targets=[ast.Tuple()]):
            return is_flat
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return is_flat and name in READERS
    return False
