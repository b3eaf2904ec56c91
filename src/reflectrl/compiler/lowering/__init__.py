"""Lowering: translating a checked Python program into the IR.

The program is interpreted on symbols, and each operation emits IR where Python would compute. Calls are inlined.
Beside the IR goes a `State`, which holds each number's type and range and what each name refers to. A loop, and the
step itself, is interpreted again until that state reaches a fixed point. The ranges give every list its capacity, and
remove the checks that cannot fail. Whatever the IR cannot do exactly as Python does is refused with its line.

Throughout, `b` is the `Builder` that collects the statements.

| file | job |
|---|---|
| `program`, `reward` | the entry points, for a controller and for a reward function |
| `top_level` | running in Python what need not be compiled: the top level's loops and matrices |
| `rewrites` | `match`, `finally` and the like, as simpler statements |
| `statements`, `exceptions`, `expressions`, `scopes` | Python's syntax, and its names |
| `lasting` | the globals and the closures' variables that a step changes |
| `functions`, `numpy_functions`, `methods` | the library that a program may call |
| `prelude`, `library` | the library functions that are simplest to write in Python itself |
| `type_tests` | `isinstance` and `hasattr`, decided before the program runs |
| `operators`, `arrays` | operators with Python's checks; indices, slices and broadcasting |
| `storage`, `places`, `lists` | where values are stored; reading and assigning names; changing lists in place |
| `builder`, `state` | branches, loops and checks; what is known at each point |
| `scalars`, `values` | typed operations on numbers; lists, arrays and None |
| `origins` | whether a number is Python's or NumPy's, where that is known only at run time |
"""
