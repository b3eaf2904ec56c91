from reflectrl.api import design_reward
from reflectrl.cli.flags import job_command
from reflectrl.prof.settings import RewardSettings

command = job_command(design_reward, RewardSettings, "data", "Write reward code from logs and one good episode.")
