from reflectrl.api import train
from reflectrl.cli.flags import job_command
from reflectrl.r3l.settings import TrainSettings

command = job_command(train, TrainSettings, "task", "Fine-tune a language-model agent by reflect-then-retry.")
