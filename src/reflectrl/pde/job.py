"""`reflectrl explore`: discover prompts, score the policy, train on the prompts, and score it again."""

import inspect
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import count
from logging import getLogger
from typing import Any

from reflectrl.base.errors import InputError, require_extra
from reflectrl.base.files import write_json
from reflectrl.base.statistics import wilson_interval
from reflectrl.models.adviser import Budget, open_adviser
from reflectrl.models.costs import Workload, announce_cost
from reflectrl.models.prompts import Prompts
from reflectrl.models.providers import find_model
from reflectrl.pde.discovery import (
    POOL,
    Candidate,
    ModelSupervisor,
    Outcome,
    Pool,
    Recorder,
    check_templates,
    discover,
    load_pool,
    renders_frames,
    take_frame,
)
from reflectrl.pde.settings import ExploreSettings
from reflectrl.pde.task import (
    Actor,
    EnvironmentPool,
    Episode,
    PlainActor,
    PromptTask,
    episode_seed,
    is_module,
    load_task,
    user_code,
)
from reflectrl.runs.run import Run
from reflectrl.runs.settings import name_of

ALREADY_SUCCEEDS = (
    'The original prompt succeeded in every episode. If that is only a dense reward, set info["is_success"].'
)
_log = getLogger(__name__)


def execute(settings: ExploreSettings, run: Run) -> dict[str, Any]:
    """Check the task and its policy, run the exploration, and return its summary."""
    prompts = Prompts(__package__, settings.prompts)
    task = load_task(settings.task, settings.trains)
    batched = is_module(task.policy) and (settings.trains or not hasattr(task.policy, "act"))
    if settings.trains and not batched:
        raise InputError(
            "Training needs a torch module that gives log-probabilities, and this policy can only act. "
            "Use --method discovery-only."
        )
    _check_signature(task.policy.forward if batched else getattr(task.policy, "act", task.policy))
    if settings.discovers and settings.prompts:
        check_templates(prompts, task.prompt, task.description)
    with user_code(InputError):
        environments = EnvironmentPool(task, settings.envs if batched else 1)
    with closing(environments):
        with user_code(InputError):
            actor = _checked_actor(task, environments, settings, batched)
        return _Exploration(settings, run, task, environments, actor).execute(prompts)


def workloads(settings: ExploreSettings, with_frames: bool = True) -> list[Workload]:
    """Return the calls that propose prompts and those that summarise episodes, with their rough size."""
    if not settings.discovers:
        return []
    summaries = 0 if settings.method == "paraphrase" else 1 + settings.rounds * settings.proposals
    return [
        Workload(settings, settings.rounds, prompt_tokens=2_000, answer_tokens=60 * settings.proposals),
        Workload(settings, summaries, prompt_tokens=4_000 if with_frames else 1_500, answer_tokens=100),
    ]


def _check_signature(function: Any) -> None:
    try:
        with suppress(ValueError):  # compiled functions have no signature
            inspect.signature(function).bind("observation", "prompt")
    except TypeError as error:
        raise InputError(
            f"The policy cannot be called with an observation and a prompt: {error}. Give it `act(observation, "
            "prompt)` for discovery, or `forward(observations, prompts)` for training."
        ) from None


def _checked_actor(task: PromptTask, environments: EnvironmentPool, settings: ExploreSettings, batched: bool) -> Actor:
    """Wrap the policy as an actor, and try everything that the run will need of it and of the environment."""
    env = environments.envs[0]
    actor: Actor
    if batched:
        require_extra("explore", "safetensors")
        from reflectrl.pde.transfer import TorchActor
        from reflectrl.runs.checkpoints import choose_device

        actor = TorchActor(task.policy, env.action_space, choose_device(settings.device))
        observation = environments.check(actor, task.prompt)
        if settings.trains:
            actor.check_trainable(observation, task.prompt)
    else:
        actor = PlainActor(task.policy)
        environments.check(actor, task.prompt)
    if settings.discovers and renders_frames(env):
        take_frame(env)
    elif settings.discovers and settings.evidence == "frames":
        raise InputError(
            'The environment gives no frames. Make it with render_mode="rgb_array", or use --evidence text.'
        )
    if settings.discovers and task.caption:
        task.caption(env)
    return actor


