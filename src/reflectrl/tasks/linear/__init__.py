"""Linear plants, from transfer functions in a task file or from the log of a step test.

`transfer` parses and samples transfer functions. `step_tests` fits them to the log in a CSV file.
`task_file` makes a task of either kind, and `tasks.envs.linear` simulates it.
"""

LINEAR = "reflectrl/Linear-v0"
TRANSFER = "transfer"  # the `env` of a task file that holds its own transfer functions


def is_log(reference: object) -> bool:
    return str(reference).lower().endswith((".csv", ".tsv"))


def is_linear(reference: object) -> bool:
    return is_log(reference) or str(reference).lower() == TRANSFER


def is_control_system(thing: object) -> bool:
    """Return whether this is a system of python-control, which need not be installed."""
    return hasattr(thing, "input_labels") and hasattr(thing, "output_labels")
