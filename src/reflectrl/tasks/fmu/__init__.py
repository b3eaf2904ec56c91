"""FMUs as plants: FMI 2 and 3, co-simulation, through FMPy.

`archive` opens the file and `description` reads what it declares. `task_file` turns that into a task.
None of those loads the FMU's binary: only `plant` does, in a worker, through `simulation`.
"""


def is_fmu(reference: object) -> bool:
    return str(reference).lower().endswith(".fmu")
