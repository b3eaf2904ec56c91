"""FMUs as plants: FMI 2 and 3, co-simulation, through FMPy.

`archive` reads what an FMU declares, `task_file` and `starter` turn that into a task, and `wiring` checks the two
against each other. None of those loads the FMU's binary: only `plant` does, through `simulation`, in a worker.
"""


def is_fmu(reference: object) -> bool:
    return str(reference).lower().endswith(".fmu")
