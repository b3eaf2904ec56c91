"""From a program in the subset to the IR.

The program is run once on symbols: each operation emits IR where Python would compute. Calls are inlined. Beside
the IR goes a `State`: each number's type and range, and what each name holds. A loop, and the step itself, is run
again until that state is steady. The ranges give every list its capacity, and spare the checks that cannot fail.

| file | job |
|---|---|
| `program` | the entry point: the top level, and the step |
| `statements`, `assigning`, `expressions`, `scopes` | Python's syntax, and its names |
| `functions`, `numpy_arrays`, `numpy_math`, `methods` | the library that a program may call |
| `prelude` | the functions that are simplest to write in the subset itself |
| `operators`, `arrays` | operators with Python's checks; indices, slices and broadcasting |
| `places`, `contents`, `changes`, `storage` | what names and memory keys hold, and how lists are changed and laid out |
| `histories` | lists that only grow, of which only the last items are kept |
| `builder`, `state` | branches, loops and checks; what is known at each point |
| `scalars`, `values` | typed operations on numbers; lists, arrays and None |
| `origins` | whether a number is Python's or NumPy's, where that is known only at run time |
| `tidy` | drops what is never read |
"""
