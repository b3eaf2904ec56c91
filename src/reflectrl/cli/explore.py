from reflectrl.api import explore
from reflectrl.cli.flags import job_command
from reflectrl.pde.settings import ExploreSettings

command = job_command(
    explore, ExploreSettings, "task", "Rescue a policy that never succeeds by rewriting its instruction."
)
