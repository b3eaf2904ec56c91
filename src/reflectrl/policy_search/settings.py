"""The settings of `reflectrl search`, and the variants of the papers' methods."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from reflectrl.base.errors import nearest
from reflectrl.models.settings import BaseUrl, ModelSettings, ModelSpec, VariableName
from reflectrl.runs.settings import PYTHON_OBJECT, Reference

# R2PO, ProPS and R2PO's six ablations, as settings of the loop in proposers/reflection.py.

EvidenceMode = Literal["median", "mean", "three", "none"]


@dataclass(frozen=True)
class Variant:
    second_call: Literal["critic", "search", "informed search"] | None = None
    evidence: EvidenceMode = "none"  # `median` also brings the statistics and the revision rule
    always_revise: bool = False
    knows_task: bool = False  # whether the first call sees the description
    self_critique: bool = False

    @property
    def calls(self) -> int:
        """Model calls, and policies evaluated, in one iteration."""
        return 2 if self.second_call else 1


VARIANTS = {
    "r2po": Variant("critic", "median"),
    "rep-traj": Variant("critic", "mean"),
    "three-traj": Variant("critic", "three"),
    "always-critic": Variant("critic", "mean", always_revise=True),
    "critic-only": Variant(evidence="mean", knows_task=True, self_critique=True),
    "pure-search": Variant("search"),
    "actor-second-pass": Variant("informed search"),
    "props": Variant(),
    "props+": Variant(knows_task=True),
}


# The flags of `reflectrl search`.

Method = Literal[
    "auto", "r2po", "props", "props+", "rep-traj", "three-traj", "always-critic", "critic-only", "pure-search",
    "actor-second-pass", "random", "cma", "ars",
]  # fmt: skip
NUMERIC_METHODS = ("random", "cma", "ars")
DEFAULT_EPISODES = 4000
MAX_EPISODES, MAX_HELDOUT = 10**8, 10**6


class OwnMethodName(str):
    """The name of a method that a user's own proposers make up, such as `HillClimb+auto`. It carries them along."""

    proposers: list[type | str]  # each a class, or /absolute/file.py:Class
    with_auto: bool  # whether `auto` takes the turns that they pass

    @property
    def reference(self) -> str:
        """The text that run.json records. `resume` loads files from it, and asks for classes again."""
        if any(isinstance(each, type) for each in self.proposers):
            return PYTHON_OBJECT + self
        return ",".join([*map(str, self.proposers), *["auto"] * self.with_auto])


def read_method(value: Any) -> str:
    """Return the name of a built-in method, or an `OwnMethodName` for proposers in a list or separated by commas."""
    if isinstance(value, OwnMethodName):
        return value
    if isinstance(value, str):
        value = re.findall(r"\s*(.+?\.py:\w+|[^,]+),?", value)  # a path may hold a comma
    parts = list(value) if isinstance(value, list | tuple) else [value]
    if len(parts) == 1 and isinstance(parts[0], str) and ".py" not in parts[0]:
        if (name := parts[0].lower()) not in get_args(Method):
            raise ValueError(f"it is neither one of ours nor file.py:MyProposer. {nearest(name, get_args(Method))}")
        return name
    with_auto = parts[-1:] == ["auto"]
    proposers, names = list[type | str](), []
    for each in parts[: -1 if with_auto else None] or [None]:
        file, _, name = each.rpartition(":") if isinstance(each, str) else ("", "", "")
        if not (isinstance(each, type) or file.endswith(".py")):
            raise ValueError("give each proposer as its class or as file.py:MyProposer; only `auto` may follow them")
        proposers.append(each if isinstance(each, type) else f"{Path(file).expanduser().resolve()}:{name}")
        names.append(each.__name__ if isinstance(each, type) else name)
    if taken := set(names) & {*get_args(Method), "search", "critic", "start", "idle"}:
        raise ValueError(f"the name '{taken.pop()}' has a meaning of its own in a search. Rename the class")
    method = OwnMethodName("+".join([*names, *["auto"] * with_auto]))
    method.proposers, method.with_auto = proposers, with_auto
    return method


def includes_auto(method: str) -> bool:
    """Return whether `auto` runs, alone or after a user's own proposers."""
    return method.with_auto if isinstance(method, OwnMethodName) else method == "auto"


def _as_texts(value: Any) -> Any:
    """One text stands for a list of one, and a mapping of scenarios for their flags."""
    if isinstance(value, Mapping):
        try:
            return [f"{name}={json.dumps(table)}" for name, table in value.items()]
        except TypeError:
            raise ValueError("a scenario's arguments are numbers, text, lists and tables") from None
    return [value] if isinstance(value, str) else value


def _absolute(text: str) -> str:
    """Links are kept, since a virtual environment's python is one."""
    return str(Path(text).expanduser().absolute())


MethodChoice = Annotated[
    str, PlainValidator(read_method), PlainSerializer(lambda method: getattr(method, "reference", method))
]
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]
Location = Annotated[str, BeforeValidator(str), AfterValidator(_absolute)]
Executable = Annotated[str, BeforeValidator(str), AfterValidator(lambda text: _absolute(text) if "/" in text else text)]


