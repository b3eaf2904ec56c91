import json

import reflectrl
from reflectrl.cli.flags import JsonFlag


def command(as_json: JsonFlag = False) -> None:
    """List the built-in tasks for `search`."""
    tasks = reflectrl.list_tasks()
    if as_json:
        print(json.dumps(tasks))
        return
    for task in tasks:
        print(f"{task['name']:<24}{task['env']}")
    print("\nAny Gymnasium id, file.py:factory or TOML task file works too. `explore` and `train` each have a `demo`.")
