from reflectrl.api import search
from reflectrl.cli.flags import job_command
from reflectrl.policy_search.settings import SearchSettings

GROUPS = {
    "To begin with": "task policy start model episodes out seed as_json help",
    "Limits and variants of the plant": "limit scenario robust failure_return heldout_episodes",
    "The simulator": "env_kwargs max_steps python workers ray episode_timeout",
    "Words for the model": "description observation_names action_names hint hints optimum",
    "The method, and when to stop": "method hidden target iterations max_env_steps max_seconds",
    "The model's server": "base_url api_key_env timeout temperature reasoning_effort context_tokens reply_tokens",
    "The model's budget": "max_calls max_tokens max_cost prompt_price completion_price",
    "Prompts and the critic": "prompts prompt_tokens history critic_model critic_base_url critic_api_key_env",
    "R2PO and ProPS": "rollouts warmup tau_c evidence projection",
}

command = job_command(search, SearchSettings, "task", "Search for a small, readable policy for a simulator.", GROUPS)
