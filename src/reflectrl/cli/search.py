from reflectrl.api import search
from reflectrl.cli.flags import job_command
from reflectrl.policy_search.settings import SearchSettings

command = job_command(search, SearchSettings, "task", "Search for a small, readable policy for a simulator.")
