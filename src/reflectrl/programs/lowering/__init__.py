"""From a program in the subset to the IR.

The program is run once on symbols: each operation emits IR where Python would compute. Calls are inlined. Beside
the IR goes a `State`: each number's type and range, and what each name holds. A loop, and the step itself, is run
again until that state is steady. The ranges give every list its capacity, and spare the checks that cannot fail.

| file | job |
|---|---|
| `program` | the entry point: the top level, the step, and which constants must be compiled in |
| `statements`, `expressions` | Python's syntax |
| `functions`, `methods`, `operators` | built-ins, math and NumPy; methods of lists, arrays and dicts; operators |
| `prelude` | the functions that are simplest to write in the subset itself |
| `places` | what names and memory keys hold, and lists that go by several names |
| `builder`, `state` | branches, loops and checks; what is known at each point |
| `scalars`, `values` | typed operations on numbers; lists, arrays and None |
| `tidy` | drops what is never read |
"""
