"""What a search says about its model before it begins, from the rough size of its calls."""

from reflectrl.models.costs import Workload, announce_cost
from reflectrl.models.server import HOSTED_CONTEXT_TOKENS
from reflectrl.policies.kinds import choose_form
from reflectrl.policy_search.llm.vectors import AUTO_ROOM, CRITIC_ROOM, EVIDENCE_SHARE, TOKENS_PER_NUMBER
from reflectrl.policy_search.settings import VARIANTS, SearchSettings, includes_auto
from reflectrl.policy_search.state import Plan
from reflectrl.runs.run import Run
from reflectrl.tasks.task import Task

# The tokens of a prompt and its answer: for the first program, and for a revision, which shows programs and episodes.
FIRST_CALL, LATER_CALL = (2_500, 1_000), (7_000, 1_000)
INSTRUCTION_TOKENS = 400
REASON_TOKENS = 150
WITHOUT_MODEL = "With --model, a large language model would also propose controllers, from the task's description."


def announce_model(run: Run, settings: SearchSettings, task: Task, plan: Plan) -> None:
    """Tell the user what the search's model calls should cost or, if it has no model, what one would add."""
    announce_cost(run, *workloads(settings, task, plan))
    if settings.model == "none" and includes_auto(settings.method) and not settings.tune_only:
        run.emit("plan", text=WITHOUT_MODEL)


def workloads(settings: SearchSettings, task: Task, plan: Plan) -> list[Workload]:
    """Return the calls that the plan gives to the main model, and those that it gives to the critic."""
    if not plan.calls:
        return []
    variant, critic = VARIANTS.get(settings.method), settings.for_critic() or settings
    if settings.policy == "program":  # all calls but the first revise a program
        return [Workload(settings, 1, *FIRST_CALL), Workload(critic, plan.calls - 1, *LATER_CALL)]

    size = settings.projection or choose_form(task.observation, task.action, settings.policy, settings.hidden).size
    line = TOKENS_PER_NUMBER * size
    history = line * min(plan.warmup + plan.calls // 2, settings.history or plan.warmup + plan.calls)
    evidence = int(EVIDENCE_SHARE * (CRITIC_ROOM if variant else AUTO_ROOM))
    if settings.evidence == "full":
        evidence = TOKENS_PER_NUMBER * (task.observation.size + task.action.size) * task.max_steps
    room = settings.prompt_tokens or (settings.context_tokens or HOSTED_CONTEXT_TOKENS) * 3 // 4
    plain = min(INSTRUCTION_TOKENS + history, room if variant else min(room, AUTO_ROOM))
    reviews = plan.calls // 2 if not variant or variant.second_call == "critic" else 0
    return [
        Workload(settings, plan.calls - reviews, plain, line + REASON_TOKENS),
        Workload(critic, reviews, min(plain + evidence, room), line + REASON_TOKENS),
    ]
