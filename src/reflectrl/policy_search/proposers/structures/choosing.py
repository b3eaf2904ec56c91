"""A model too small to write programs picks blocks from a menu instead. A schema holds it to the menu."""

from collections.abc import Sequence
from itertools import islice

from reflectrl.models.adviser import Adviser
from reflectrl.models.chat import BadReply, Request
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import read_json
from reflectrl.policy_search.proposers.structures.growth import Move
from reflectrl.policy_search.proposers.structures.structure import Structure
from reflectrl.tasks.task import Task

MAX_OPTIONS, MAX_CHOSEN = 12, 3
MAX_DESCRIPTION, MAX_OPTION, MAX_REASON = 600, 100, 120  # characters; a small model reads and writes slowly


def choose_moves(adviser: Adviser, task: Task, structure: Structure, moves: Sequence[Move]) -> tuple[list[Move], str]:
    """Those of the first few `moves` that the model would make together, and its reason. None without a reply."""
    menu: dict[str, Move] = {}
    for move in moves:
        menu.setdefault(structure.describe_term(move.term)[:MAX_OPTION], move)
    options = list(islice(menu, MAX_OPTIONS))
    prompt = Prompts(__package__).render(
        "choose_blocks",
        description=task.facts.description[:MAX_DESCRIPTION],
        present=structure.describe(),
        options=options,
        most=MAX_CHOSEN,
    )
    terms = {"type": "array", "items": {"enum": options}, "minItems": 1, "maxItems": MAX_CHOSEN}
    schema = {
        "type": "object",
        "properties": {"terms": terms, "reason": {"type": "string", "maxLength": MAX_REASON}},
        "required": ["terms", "reason"],
    }

    def parse(text: str) -> tuple[list[Move], str]:
        answer = read_json(text)
        named = answer.get("terms")
        chosen = [menu[each] for each in options if isinstance(named, list) and each in named]
        if not chosen:
            raise BadReply("`terms` must be a list of terms, each copied from the list.")
        return chosen[:MAX_CHOSEN], str(answer.get("reason", ""))[:MAX_REASON]

    request = Request([{"role": "user", "content": prompt}], schema=schema, max_tokens=400)
    return (adviser.ask("search", request, parse) if options else None) or ([], "")