class SearchSettings(ModelSettings):
    task: Reference = Field(description="A catalogue name, a Gymnasium id, file.py:factory or a TOML task file.")
    method: MethodChoice = Field(
        "auto", description=f"The search method: {', '.join(get_args(Method))}, or your own as file.py:MyProposer."
    )
    episodes: int | None = Field(
        None,
        ge=1,
        le=MAX_EPISODES,
        description=f"Budget of episodes. Default: {DEFAULT_EPISODES}, or what the papers' iterations take.",
    )
    iterations: int | None = Field(None, ge=1, description="Stop after this many iterations.")
    seed: int = Field(0, ge=0, description="One seed gives one result.")
    target: float | None = Field(None, description="auto, random, cma and ars stop once this mean is confirmed.")
    policy: Literal["linear", "table", "mlp", "program"] | None = Field(
        None, description="The class of policy. A program has memory and tuned constants."
    )
    start: Location | None = Field(
        None, description="Begin from your controller's .py file, or from a run's folder with its limits and scenarios."
    )
    tune_only: bool | None = Field(None, description="With --start: change its numbers and nothing else.")
    limit: Texts = Field((), description='What must hold at every step, such as "T <= 330" or "info.cost == 0".')
    scenario: Texts = Field((), description="""A variant of the plant, such as 'heavy={"mass": 2}'.""")
    robust: Literal["mean", "worst"] | None = Field(None, description="What counts over scenarios. Default: mean.")
    failure_return: float | None = Field(None, description="What an episode earns if the simulator fails in it.")
    max_env_steps: int | None = Field(None, ge=1, description="Budget of simulator steps.")
    python: Executable | None = Field(None, description="The interpreter that runs the simulator, if it is not ours.")
    hidden: int = Field(8, ge=1, le=256, description="Hidden units of an MLP policy.")
    projection: int | None = Field(None, ge=1, description="Search this many random directions, as ProPS does.")
    description: str | None = Field(None, description="What the task is, in words, for the model.")
    observation_names: tuple[str, ...] = Field((), description="A name for each observation entry.")
    action_names: tuple[str, ...] = Field((), description="A name for each action entry, or for each choice.")
    hint: str | None = Field(None, description="Advice for the model. Implies --hints.")
    hints: bool = Field(False, description="Show the model the task's hint.")
    env_kwargs: dict[str, Any] = Field(default_factory=dict, description="Keyword arguments of the environment.")
    max_steps: int | None = Field(None, ge=1, description="Cap on an episode's steps.")
    optimum: float | None = Field(None, description="The best return thought possible; told to the model.")
    tau_c: float | None = Field(None, description="R2PO's critic is told to hold back at this mean return.")
    rollouts: int = Field(20, ge=1, le=10_000, description="Episodes for each policy, in the papers' methods.")
    warmup: int | None = Field(None, ge=0, description="Random policies that the papers' methods try first.")
    history: int | None = Field(None, ge=1, description="Show the model only the latest this many policies.")
    evidence: Literal["compact", "full"] = Field("compact", description="`full` shows every step, as the paper does.")
    prompt_tokens: int | None = Field(None, ge=500, description="Size that prompts are fitted to.")
    critic_model: ModelSpec = Field(None, description="The critic's model, if it is not --model.")
    critic_base_url: BaseUrl | None = Field(None, description="Address of the critic's server.")
    critic_api_key_env: VariableName | None = Field(None, description="Variable that holds the critic's key.")
    heldout_episodes: int = Field(100, ge=0, le=MAX_HELDOUT, description="Fresh episodes that score the final policy.")
    workers: int | None = Field(None, ge=1, le=4096, description="Processes for rollouts. Default: as many as pay.")
    ray: str | None = Field(None, description="Run rollouts on the Ray cluster at this address.")
    episode_timeout: float = Field(600, gt=0, description="Seconds after which a hung episode fails.")

    def for_critic(self) -> Self | None:
        """The settings of the critic's own model, if it has one. It shares a server only with its own provider."""
        if self.critic_model is None and self.critic_base_url is None:
            return None
        model = self.critic_model or self.model
        same_provider = str(model).partition(":")[0] == str(self.model).partition(":")[0]
        shared = same_provider and self.critic_base_url is None
        base_url = self.base_url if shared else self.critic_base_url
        api_key_env = self.critic_api_key_env or (self.api_key_env if shared else None)
        return self.model_copy(update={"model": model, "base_url": base_url, "api_key_env": api_key_env})

    @classmethod
    def _calls_model(cls, values: dict[str, Any]) -> bool:
        try:
            method = read_method(values.get("method", "auto"))
        except ValueError:  # reported when the field is validated
            return False
        return method in VARIANTS or includes_auto(method)

    @model_validator(mode="after")
    def _method_and_model_agree(self) -> Self:
        if self.method in VARIANTS and self.model == "none":
            raise ValueError(f"--method {self.method} needs a model. Give --model, or use --method auto")
        if self.projection and self.method not in (*VARIANTS, *NUMERIC_METHODS):
            raise ValueError(
                f"`{self.method}` chooses its own coordinates. Leave out --projection, or choose another --method"
            )
        return self