class _Exploration:
    """One run of `explore`, after its task has been checked."""

    def __init__(
        self, settings: ExploreSettings, run: Run, task: PromptTask, environments: EnvironmentPool, actor: Actor
    ) -> None:
        self.settings, self.run, self.task, self.environments, self.actor = settings, run, task, environments, actor
        self.budget = Budget(settings, run)
        self.wants_frames = settings.evidence != "text" and renders_frames(environments.envs[0])
        self.weights = None
        if is_module(task.policy):
            from reflectrl.pde.transfer import weights_hash

            self.weights = weights_hash(task.policy)

    def execute(self, prompts: Prompts) -> dict[str, Any]:
        """Run discovery and training as the method asks, and return the summary."""
        settings, run, original = self.settings, self.run, self.task.prompt
        pool = self._starting_pool()
        self._announce(pool)
        run.recall("explore_task", [original, self.weights], lambda: {"prompt": original})
        if settings.discovers:
            pool = self._discover(pool, prompts)
        admitted = [candidate.prompt for candidate in pool.admitted(settings.threshold)]
        chosen = self._prompts_to_train_on(pool, admitted)
        if settings.method != "ppo":
            write_json(run.folder / POOL, pool.model_dump())
            run.recall("pool", pool.model_dump(), lambda: pool.model_dump() | {"trained_on": chosen})

        # Discovery left the weights alone, and going first it shows a faulty model after only a few episodes.
        before = after = self._heldout(original)
        state = {"episodes": pool.episodes, "steps": pool.steps, "heldout": before}
        best_prompt_score = None
        if settings.trains:
            state = self._transfer(chosen, state)
            after = state["heldout"]
            stop_reason = "episodes" if state["episodes"] >= settings.episodes else "max_seconds"
        else:
            stop_reason = self.budget.exhausted() or "discovery_done"
            best_prompt_score = self._heldout(admitted[0]) if admitted else None
        interval = wilson_interval(round(after * settings.heldout_episodes), settings.heldout_episodes)
        return {
            "task": name_of(settings.task),
            "method": settings.method,
            "model": pool.model or "none",
            "seed": settings.seed,
            "prompt": original,
            "episodes": state["episodes"],
            "steps": state["steps"],
            "discovery_episodes": pool.episodes,
            "prompts_tried": len(pool.candidates),
            "pool_size": len(admitted),
            "best_prompt": admitted[0] if admitted else None,
            **self.budget.summary(),
            "heldout_before": before,
            "heldout_after": after,
            "heldout_ci": interval,
            "heldout_best_prompt": best_prompt_score,
            "stop_reason": stop_reason,
        }

    def _starting_pool(self) -> Pool:
        """Return the saved pool, or an empty one. This makes the last checks of input."""
        settings = self.settings
        if settings.pool:
            own_copy = self.run.folder / POOL  # so that a run resumes after the saved pool has moved
            pool = load_pool(own_copy if own_copy.exists() else settings.pool, self.task.prompt, self.weights)
            if settings.trains and pool.episodes >= settings.episodes:
                raise InputError(
                    f"The pool's {pool.episodes:,} discovery episodes count too. Raise --episodes above that."
                )
            return pool
        if settings.discovers and not self.run.replaying:
            model = find_model(settings, self.wants_frames)
            # Asking also finds an embedded model that cannot load, while the folder is still unused.
            sees = self.run.replaying or getattr(model, "sees_images", True)
            if settings.evidence == "frames" and not sees:
                raise InputError("This model cannot see. Choose a vision-language model, or use --evidence text.")
        return Pool(task=name_of(settings.task), original_prompt=self.task.prompt, weights=self.weights, candidates=[])

    def _announce(self, pool: Pool) -> None:
        """Tell the user what the run will spend."""
        settings, stages = self.settings, []
        if settings.discovers:
            stages.append(
                f"Discovery tries up to {settings.rounds * settings.proposals} prompts, in at most "
                f"{settings.most_discovery_episodes:,} episodes and with one or two model calls a prompt."
            )
        elif settings.pool:
            stages.append(f"The saved pool cost {pool.episodes:,} episodes, which count.")
        if settings.trains:
            stages.append(f"PPO trains until {settings.episodes:,} episodes are spent in all.")
        stages.append(f"An episode is cut off after {self.task.max_steps:,} steps.")
        self.run.emit("plan", text=" ".join([*stages, f"Each held-out score takes {settings.heldout_episodes} more."]))
        announce_cost(self.run, *workloads(settings, self.wants_frames))

    def _success_rate(self, prompt: str) -> float:
        """Play the held-out seeds under this prompt, and return the share that succeed."""
        seeds = [
            episode_seed(self.settings.seed, "heldout", n, heldout=True) for n in range(self.settings.heldout_episodes)
        ]
        episodes = [Episode(seed, prompt) for seed in seeds]
        ended = count(1)

        def show_progress(episode: Episode, env: Any, observation: Any, last: bool) -> None:
            if last:
                self.run.progress("held-out score", next(ended), len(episodes))

        self.environments.play(self.actor, episodes, watch=show_progress)
        return sum(episode.success for episode in episodes) / len(episodes)

    def _heldout(self, prompt: str) -> float:
        """Return the held-out success rate under this prompt, through the journal."""
        scored = self.run.recall("heldout", prompt, lambda: {"success": self._success_rate(prompt)})
        return scored["success"]

    def _discover(self, pool: Pool, prompts: Prompts) -> Pool:
        """Run discovery, and return the pool with its candidates and costs."""
        settings, run, task = self.settings, self.run, self.task
        adviser = open_adviser(settings, run, vision=self.wants_frames, budget=self.budget)
        assert adviser is not None

        def roll_out(prompt: str, number: int) -> Outcome:
            seeds = [episode_seed(settings.seed, "discovery", number, n) for n in range(settings.rollouts)]
            episodes = [Episode(seed, prompt) for seed in seeds]
            recorder = Recorder(task, episodes, adviser.embedded)
            self.environments.play(self.actor, episodes, watch=recorder.watch)
            if number == 0 and all(episode.success for episode in episodes):
                _log.warning(ALREADY_SUCCEEDS)
            return recorder.save(run.folder, number)

        show_frames, feedback = self.wants_frames and adviser.sees_images, settings.method != "paraphrase"
        supervisor = ModelSupervisor(adviser, prompts, task.prompt, run.folder, task.description, show_frames, feedback)
        sizes = {"rounds": settings.rounds, "proposals": settings.proposals}
        history = discover(task.prompt, roll_out, supervisor, run, **sizes, threshold=settings.threshold)
        if history[-1].round < settings.rounds:
            spent = self.budget.exhausted()
            cause = f"it reached a limit ({spent})" if spent else "the model gave no new prompt"
            _log.warning("Discovery ended after %d of %d rounds: %s.", history[-1].round, settings.rounds, cause)
        found = {
            "model": adviser.name,
            "episodes": sum(trial.outcome.episodes for trial in history),
            "steps": sum(trial.outcome.steps for trial in history),
            "candidates": [
                Candidate(
                    prompt=trial.prompt,
                    successes=trial.outcome.successes,
                    episodes=trial.outcome.episodes,
                    summary=trial.summary,
                )
                for trial in history[1:]
            ],
        }
        return pool.model_copy(update=found)

    def _prompts_to_train_on(self, pool: Pool, admitted: list[str]) -> list[str]:
        """Return the prompts for stage two. If none was admitted, warn with the cause."""
        settings = self.settings
        if admitted or settings.method == "ppo":
            return admitted[:1] if settings.method == "best-prompt" else admitted
        proposed = [candidate.prompt for candidate in pool.candidates]
        if not proposed:
            cause, remedy = "no prompt was proposed", "Run discovery with another --model, or higher limits."
        elif pool.admitted(0):
            cause, remedy = "no prompt's success is above --threshold", "Lower it, with this run as the --pool."
        else:
            cause, remedy = "no proposed prompt succeeded", "Try more --rounds, a stronger --model, or --fallback."
        if settings.trains and settings.fallback and proposed:
            _log.warning("The pool is empty: %s. Training falls back on all %d proposals.", cause, len(proposed))
            return proposed
        _log.warning("The pool is empty: %s. %s%s", cause, "Training is plain PPO. " if settings.trains else "", remedy)
        return []

    def _transfer(self, pool: Sequence[str], state: dict[str, Any]) -> dict[str, Any]:
        from reflectrl.pde.transfer import TorchActor, Transfer

        assert isinstance(self.actor, TorchActor)
        transfer = Transfer(self.actor, self.environments, self.task.prompt, pool, self.settings, self.run)
        return transfer.train(state, lambda: self._success_rate(self.task.prompt))
