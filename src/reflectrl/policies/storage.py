"""policy.json: a policy with its spaces, so that it acts without the environment."""

from pathlib import Path
from typing import Any

from reflectrl.errors import InputError, command
from reflectrl.files import write_json
from reflectrl.policies.kinds import form_from_json
from reflectrl.policies.policy import Policy
from reflectrl.programs.subset import OutsideSubset
from reflectrl.runs.stored import FORMAT_VERSION, RECORD, SUMMARY, read_json
from reflectrl.tasks.spaces import Layout

POLICY = "policy.json"


def save_policy(policy: Policy, folder: Path) -> None:
    form = policy.form.showing(policy.params)
    spaces = {"observation": form.observation.to_json(), "action": form.action.to_json()}
    write_json(folder / POLICY, {"format": FORMAT_VERSION, **policy_to_json(Policy(form, policy.params)), **spaces})


def policy_to_json(policy: Policy) -> dict[str, Any]:
    """A policy without its spaces, as the journal holds it."""
    return {**policy.form.to_json(), "params": policy.params.tolist()}


def policy_from_json(stored: dict[str, Any], observation: Layout, action: Layout) -> Policy:
    form = form_from_json(stored, observation, action)
    return Policy(form, stored["params"])


def load_policy(path: str | Path) -> Policy:
    """Load a search's policy from its run folder or its policy.json. It has `act` and `predict`."""
    path = Path(path).expanduser()
    if (path / RECORD).exists() and not (path / POLICY).exists():
        if (path / SUMMARY).exists():
            raise InputError(f"{path} has no {POLICY}. Give a run of `search`, or of `reward` with --train.")
        raise InputError(f"{path} holds no policy yet. Go on with `{command('resume', path)}`.")
    file = path / POLICY if path.is_dir() else path
    stored = read_json(file)
    try:
        policy = policy_from_json(stored, Layout.from_json(stored["observation"]), Layout.from_json(stored["action"]))
    except OutsideSubset as error:
        raise InputError(f"The program in {file} no longer passes the check: {error}. Restore the file.") from None
    except (KeyError, TypeError, ValueError, SyntaxError) as error:
        raise InputError(f"{file} is not a reflectrl policy ({error}). Give a search's run folder.") from None
    if not policy.form.takes(policy.params):
        raise InputError(f"{file} holds a parameter that this policy cannot take. Restore it from a backup.")
    return policy
