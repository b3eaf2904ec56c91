"""The four environments of ProPS (Zhou et al., arXiv 2511.21928). Importing this module registers them."""

from gymnasium import register

register("reflectrl/Nim-v0", f"{__name__}.tabular:Nim", max_episode_steps=10)
register("reflectrl/Pong-v0", f"{__name__}.pong:Pong", max_episode_steps=1000)
register("reflectrl/Maze-v0", f"{__name__}.tabular:Maze", max_episode_steps=200)
register("reflectrl/Navigation-v0", f"{__name__}.navigation:Navigation", max_episode_steps=1000)
register("reflectrl/Fmu-v0", "reflectrl.tasks.fmu.plant:make")  # a task file gives its arguments
register("reflectrl/Linear-v0", f"{__name__}.linear:make")  # likewise
